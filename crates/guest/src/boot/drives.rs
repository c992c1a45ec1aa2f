//! Finds the image's disk, and switches the root to it from the initramfs.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use aenv_types::agent::{BOOT_MODULES_DIR, FIRST_DRIVE_BYTES};
use rustix::mount::{MountFlags, mount, mount_move};

use super::mounts::{self, EARLY};
use crate::step::{Step, StepError};
use crate::{disks, modprobe};

const NEW_ROOT: &str = "/image";
/// How long the kernel gets to find a device once its driver is loaded.
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Drives {
    pub root: PathBuf,
    pub modules: Option<PathBuf>,
}

/// Loads the modules that the disks and the network need, and frees their files.
pub fn load_boot_modules() -> Result<(), StepError> {
    let dir = Path::new("/").join(BOOT_MODULES_DIR);
    let mut paths: Vec<_> = match fs::read_dir(&dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        listing => listing.step("list the boot modules")?.flatten().map(|e| e.path()).collect(),
    };
    paths.sort();
    paths.iter().try_for_each(|path| modprobe::insert(path))?;
    fs::remove_dir_all(dir).step("free the boot modules")
}

/// Tells the drives apart by size and by which is writable, as the VMMs order them differently.
pub fn find() -> Result<Drives, StepError> {
    let started = Instant::now();
    loop {
        let (mut root, mut modules) = (None, None);
        for disk in disks::list()?.into_iter().filter(|disk| disk.bytes < FIRST_DRIVE_BYTES) {
            let slot = if disk.read_only { &mut modules } else { &mut root };
            slot.get_or_insert(disk.device);
        }
        if let Some(root) = root {
            return Ok(Drives { root, modules });
        }
        if started.elapsed() > TIMEOUT {
            return Err(io::Error::other("no virtio disk is writable")).step("find the root disk");
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Makes the disk the root. Of the initramfs only this binary, which is running, takes memory.
pub fn switch_root(disk: &Path) -> Result<(), StepError> {
    fs::create_dir_all(NEW_ROOT).step("make a place for the root disk")?;
    // Each of these would otherwise have the kernel work through the disk in the background.
    let options = c"noinit_itable,no_prefetch_block_bitmaps,nodiscard";
    mount(disk, NEW_ROOT, "ext4", MountFlags::empty(), options)
        .step(format_args!("mount the root disk {}", disk.display()))?;
    for early in &EARLY {
        let target = format!("{NEW_ROOT}{}", early.target);
        mounts::make_mount_point(&target)?;
        mount_move(early.target, &target).step(format_args!("move {}", early.target))?;
    }
    std::env::set_current_dir(NEW_ROOT).step("enter the root disk")?;
    mount_move(".", "/").step("move the root disk to /")?;
    rustix::process::chroot(".").step("change the root")?;
    std::env::set_current_dir("/").step("enter the new root")
}

pub fn mount_modules(drive: &Path) -> Result<(), StepError> {
    let dir = modprobe::DRIVE_DIR;
    fs::create_dir(dir).step(format_args!("make {dir}"))?;
    let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
    mount(drive, dir, "ext4", flags, c"no_prefetch_block_bitmaps").step("mount the modules drive")
}
