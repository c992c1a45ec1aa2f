//! The answers to the kernel's requests: one directory of files whose size never changes.

use std::ffi::OsStr;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation,
    INodeNo, InitFlags, KernelConfig, LockOwner, Notifier, OpenFlags, ReplyAttr, ReplyData,
    ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr,
    Request, TimeOrNow, WriteFlags,
};
use rustix::fs::FallocateFlags;

use super::workers::Workers;
use crate::daemon::files::Files;
use crate::daemon::janitor::Janitor;
use crate::daemon::transfers::Transfers;
use crate::protocol::Kind;

pub(super) const TTL: Duration = Duration::from_secs(365 * 24 * 60 * 60);
const BLOCK: u32 = 4096;
const MAX_WRITE: u32 = 1 << 20;
const LARGE_WRITE: u32 = 256 << 10;
/// Readahead and asynchronous I/O of all guests together queue behind this many requests,
/// including those that wait for a slow store.
pub(super) const MAX_BACKGROUND: u16 = 8192;

pub(super) struct ExportFs {
    pub(super) files: Arc<Files>,
    pub(super) janitor: Janitor,
    pub(super) transfers: Arc<Transfers>,
    pub(super) workers: Workers,
    /// Set before the first request.
    pub(super) kernel: Arc<OnceLock<Notifier>>,
}

pub(super) fn attributes(inode: INodeNo, size: u64) -> FileAttr {
    let (kind, perm, nlink) = match inode {
        INodeNo::ROOT => (FileType::Directory, 0o755, 2),
        _ => (FileType::RegularFile, 0o666, 1),
    };
    FileAttr {
        ino: inode,
        size,
        blocks: size.div_ceil(512),
        atime: SystemTime::UNIX_EPOCH,
        mtime: SystemTime::UNIX_EPOCH,
        ctime: SystemTime::UNIX_EPOCH,
        crtime: SystemTime::UNIX_EPOCH,
        kind,
        perm,
        nlink,
        uid: 0,
        gid: 0,
        rdev: 0,
        blksize: BLOCK,
        flags: 0,
    }
}

pub(super) fn errno(errno: rustix::io::Errno) -> Errno {
    Errno::from_i32(errno.raw_os_error())
}

impl ExportFs {
    /// The kernel copies a write into its cache before it asks, so after a refusal the cache has
    /// bytes that the file does not. Dropping them waits for locks that the write holds.
    fn drop_cached(&self, inode: INodeNo, offset: u64, length: u32) {
        let (Some(kernel), Ok(offset)) = (self.kernel.get().cloned(), i64::try_from(offset)) else {
            return;
        };
        self.janitor.later(move || drop(kernel.inval_inode(inode, offset, length.into())));
    }
}

impl Filesystem for ExportFs {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let refused = |what| io::Error::other(format!("FUSE refuses the {what}"));
        config.set_max_write(MAX_WRITE).map_err(|_| refused("size of writes"))?;
        config.set_max_background(MAX_BACKGROUND).map_err(|_| refused("length of the queue"))?;
        let wanted = InitFlags::FUSE_ASYNC_DIO | InitFlags::FUSE_PARALLEL_DIROPS;
        config.add_capabilities(wanted & config.capabilities()).map_err(|_| refused("capabilities"))
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match name.to_str().and_then(|name| self.files.find(name)) {
            Some(entry) => {
                reply.entry(&TTL, &attributes(entry.inode, entry.served.size), Generation(0));
            }
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.files.get(inode) {
            Some(served) => reply.attr(&TTL, &attributes(inode, served.size)),
            None if inode == INodeNo::ROOT => reply.attr(&TTL, &attributes(inode, 0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    /// Allows only what changes nothing, such as Firecracker's truncation to the same size.
    fn setattr(
        &self,
        _: &Request,
        inode: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        _: Option<TimeOrNow>,
        _: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let Some(served) = self.files.get(inode) else { return reply.error(Errno::EPERM) };
        if mode.or(uid).or(gid).is_some() || size.is_some_and(|size| size != served.size) {
            return reply.error(Errno::EPERM);
        }
        reply.attr(&TTL, &attributes(inode, served.size));
    }

    fn open(&self, _: &Request, inode: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let Some(served) = self.files.get(inode) else { return reply.error(Errno::ENOENT) };
        let caching = match served.kind {
            Kind::Shared | Kind::Changes | Kind::Tree => FopenFlags::FOPEN_KEEP_CACHE,
            // The layers' own files are cached, once for all the disks that have them.
            Kind::Drive | Kind::Device | Kind::Scratch | Kind::Recorder => {
                FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES
            }
        };
        reply.opened(FileHandle(0), caching | FopenFlags::FOPEN_NOFLUSH);
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let Some(served) = self.files.get(inode) else { return reply.error(Errno::EIO) };
        let left = u32::try_from(served.size.saturating_sub(offset)).unwrap_or(u32::MAX);
        let (offset, length) = (offset.min(served.size), length.min(left) as usize);
        let _busy = self.workers.busy();
        self.transfers.read(&served, offset, length, |read| match read {
            Ok(bytes) => reply.data(bytes),
            Err(error) => reply.error(errno(error)),
        });
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let Some(served) = self.files.get(inode) else { return reply.error(Errno::EIO) };
        let Ok(length) = u32::try_from(bytes.len()) else { return reply.error(Errno::EINVAL) };
        if served.kind == Kind::Shared {
            self.drop_cached(inode, offset, length);
        } else if offset.saturating_add(length.into()) > served.size {
            return reply.error(Errno::ENOSPC);
        }
        let busy = self.workers.busy();
        self.transfers.write(&served, offset, bytes, move |written| match written {
            Ok(()) => reply.written(length),
            Err(error) => reply.error(errno(error)),
        });
        if length >= LARGE_WRITE {
            drop(served);
            busy.rest();
        }
    }

    fn fallocate(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let Some(served) = self.files.get(inode) else { return reply.error(Errno::EIO) };
        let mode = FallocateFlags::from_bits_retain(mode.cast_unsigned());
        let zeroing = FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE;
        let end = offset.saturating_add(length);
        if !(zeroing | FallocateFlags::KEEP_SIZE).contains(mode) {
            return reply.error(Errno::EOPNOTSUPP);
        }
        if end > served.size && !mode.contains(FallocateFlags::KEEP_SIZE) {
            return reply.error(Errno::ENOSPC);
        }
        if !mode.intersects(zeroing) || offset >= served.size {
            return reply.ok();
        }
        let _busy = self.workers.busy();
        let length = end.min(served.size) - offset;
        self.transfers.zero(&served, offset, length, |zeroed| match zeroed {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(errno(error)),
        });
    }

    /// The kernel takes this answer for success, and never asks again. Durability comes from
    /// syncing sealed layers, as a top does not outlive the daemon anyway.
    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply.error(Errno::ENOSYS);
    }

    /// The kernel takes this answer for success too, and never asks again.
    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.error(Errno::ENOSYS);
    }

    /// Any other answer has the kernel ask again before every write.
    fn getxattr(&self, _: &Request, _: INodeNo, _: &OsStr, _: u32, reply: ReplyXattr) {
        reply.error(Errno::ENOSYS);
    }

    fn readdir(&self, _: &Request, _: INodeNo, _: FileHandle, at: u64, mut reply: ReplyDirectory) {
        self.files.list(at, |entry| {
            reply.add(entry.inode, entry.inode.0, FileType::RegularFile, &entry.name)
        });
        reply.ok();
    }

    /// A loop device takes the block size for its unit of discarding.
    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        reply.statfs(0, 0, 0, 0, 0, BLOCK, 255, BLOCK);
    }
}
