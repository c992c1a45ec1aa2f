//! Swap space on the host.

use std::fs;
use std::os::fd::AsRawFd;
use std::process::Command;

use rustix::process::{Pid, PidfdFlags};
use tempfile::NamedTempFile;

use crate::{cache, output_of};

/// A swap file, which is turned off when this is dropped.
#[derive(Debug)]
pub struct Swap(NamedTempFile);

impl Swap {
    pub fn on() -> Self {
        let file = NamedTempFile::new_in(cache()).unwrap();
        fs::write(&file, vec![0; 96 << 20]).unwrap();
        for program in ["mkswap", "swapon"] {
            output_of(Command::new(program).arg(file.path()));
        }
        Self(file)
    }

    /// Has the kernel reclaim a process's memory, and returns how many bytes of it are in swap.
    pub fn push_out(pid: u32) -> u64 {
        let process = Pid::from_raw(pid.cast_signed()).unwrap();
        let process = rustix::process::pidfd_open(process, PidfdFlags::empty()).unwrap();
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        for line in maps.lines().filter(|line| line.contains(" rw-p ")) {
            let mut ends =
                line.split(['-', ' ']).map(|end| usize::from_str_radix(end, 16).unwrap());
            let (start, end) = (ends.next().unwrap(), ends.next().unwrap());
            let range = libc::iovec { iov_base: start as *mut _, iov_len: end - start };
            // SAFETY: the call reads one `iovec`, whose addresses are another process's.
            unsafe {
                libc::syscall(
                    libc::SYS_process_madvise,
                    process.as_raw_fd(),
                    &raw const range,
                    1,
                    libc::MADV_PAGEOUT,
                    0,
                )
            };
        }
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let swapped = status.lines().find_map(|line| line.strip_prefix("VmSwap:")).unwrap();
        swapped.trim().trim_end_matches(" kB").parse::<u64>().unwrap() * 1024
    }
}

impl Drop for Swap {
    fn drop(&mut self) {
        let _ = Command::new("swapoff").arg(self.0.path()).status();
    }
}
