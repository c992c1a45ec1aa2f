//! The NFS procedures on directories. Each acts on one name in one open directory and follows no
//! symlink, so no path is ever walked.

use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, CWD, FileType, Mode, RawDir, SeekFrom};
use rustix::io::Errno;

use super::attributes::{Change, FIFO, SOCKET};
use super::handle::Object;
use super::xdr::GARBAGE;
use super::{Call, MOST_DATA, Result};
use crate::entry::{child, is_dots, open_dir, path_of};
use crate::room::BYTES_PER_NAME;

/// Stands for a listing that has no room for one entry.
pub const TOO_SMALL: Errno = Errno::NOBUFS;
const UNCHECKED: u32 = 0;
const GUARDED: u32 = 1;
const EXCLUSIVE: u32 = 2;

/// Reads a directory's handle and a name in it. Linux resolves `.` and `..` by itself.
fn dir_and_name<'a>(call: &mut Call<'a>) -> Result<(Object<'a>, CString)> {
    let dir = call.object()?;
    let name = CString::new(call.arguments.bytes()?).map_err(|_| Errno::ACCESS)?;
    if name.is_empty() || name.as_bytes().contains(&b'/') || is_dots(&name) {
        return Err(Errno::ACCESS.into());
    }
    if !dir.metadata.is_dir() {
        return Err(Errno::NOTDIR.into());
    }
    Ok((dir, name))
}

fn find<'a>(dir: &Object<'a>, name: &CStr) -> Result<Object<'a>> {
    Object::new(dir.volume, child(&dir.file, name)?)
}

fn same_volume(one: &Object, other: &Object) -> Result<()> {
    if one.volume.id == other.volume.id { Ok(()) } else { Err(Errno::XDEV.into()) }
}

pub fn look_up(call: &mut Call) -> Result<()> {
    let (dir, name) = dir_and_name(call)?;
    let _acting = call.caller.act()?;
    let found = find(&dir, &name)?;
    call.reply.bytes(&found.handle()?).after(&found).after(&dir);
    Ok(())
}

/// Has `make` add the name with the wanted mode, and then applies the rest of `change`.
fn add(
    call: &mut Call,
    (dir, name): &(Object, CString),
    mut change: Change,
    make: impl FnOnce(Mode) -> rustix::io::Result<()>,
) -> Result<()> {
    // A name that exists must be reported as such, so that its file can still be emptied.
    let room = call.service.waiting.check_room(dir.volume);
    room.or_else(|full| find(dir, name).map(drop).map_err(|_| full))?;
    let acting = call.caller.act()?;
    make(change.attributes.mode.take().map_or(Mode::RUSR | Mode::WUSR, Mode::from_raw_mode))?;
    let made = find(dir, name)?;
    drop(acting);
    call.service.waiting.added(dir.volume, BYTES_PER_NAME + made.metadata.blocks() * 512);
    call.service.restore.trust(&made);
    describe(call, dir, &made, &change)
}

fn describe(call: &mut Call, dir: &Object, made: &Object, change: &Change) -> Result<()> {
    change.apply(made, call)?;
    call.reply.bool(true).bytes(&made.handle()?).after(made).changed(dir);
    Ok(())
}

fn add_node(call: &mut Call, at: &(Object, CString), change: Change, kind: FileType) -> Result<()> {
    add(call, at, change, |mode| rustix::fs::mknodat(&at.0.file, &at.1, kind, mode, 0))
}

pub fn create(call: &mut Call) -> Result<()> {
    let (at, how) = (dir_and_name(call)?, call.arguments.u32()?);
    let change = match how {
        UNCHECKED | GUARDED => Change::read(&mut call.arguments)?,
        // Forks draw the same verifiers, so a repeat is known by the remembered reply instead.
        EXCLUSIVE => Change::default(),
        _ => return Err(GARBAGE.into()),
    };
    let size = change.size;
    match add_node(call, &at, change, FileType::RegularFile) {
        Err(error) if how == UNCHECKED && Errno::from_io_error(&error) == Some(Errno::EXIST) => {
            let found = find(&at.0, &at.1)?;
            let size = size.filter(|_| found.metadata.is_file());
            describe(call, &at.0, &found, &Change { size, ..Change::default() })
        }
        outcome => outcome,
    }
}

pub fn make_dir(call: &mut Call) -> Result<()> {
    let (at, change) = (dir_and_name(call)?, Change::read(&mut call.arguments)?);
    add(call, &at, change, |mode| rustix::fs::mkdirat(&at.0.file, &at.1, mode))
}

pub fn symlink(call: &mut Call) -> Result<()> {
    let (at, change) = (dir_and_name(call)?, Change::read(&mut call.arguments)?);
    let target = call.arguments.bytes()?;
    add(call, &at, change, |_| rustix::fs::symlinkat(target, &at.0.file, &at.1))
}

pub fn make_node(call: &mut Call) -> Result<()> {
    let at = dir_and_name(call)?;
    let kind = match call.arguments.u32()? {
        SOCKET => FileType::Socket,
        FIFO => FileType::Fifo,
        // A device node would name one of the host's devices.
        _ => return Err(Errno::PERM.into()),
    };
    let change = Change::read(&mut call.arguments)?;
    add_node(call, &at, change, kind)
}

pub fn remove(call: &mut Call, flags: AtFlags) -> Result<()> {
    let (dir, name) = dir_and_name(call)?;
    let _acting = call.caller.act()?;
    rustix::fs::unlinkat(&dir.file, name, flags)?;
    call.reply.changed(&dir);
    Ok(())
}

pub fn rename(call: &mut Call) -> Result<()> {
    let ((from, old), (to, new)) = (dir_and_name(call)?, dir_and_name(call)?);
    same_volume(&from, &to)?;
    let _acting = call.caller.act()?;
    rustix::fs::renameat(&from.file, old, &to.file, new)?;
    call.reply.changed(&from).changed(&to);
    Ok(())
}

pub fn link(call: &mut Call) -> Result<()> {
    let (object, (dir, name)) = (call.object()?, dir_and_name(call)?);
    same_volume(&object, &dir)?;
    call.service.waiting.check_room(dir.volume)?;
    let _acting = call.caller.act()?;
    // This follows only the link in /proc, to the inode itself.
    rustix::fs::linkat(CWD, path_of(&object.file), &dir.file, name, AtFlags::SYMLINK_FOLLOW)?;
    call.service.waiting.added(dir.volume, BYTES_PER_NAME);
    call.reply.after(&object).changed(&dir);
    Ok(())
}

/// Answers READDIR, or with `plus` READDIRPLUS.
/// Cookies are the host filesystem's own offsets, which need no verifier.
pub fn list(call: &mut Call, plus: bool) -> Result<()> {
    let (dir, cookie, _verifier) = (call.object()?, call.arguments.u64()?, call.arguments.u64()?);
    if plus {
        let _bytes_of_names = call.arguments.u32()?;
    }
    let room = call.arguments.u32()?.min(MOST_DATA) as usize;
    // Two words end the list.
    let limit = call.reply.0.len() + room.saturating_sub(8);
    let _acting = call.caller.act()?;
    let open = open_dir(&dir.file)?;
    rustix::fs::seek(&open, SeekFrom::Start(cookie))?;
    let reply = call.reply.after(&dir).u64(0);
    let start = reply.0.len();

    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut entries = RawDir::new(&open, &mut buffer);
    while let Some(entry) = entries.next().transpose()? {
        let (name, before) = (entry.file_name(), reply.0.len());
        reply.bool(true).u64(entry.ino()).bytes(name.to_bytes()).u64(entry.next_entry_cookie());
        if plus {
            match (!is_dots(name)).then(|| find(&dir, name)) {
                Some(Ok(found)) => reply.after(&found).bool(true).bytes(&found.handle()?),
                _ => reply.bool(false).bool(false),
            };
        }
        if reply.0.len() > limit {
            reply.0.truncate(before);
            reply.bool(false).bool(false);
            return if before == start { Err(TOO_SMALL.into()) } else { Ok(()) };
        }
    }
    reply.bool(false).bool(true);
    Ok(())
}
