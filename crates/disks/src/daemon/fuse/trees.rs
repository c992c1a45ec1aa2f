//! The answers to the kernel's requests for trees. Nothing in one changes, so the kernel keeps every
//! answer, and opens files without asking.
//!
//! The high half of a node's number is its tree's, and the low half is its inode's on the disk.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aenv_ext4::{Filesystem as Ext4, Inode, ROOT};
use aenv_types::agent::gvisor::DISK_ROOT;
use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, Generation, INodeNo, InitFlags,
    KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyDirectory, ReplyEmpty,
    ReplyEntry, ReplyOpen, ReplyStatfs, ReplyXattr, Request,
};

use super::filesystem::{MAX_BACKGROUND, TTL, attributes, errno};
use crate::daemon::files::Files;
use crate::daemon::transfers::Transfers;

/// The low half of the directory that holds a disk's root, and keeps a guest's users out of it.
const TOP: u32 = 1;
const BLOCK: u32 = 4096;

pub(super) struct TreeFs {
    pub(super) trees: Arc<Files>,
    pub(super) transfers: Arc<Transfers>,
}

fn split(node: INodeNo) -> (INodeNo, u32) {
    (INodeNo(node.0 >> 32), u32::try_from(node.0 & u64::from(u32::MAX)).unwrap_or_default())
}

fn join(tree: INodeNo, inode: u32) -> INodeNo {
    INodeNo(tree.0 << 32 | u64::from(inode))
}

fn plain_directory(ino: INodeNo) -> FileAttr {
    FileAttr { ino, perm: 0o700, ..attributes(INodeNo::ROOT, 0) }
}

fn kind_of(mode: u32) -> FileType {
    use rustix::fs::FileType as Kind;
    match Kind::from_raw_mode(mode) {
        Kind::Directory => FileType::Directory,
        Kind::Symlink => FileType::Symlink,
        Kind::Fifo => FileType::NamedPipe,
        Kind::Socket => FileType::Socket,
        Kind::CharacterDevice => FileType::CharDevice,
        Kind::BlockDevice => FileType::BlockDevice,
        Kind::RegularFile | Kind::Unknown => FileType::RegularFile,
    }
}

fn describe(tree: INodeNo, inode: &Inode) -> FileAttr {
    let time = |(seconds, nanos): aenv_ext4::Time| {
        let (epoch, whole) = (SystemTime::UNIX_EPOCH, Duration::from_secs(seconds.unsigned_abs()));
        (if seconds < 0 { epoch - whole } else { epoch + whole }) + Duration::new(0, nanos)
    };
    let kind = kind_of(inode.mode);
    FileAttr {
        size: inode.size,
        blocks: inode.sectors,
        atime: time(inode.accessed),
        mtime: time(inode.modified),
        ctime: time(inode.changed),
        kind,
        perm: u16::try_from(inode.mode & 0o7777).unwrap_or_default(),
        nlink: inode.links,
        uid: inode.uid,
        gid: inode.gid,
        rdev: if matches!(kind, FileType::CharDevice | FileType::BlockDevice) {
            inode.device()
        } else {
            0
        },
        ..plain_directory(join(tree, inode.number))
    }
}

impl TreeFs {
    fn read_tree<T>(
        &self,
        tree: INodeNo,
        work: impl Fn(&Ext4) -> io::Result<T> + Send + 'static,
        answer: impl FnOnce(Result<T, Errno>) + Send + 'static,
    ) {
        match self.trees.get(tree).filter(|served| served.filesystem.is_some()) {
            Some(served) => {
                self.transfers.read_tree(served, work, |read| answer(read.map_err(errno)))
            }
            None => answer(Err(Errno::ENOENT)),
        }
    }

    fn read_bytes(
        &self,
        node: INodeNo,
        read: impl Fn(&Ext4, &Inode) -> io::Result<Vec<u8>> + Send + 'static,
        reply: ReplyData,
    ) {
        let (tree, inode) = split(node);
        self.read_tree(
            tree,
            move |disk| read(disk, &disk.inode(inode)?),
            |read| match read {
                Ok(bytes) => reply.data(&bytes),
                Err(error) => reply.error(error),
            },
        );
    }
}

impl Filesystem for TreeFs {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let refused = |what| io::Error::other(format!("FUSE refuses the {what}"));
        config.set_max_background(MAX_BACKGROUND).map_err(|_| refused("length of the queue"))?;
        let wanted = InitFlags::FUSE_PARALLEL_DIROPS | InitFlags::FUSE_CACHE_SYMLINKS;
        config.add_capabilities(wanted & config.capabilities()).map_err(|_| refused("capabilities"))
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        if parent == INodeNo::ROOT {
            return match name.to_str().and_then(|name| self.trees.find(name)) {
                Some(tree) => {
                    reply.entry(&TTL, &plain_directory(join(tree.inode, TOP)), Generation(0))
                }
                None => reply.error(Errno::ENOENT),
            };
        }
        let ((tree, parent), name) = (split(parent), name.as_bytes().to_vec());
        let find = move |disk: &Ext4| {
            let found = match parent {
                TOP => (name == DISK_ROOT.as_bytes()).then_some(ROOT),
                _ => disk.list(parent)?.find(&name).map(|entry| entry.inode),
            };
            // With node 0, the kernel remembers that the name is absent.
            found.map_or(Ok(plain_directory(INodeNo(0))), |it| Ok(describe(tree, &disk.inode(it)?)))
        };
        self.read_tree(tree, find, |found| match found {
            Ok(attributes) => reply.entry(&TTL, &attributes, Generation(0)),
            Err(error) => reply.error(error),
        });
    }

    fn getattr(&self, _: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let (tree, inode) = split(node);
        if inode == TOP {
            return reply.attr(&TTL, &plain_directory(node));
        }
        self.read_tree(
            tree,
            move |disk| disk.inode(inode),
            move |found| match found {
                Ok(inode) => reply.attr(&TTL, &describe(tree, &inode)),
                Err(error) => reply.error(error),
            },
        );
    }

    fn readlink(&self, _: &Request, node: INodeNo, reply: ReplyData) {
        self.read_bytes(node, Ext4::read_link, reply);
    }

    fn read(
        &self,
        _: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.read_bytes(node, move |disk, inode| disk.read(inode, offset, length.into()), reply);
    }

    fn readdir(
        &self,
        _: &Request,
        node: INodeNo,
        _: FileHandle,
        at: u64,
        mut reply: ReplyDirectory,
    ) {
        let (tree, inode) = split(node);
        if inode == TOP {
            return reply.ok();
        }
        self.read_tree(
            tree,
            move |disk| disk.list(inode),
            move |listed| {
                let directory = match listed {
                    Ok(directory) => directory,
                    Err(error) => return reply.error(error),
                };
                let rest = directory.0.iter().skip(usize::try_from(at).unwrap_or(usize::MAX));
                rest.zip(at + 1..).any(|(entry, next)| {
                    reply.add(
                        join(tree, entry.inode),
                        next,
                        kind_of(entry.kind),
                        OsStr::from_bytes(&entry.name),
                    )
                });
                reply.ok();
            },
        );
    }

    /// Counts as free what the filesystem would gain by growing to the size of its disk.
    fn statfs(&self, _: &Request, node: INodeNo, reply: ReplyStatfs) {
        let tree = split(node).0;
        let size = self.trees.get(tree).map_or(0, |served| served.size);
        self.read_tree(
            tree,
            move |disk| Ok(size - disk.bytes() + disk.free_bytes()?),
            move |free| {
                let [all, free] = [size, free.unwrap_or(0)].map(|bytes| bytes / u64::from(BLOCK));
                reply.statfs(all, free, free, 0, 0, BLOCK, 255, BLOCK);
            },
        );
    }

    // The kernel takes each of the next answers for success, and never asks again.

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.error(Errno::ENOSYS);
    }

    fn getxattr(&self, _: &Request, _: INodeNo, _: &OsStr, _: u32, reply: ReplyXattr) {
        reply.error(Errno::ENOSYS);
    }
}
