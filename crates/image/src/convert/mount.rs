//! A mount that is attached nowhere and lives only as long as one thread's descriptors.

use std::cell::Cell;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::mpsc::{self, SyncSender};
use std::{io, panic, thread};

use rustix::fs::{self, Mode, OFlags};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};

use super::ConvertError;
use super::loop_device::LoopDevice;

/// The unpacking thread's stack, which is enough for the deepest tree that it will walk.
const STACK_BYTES: usize = 32 << 20;
const FLUSH_BYTES: usize = 64 << 20;
const STATE_OFFSET: usize = 1024 + 0x3a;
const CLEANLY_UNMOUNTED: [u8; 2] = [1, 0];

/// Runs `work` in the ext4 on `disk`. On success every byte is written and the state is clean.
///
/// `work` runs on a thread that has none of the process's descriptors. It must not use or drop
/// one, and so must not wake an async task either.
pub(super) fn with_root(
    disk: &Path,
    work: impl FnOnce(BorrowedFd<'_>, &Flusher) -> Result<(), ConvertError> + Send,
) -> Result<(), ConvertError> {
    thread::scope(|scope| {
        let worker = thread::Builder::new().name("unpack".to_owned()).stack_size(STACK_BYTES);
        let worker = worker.spawn_scoped(scope, || {
            leave_descriptor_table().map_err(ConvertError::Mount)?;
            let device = LoopDevice::attach(disk).map_err(ConvertError::Loop)?;
            let root = mount(device.path()).map_err(ConvertError::Mount)?;
            let worked = flushing(root.as_fd(), work);
            drop(root);
            let unmounted = check_unmounted(&device).map_err(ConvertError::Write);
            worked.and(unmounted)
        });
        worker.map_err(ConvertError::Mount)?.join().unwrap_or_else(|p| panic::resume_unwind(p))
    })
}

/// A child that another thread forks holds a copy of the shared table until it executes, and
/// would keep the filesystem mounted past the seal.
#[expect(unsafe_code, reason = "rustix has no close_range")]
fn leave_descriptor_table() -> io::Result<()> {
    // SAFETY: the flag gives this thread a table of its own first, so no other thread loses a
    // descriptor, and by the contract of `with_root` this one refers to none from before.
    match unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn mount(device: &Path) -> io::Result<OwnedFd> {
    let context = mount::fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(&context, "source", device)?;
    // A conversion that fails is thrown away whole, so a journal and barriers protect nothing,
    // and the journal's blocks would stay in the layer.
    for option in ["noload", "nobarrier", "noinit_itable", "nodiscard", "dioread_lock", "acl"] {
        mount::fsconfig_set_flag(&context, option)?;
    }
    mount::fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOEXEC
        | MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NOATIME;
    let mounted = mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?;
    Ok(fs::openat(&mounted, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

/// Starts the disk's writes while files are still being made; the kernel would wait.
pub(super) struct Flusher {
    wake: SyncSender<()>,
    pending: Cell<usize>,
}

impl Flusher {
    pub fn wrote(&self, bytes: usize) {
        self.pending.update(|pending| pending + bytes);
        if self.pending.get() >= FLUSH_BYTES && self.wake.try_send(()).is_ok() {
            self.pending.set(0);
        }
    }
}

fn flushing(
    root: BorrowedFd<'_>,
    work: impl FnOnce(BorrowedFd<'_>, &Flusher) -> Result<(), ConvertError>,
) -> Result<(), ConvertError> {
    let (wake, woken) = mpsc::sync_channel(0);
    thread::scope(|scope| {
        let flushes = scope.spawn(move || woken.iter().try_for_each(|()| fs::syncfs(root)));
        let worked = work(root, &Flusher { wake, pending: Cell::new(0) });
        // `syncfs` reports each failed write only once, so every call's result counts.
        let flushed = flushes.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
        let unwritten = |error: rustix::io::Errno| ConvertError::Write(error.into());
        flushed.map_err(unwritten)?;
        worked?;
        fs::syncfs(root).map_err(unwritten)
    })
}

/// Unmounting cannot report an error, but it marks the superblock clean only if it met none.
fn check_unmounted(device: &LoopDevice) -> io::Result<()> {
    device.settle()?;
    if device.first_block()?[STATE_OFFSET..][..2] != CLEANLY_UNMOUNTED {
        return Err(io::Error::other("the filesystem was not unmounted cleanly"));
    }
    Ok(())
}
