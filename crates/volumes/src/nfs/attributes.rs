//! The NFS procedures on the attributes of files and of the filesystem.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, CWD, FileType, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};
use rustix::io::Errno;

use super::caller::{EXECUTE, READ, WRITE};
use super::handle::Object;
use super::xdr::{GARBAGE, Reader, Writer};
use super::{Call, MOST_DATA, Result, files};
use crate::Attributes;
use crate::entry::path_of;

/// Stands for a change whose guard does not match.
pub const OUT_OF_DATE: Errno = Errno::CANCELED;
pub const SOCKET: u32 = 6;
pub const FIFO: u32 = 7;

fn time(seconds: i64, nanos: i64) -> u64 {
    seconds.clamp(0, u32::MAX.into()).cast_unsigned() << 32 | nanos.cast_unsigned()
}

impl Writer {
    fn attributes(&mut self, object: &Object, file: &Metadata) -> &mut Self {
        let kind = match FileType::from_raw_mode(file.mode()) {
            FileType::Directory => 2,
            FileType::Symlink => 5,
            FileType::Socket => SOCKET,
            FileType::Fifo => FIFO,
            _ => 1,
        };
        let links = u32::try_from(file.nlink()).unwrap_or(u32::MAX);
        self.u32(kind).u32(file.mode() & 0o7777).u32(links).u32(file.uid()).u32(file.gid());
        self.u64(file.size()).u64(file.blocks() * 512).u64(0);
        // The id of the filesystem, by which a guest tells its volumes apart.
        self.raw(&object.volume.id.as_str().as_bytes()[..8]).u64(file.ino());
        self.u64(time(file.atime(), file.atime_nsec()));
        self.u64(time(file.mtime(), file.mtime_nsec()));
        self.u64(time(file.ctime(), file.ctime_nsec()))
    }

    /// A `post_op_attr`.
    pub fn after(&mut self, object: &Object) -> &mut Self {
        match object.file.metadata() {
            Ok(file) => self.bool(true).attributes(object, &file),
            Err(_) => self.bool(false),
        }
    }

    /// A `wcc_data`. It has no "before", as another guest may have made a change in between.
    pub fn changed(&mut self, object: &Object) -> &mut Self {
        self.bool(false).after(object)
    }
}

/// A `sattr3`.
#[derive(Default)]
pub struct Change {
    pub attributes: Attributes,
    pub size: Option<u64>,
    pub times: Option<Timestamps>,
}

impl Change {
    pub fn read(from: &mut Reader) -> Result<Self> {
        let mode = from.optional(Reader::u32)?.map(|mode| mode & 0o7777);
        let (uid, gid) = (from.optional(Reader::u32)?, from.optional(Reader::u32)?);
        let size = from.optional(Reader::u64)?;
        let mut time = || -> Result<_> {
            match from.u32()? {
                0 => Ok(Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT }),
                1 => Ok(Timespec { tv_sec: 0, tv_nsec: UTIME_NOW }),
                2 => Ok(Timespec { tv_sec: from.u32()?.into(), tv_nsec: from.u32()?.into() }),
                _ => Err(GARBAGE.into()),
            }
        };
        let times = Timestamps { last_access: time()?, last_modification: time()? };
        let given = [times.last_access, times.last_modification].map(|t| t.tv_nsec != UTIME_OMIT);
        let times = given.contains(&true).then_some(times);
        Ok(Self { attributes: Attributes { uid, gid, mode }, size, times })
    }

    pub fn apply(&self, object: &Object, Call { service, caller, .. }: &Call) -> Result<()> {
        // No attribute comes from the guest's cache, but its own change must not make a file stale.
        if self.size == Some(0) || service.restore.check(object).is_ok() {
            service.restore.trust(object);
        }
        let resized = self.size.map(|_| files::open_to_write(object, caller)).transpose()?;
        let _acting = caller.act()?;
        if let Some((file, size)) = resized.zip(self.size) {
            rustix::fs::ftruncate(file, size)?;
        }
        self.attributes.apply(&object.file)?;
        let Some(times) = &self.times else { return Ok(()) };
        // Resizing has set the time, which a writer who is not the owner could not do here.
        if self.size.is_some() && times.last_modification.tv_nsec == UTIME_NOW {
            return Ok(());
        }
        Ok(rustix::fs::utimensat(CWD, path_of(&object.file), times, AtFlags::empty())?)
    }
}

pub fn get(call: &mut Call) -> Result<()> {
    let object = call.object()?;
    call.reply.attributes(&object, &object.metadata);
    Ok(())
}

pub fn set(call: &mut Call) -> Result<()> {
    let (object, change) = (call.object()?, Change::read(&mut call.arguments)?);
    let changed_at = time(object.metadata.ctime(), object.metadata.ctime_nsec());
    if call.arguments.optional(Reader::u64)?.is_some_and(|guard| guard != changed_at) {
        return Err(OUT_OF_DATE.into());
    }
    change.apply(&object, call)?;
    call.reply.changed(&object);
    Ok(())
}

pub fn access(call: &mut Call) -> Result<()> {
    let (object, asked) = (call.object()?, call.arguments.u32()?);
    // Read; modify, extend and delete; look up or execute.
    let meanings = match object.metadata.is_dir() {
        true => [(READ, 0x01), (WRITE, 0x1c), (EXECUTE, 0x02)],
        false => [(READ, 0x01), (WRITE, 0x0c), (EXECUTE, 0x20)],
    };
    let granted = meanings.iter().filter(|(right, _)| call.caller.may(*right, &object.metadata));
    call.reply.after(&object).u32(asked & granted.map(|(_, bits)| bits).sum::<u32>());
    Ok(())
}

pub fn space(call: &mut Call) -> Result<()> {
    let object = call.object()?;
    let disk = rustix::fs::fstatvfs(&object.volume.root)?;
    let [total, free, available] =
        [disk.f_blocks, disk.f_bfree, disk.f_bavail].map(|n| n.saturating_mul(disk.f_frsize));
    call.reply.after(&object).u64(total).u64(free).u64(available);
    call.reply.u64(disk.f_files).u64(disk.f_ffree).u64(disk.f_favail).u32(0);
    Ok(())
}

pub fn abilities(call: &mut Call) -> Result<()> {
    const LINKS_SYMLINKS_AND_TIMES: u32 = 0x1b;
    let object = call.object()?;
    call.reply.after(&object);
    for _reading_then_writing in 0..2 {
        call.reply.u32(MOST_DATA).u32(MOST_DATA).u32(4096);
    }
    let (listing_bytes, most_file_bytes) = (64 << 10, i64::MAX.cast_unsigned());
    call.reply.u32(listing_bytes).u64(most_file_bytes).u64(time(0, 1));
    call.reply.u32(LINKS_SYMLINKS_AND_TIMES);
    Ok(())
}

pub fn name_limits(call: &mut Call) -> Result<()> {
    let (object, most_links, most_name_bytes) = (call.object()?, 65000, 255);
    call.reply.after(&object).u32(most_links).u32(most_name_bytes);
    // Long names are refused, only root gives files away, and case matters and is kept.
    call.reply.bool(true).bool(true).bool(false).bool(true);
    Ok(())
}
