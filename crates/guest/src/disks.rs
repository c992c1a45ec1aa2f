//! The guest's block devices: finding them, growing the root, and mounting extra drives.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use aenv_types::agent::{DriveMount, drive_bytes};
use rustix::ioctl::opcode;
use rustix::mount::MountFlags;

use crate::step::Step;
use crate::step::StepError;
use crate::{gvisor, links};

const BLKROSET: libc::Ioctl = opcode::none(0x12, 93) as libc::Ioctl;
const BLKFLSBUF: libc::Ioctl = opcode::none(0x12, 97) as libc::Ioctl;
const EXT4_IOC_RESIZE_FS: libc::Ioctl = opcode::write::<u64>(b'f', 16) as libc::Ioctl;
/// Less than a block group may be too little to add.
const LEAST_GROWTH: u64 = 128 << 20;

pub struct Disk {
    pub device: PathBuf,
    pub bytes: u64,
    pub read_only: bool,
}

pub fn list() -> Result<Vec<Disk>, StepError> {
    let listing = fs::read_dir("/sys/block").step("list the disks")?.flatten();
    let mut disks = Vec::new();
    for entry in listing.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"vd")) {
        let number = |name| {
            let text = fs::read_to_string(entry.path().join(name));
            text.and_then(|text| text.trim().parse::<u64>().map_err(io::Error::other))
                .step("describe a disk")
        };
        let device = Path::new("/dev").join(entry.file_name());
        disks.push(Disk { device, bytes: number("size")? * 512, read_only: number("ro")? == 1 });
    }
    Ok(disks)
}

fn control<T>(file: &File, request: libc::Ioctl, argument: &T) -> io::Result<()> {
    // SAFETY: each caller's request reads at most its `T`.
    match unsafe { libc::ioctl(file.as_raw_fd(), request, argument) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Has the mounted root fill a device that is larger than the image's own disk.
pub fn grow_root(device: &Path) -> Result<(), StepError> {
    let grow = || {
        let (mut device, mut superblock) = (File::open(device)?, [0; 1024]);
        device.read_exact_at(&mut superblock, 1024)?;
        let word =
            |at: usize| u64::from(u32::from_le_bytes(std::array::from_fn(|i| superblock[at + i])));
        let (blocks, shift) = (word(0x150) << 32 | word(0x4), 10 + word(0x18));
        let wanted = device.seek(SeekFrom::End(0))? >> shift;
        if wanted.saturating_sub(blocks) < LEAST_GROWTH >> shift {
            return Ok(());
        }
        control(&File::open("/")?, EXT4_IOC_RESIZE_FS, &wanted)
    };
    grow().step("grow the root filesystem to its disk's size")
}

pub fn mount_drive(index: usize, drive: &DriveMount) -> Result<(), StepError> {
    let access = if drive.writable { MountFlags::empty() } else { MountFlags::RDONLY };
    let step = format!("mount a drive at {}", drive.path);
    if gvisor::is_kernel() {
        let mount = |at: &Path| gvisor::root::mount_disk(1 + index, at, access);
        return fs::create_dir_all(&drive.path)
            .and_then(|()| links::cover(&drive.path, mount))
            .step(step);
    }
    let disk = list()?.into_iter().find(|disk| disk.bytes == drive_bytes(index));
    let mount = || {
        let device = disk.ok_or_else(|| io::Error::other("it has no device"))?.device;
        // What was read of the device while the template booted was another drive's.
        let file = File::open(&device)?;
        control(&file, BLKFLSBUF, &0)?;
        fs::create_dir_all(&drive.path)?;
        let options = c"noinit_itable,no_prefetch_block_bitmaps";
        links::cover(&drive.path, |at| rustix::mount::mount(&device, at, "ext4", access, options))?;
        // Only now, as mounting replays the journal of a disk that was captured in use.
        control(&file, BLKROSET, &libc::c_int::from(!drive.writable))
    };
    mount().step(step)
}
