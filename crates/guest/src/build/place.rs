//! Writing a bundle into the guest, by the rules of `COPY`.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use aenv_types::build::guest::{Placement, XATTR_PREFIX};
use rustix::fs::{self as sys, AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};
use tar::{Archive, Entry, EntryType};

use super::At;
use crate::context::Context;
use crate::gvisor;
use crate::wire::{Fault, Result};

const WRITE_BYTES: usize = 128 << 10;
/// The most symbolic links that one path may go through, as in Linux.
const MOST_LINKS: usize = 40;

struct Placer<'a> {
    placement: &'a Placement,
    owner: Option<(u32, u32)>,
    directory: PathBuf,
    /// A directory gets its time once nothing more is written in it.
    times: Vec<(PathBuf, u64)>,
}

pub fn place(context: &Context, placement: &Placement, bundle: impl Read) -> Result<()> {
    let caller = context.caller(placement.user.as_deref().or(Some("0")))?;
    let owner = placement.owner.as_ref().map(|spec| {
        let unknown = || Fault::invalid(format!("the user or group '{spec}' does not exist"));
        caller.accounts.owner(spec).ok_or_else(unknown)
    });
    let destination = caller.resolve(&placement.destination)?;
    let destination = follow_links(&destination).at("write", &destination)?;
    let directory = destination.clone();
    let mut placer = Placer { placement, owner: owner.transpose()?, directory, times: Vec::new() };
    let mut is_tree = placement.destination.ends_with('/') || destination.is_dir();

    for entry in Archive::new(bundle).entries().at("read files for", &destination)? {
        let mut entry = entry.at("read files for", &destination)?;
        let name = inside(&entry.path().at("read files for", &destination)?);
        if entry.header().entry_type().is_pax_global_extensions() {
            continue;
        }
        if name.as_os_str().is_empty() {
            is_tree = true;
            placer.make_directories(&destination).at("make the directory", &destination)?;
            continue;
        }
        let path = if is_tree { destination.join(name) } else { destination.clone() };
        placer.add(&path, &mut entry).at("write", &path)?;
    }
    placer.times.iter().try_for_each(|(path, time)| set_time(path, *time).at("date", path))
}

/// A name from a tar, as a relative path that does not lead upwards.
fn inside(name: &Path) -> PathBuf {
    name.components().fold(PathBuf::new(), |mut path, part| {
        match part {
            Component::Normal(name) => path.push(name),
            Component::ParentDir => drop(path.pop()),
            _ => {}
        }
        path
    })
}

/// The path that `path` leads to, also through links whose targets do not exist yet.
pub(super) fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let parts = |path: &Path| Vec::from_iter(path.iter().rev().map(OsStr::to_owned));
    let (mut reached, mut left, mut links) = (PathBuf::from("/"), parts(path), 0);
    while let Some(part) = left.pop() {
        match part.as_encoded_bytes() {
            b"." => {}
            b".." => drop(reached.pop()),
            _ => match fs::read_link(reached.join(&part)) {
                Ok(_) if links == MOST_LINKS => return Err(rustix::io::Errno::LOOP.into()),
                Ok(target) => {
                    links += 1;
                    left.extend(parts(&target));
                }
                Err(_) => reached.push(part),
            },
        }
    }
    Ok(reached)
}

impl Placer<'_> {
    fn make_directories(&self, path: &Path) -> io::Result<()> {
        let missing: Vec<_> = path.ancestors().take_while(|path| !path.is_dir()).collect();
        for path in missing.into_iter().rev() {
            fs::create_dir(path)?;
            self.owner.map_or(Ok(()), |(uid, gid)| lchown(path, Some(uid), Some(gid)))?;
        }
        Ok(())
    }

    fn add(&mut self, path: &Path, entry: &mut Entry<'_, impl Read>) -> io::Result<()> {
        let kind = entry.header().entry_type();
        match self.create(path, entry) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.make_directories(path.parent().unwrap_or(path))?;
                self.create(path, entry)?;
            }
            // A link to a directory, such as `/lib`, stays a link, unless an archive replaces it.
            Err(_)
                if kind.is_dir()
                    && path.is_dir()
                    && !(self.placement.replaces && path.is_symlink()) =>
            {
                if self.placement.spares_directories || path.is_symlink() {
                    return Ok(());
                }
            }
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                let is_tree = self.placement.replaces && path.is_dir();
                if is_tree { fs::remove_dir_all(path) } else { fs::remove_file(path) }?;
                self.create(path, entry)?;
            }
            created => created?,
        }
        // gVisor gives a file to whoever links to it.
        if kind.is_hard_link() && !gvisor::is_kernel() {
            Ok(())
        } else {
            self.describe(path, entry)
        }
    }

    /// Reads no data unless the name was free.
    fn create(&self, path: &Path, entry: &mut Entry<'_, impl Read>) -> io::Result<()> {
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        let header = entry.header();
        let node = |kind| {
            let numbers =
                header.device_major().ok().flatten().zip(header.device_minor().ok().flatten());
            let (major, minor) = numbers.unwrap_or_default();
            Ok(sys::mknodat(CWD, path, kind, Mode::empty(), sys::makedev(major, minor))?)
        };
        match header.entry_type() {
            EntryType::Directory => fs::create_dir(path),
            EntryType::Symlink => symlink(target, path),
            EntryType::Link => fs::hard_link(self.directory.join(inside(&target)), path),
            EntryType::Fifo => node(FileType::Fifo),
            EntryType::Char => node(FileType::CharacterDevice),
            EntryType::Block => node(FileType::BlockDevice),
            _ => {
                let mut file = BufWriter::with_capacity(WRITE_BYTES, File::create_new(path)?);
                if io::copy(entry, &mut file)? != entry.size() {
                    return Err(ErrorKind::UnexpectedEof.into());
                }
                file.flush()
            }
        }
    }

    /// The owner comes first, as a change of it clears set-id bits and capabilities.
    fn describe(&mut self, path: &Path, entry: &mut Entry<'_, impl Read>) -> io::Result<()> {
        let header = entry.header();
        let (kind, time) = (header.entry_type(), header.mtime()?);
        let id = |id: u64| u32::try_from(id).map_err(io::Error::other);
        let (uid, gid) = self.owner.unwrap_or((id(header.uid()?)?, id(header.gid()?)?));
        lchown(path, Some(uid), Some(gid))?;
        if !kind.is_symlink() {
            let mode = self.placement.mode.apply(header.mode()?, kind.is_dir());
            fs::set_permissions(path, Permissions::from_mode(mode))?;
        }
        for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
            if let Some(name) = record.key_bytes().strip_prefix(XATTR_PREFIX.as_bytes()) {
                match sys::lsetxattr(path, name, record.value_bytes(), XattrFlags::empty()) {
                    // Those of other systems, which Docker drops too.
                    Ok(()) | Err(rustix::io::Errno::OPNOTSUPP) => {}
                    Err(error) => return Err(error.into()),
                }
            }
        }
        if kind.is_dir() {
            self.times.push((path.to_owned(), time));
            return Ok(());
        }
        set_time(path, time)
    }
}

pub(crate) fn set_time(path: &Path, seconds: u64) -> io::Result<()> {
    let time = Timespec { tv_sec: seconds.cast_signed(), tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(sys::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
