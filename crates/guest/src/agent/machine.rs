//! What the agent does to the guest's kernel, and must never do to another.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::time::Duration;

use aenv_types::agent::Init;
use rustix::ioctl::opcode;
use rustix::time::{ClockId, Timespec, clock_settime};

use crate::context::Context;
use crate::step::{Step, StepError};

const RNDADDENTROPY: libc::Ioctl = opcode::write::<[libc::c_int; 2]>(b'R', 3) as libc::Ioctl;
const RNDRESEEDCRNG: libc::Ioctl = opcode::none(b'R', 7) as libc::Ioctl;

/// This file gives the sandbox's variables to programs that were started earlier, in the template.
const ENVIRONMENT: &str = "/dev/.aenv/env.json";

/// The kernel's `rand_pool_info`.
#[repr(C)]
struct Entropy {
    bits: libc::c_int,
    size: libc::c_int,
    bytes: [u8; 32],
}

/// Files opened ahead, so that an Init looks up no path.
#[derive(Debug)]
pub struct Machine {
    random: File,
    children_of_init: Option<File>,
    environment: File,
}

impl Machine {
    /// Opens the files, and puts this process out of reach of the OOM killer.
    pub(super) fn claim() -> Result<Self, StepError> {
        fs::write("/proc/self/oom_score_adj", "-1000").step("shield the agent from OOM kills")?;
        Ok(Self {
            random: File::open("/dev/urandom").step("open /dev/urandom")?,
            children_of_init: File::open("/proc/1/task/1/children").ok(),
            environment: File::create(ENVIRONMENT).step("make the environment's file")?,
        })
    }

    /// Where kills for want of memory are logged. Under gVisor this starts what does that killing.
    pub(super) fn log(&self) -> Option<File> {
        if crate::gvisor::is_kernel() {
            return crate::gvisor::memory::watch().ok();
        }
        File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg").ok()
    }

    /// Gives a restored guest the right time, and random numbers that no clone of it draws.
    pub(super) fn refresh(&self, init: &Init) -> Result<(), StepError> {
        let now = Timespec::try_from(Duration::from_nanos(init.unix_nanos));
        let set = |now| Ok(clock_settime(ClockId::Realtime, now)?);
        now.map_err(io::Error::other).and_then(set).step("set the clock")?;
        let entropy = Entropy { bits: 256, size: 32, bytes: init.entropy };
        let random = self.random.as_raw_fd();
        // SAFETY: the first reads a `rand_pool_info` and `size` bytes; the second takes nothing.
        let reseeded = unsafe {
            libc::ioctl(random, RNDADDENTROPY, &raw const entropy) == 0
                && libc::ioctl(random, RNDRESEEDCRNG, 0) == 0
        };
        if reseeded { Ok(()) } else { Err(io::Error::last_os_error()).step("reseed the generator") }
    }

    pub(super) fn publish_environment(&self, context: &Context) -> Result<(), StepError> {
        let text = serde_json::to_vec(&context.variables().collect::<BTreeMap<_, _>>());
        let write = |text: Vec<u8>| {
            self.environment.write_all_at(&text, 0)?;
            self.environment.set_len(text.len() as u64)
        };
        text.map_err(io::Error::other).and_then(write).step("publish the environment")
    }

    /// Whether PID 1 has a child beside the agent, such as a daemon that a command left.
    pub(super) fn has_orphans(&self) -> bool {
        let mut pids = [0; 32];
        let size = self.children_of_init.as_ref().and_then(|file| file.read_at(&mut pids, 0).ok());
        size.is_none_or(|size| pids[..size].trim_ascii().contains(&b' '))
    }
}
