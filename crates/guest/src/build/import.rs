//! Replaces a path with a file or directory from another sandbox, which may be hostile.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use aenv_types::build::guest::{COPY_NAME, XATTR_PREFIX};
use aenv_types::copy::{Dropped, MOST_DROPPED};
use rustix::fs::{self as sys, CWD, FileType, Mode, RenameFlags, XattrFlags, renameat_with};
use rustix::io::Errno;
use tar::{Archive, Entry, EntryType};

use super::At;
use super::place::set_time;
use crate::wire::{Fault, Result};

const ACLS: [&str; 2] = ["system.posix_acl_access", "system.posix_acl_default"];
const SET_ID_BITS: [(u32, &str); 2] = [(0o4000, "the set-uid bit"), (0o2000, "the set-gid bit")];
const MOST_REPORTED_CHARS: usize = 500;

/// The path changes in one step, or not at all. Returns what the copy lacks.
pub fn import(destination: &Path, tar: impl Read) -> Result<Vec<Dropped>> {
    let parent = destination.parent().ok_or_else(|| Fault::invalid("`/` cannot be replaced"))?;
    // An earlier copy may have left one, to steer this one.
    if let Some(link) = parent.ancestors().find(|path| path.is_symlink()) {
        let message = format!("'{}' is a link; name where it leads", link.display());
        return Err(Fault::already_exists(message));
    }
    fs::create_dir_all(parent).at("make the directory", parent)?;
    let staging = parent.join(format!(".aenv-copy-{}", aenv_types::random_hex::<8>()));
    DirBuilder::new().mode(0o700).create(&staging).at("write in", parent)?;
    // The copies must not inherit the parent's default ACL.
    let _ = sys::removexattr(&staging, ACLS[1]);
    let mut unpacker = Unpacker { staging: &staging, destination, dropped: Vec::new() };
    let placed = unpacker.unpack(tar).and_then(|()| swap(&staging.join(COPY_NAME), destination));
    let cleared = fs::remove_dir_all(&staging);
    placed.and(cleared).at("replace", destination).map(|()| unpacker.dropped)
}

/// What is set on a file once it exists.
struct Description {
    path: PathBuf,
    owner: (u32, u32),
    mode: u32,
    time: u64,
    attributes: Vec<(String, Vec<u8>)>,
}

/// It keeps all that a test can see, but for what would give the source's code privileges here:
/// set-id bits on files, capabilities and other attributes of the system, and devices.
struct Unpacker<'a> {
    staging: &'a Path,
    destination: &'a Path,
    dropped: Vec<Dropped>,
}

impl Unpacker<'_> {
    fn unpack(&mut self, tar: impl Read) -> io::Result<()> {
        let (mut archive, mut directories) = (Archive::new(tar), Vec::new());
        archive.set_preserve_ownerships(true);
        for entry in archive.entries()? {
            let mut entry = entry?;
            let (kind, description) = (entry.header().entry_type(), self.describe(&mut entry)?);
            if kind.is_block_special() || kind.is_character_special() {
                self.note(&description.path, "a device or a socket");
                continue;
            }
            // The library keeps every name and hard link inside `staging`.
            if !entry.unpack_in(self.staging)? || kind.is_symlink() {
                continue;
            }
            if kind == EntryType::Fifo {
                // The library has made a plain file of it.
                self.check(&description.path)?;
                fs::remove_file(&description.path)?;
                sys::mknodat(CWD, &description.path, FileType::Fifo, Mode::empty(), 0)?;
            }
            // A hard link is described too, because gVisor gives a file to whoever links to it.
            if kind.is_dir() { directories.push(description) } else { self.apply(description)? }
        }
        // A directory comes after its contents, which would change its time and inherit its ACL.
        directories.into_iter().rev().try_for_each(|directory| self.apply(directory))
    }

    fn describe(&mut self, entry: &mut Entry<'_, impl Read>) -> io::Result<Description> {
        let (path, header) = (self.staging.join(entry.path()?), entry.header());
        let id = |id: u64| u32::try_from(id).map_err(io::Error::other);
        let owner = (id(header.uid()?)?, id(header.gid()?)?);
        let (mut mode, time, mut attributes) =
            (header.mode()? & 0o7777, header.mtime()?, Vec::new());
        for (bit, name) in SET_ID_BITS {
            if mode & bit != 0 && !header.entry_type().is_dir() {
                mode &= !bit;
                self.note(&path, name);
            }
        }
        for record in entry.pax_extensions()?.into_iter().flatten() {
            let record = record?;
            match record.key().ok().and_then(|key| key.strip_prefix(XATTR_PREFIX)) {
                Some(name) if name.starts_with("user.") || ACLS.contains(&name) => {
                    attributes.push((name.to_owned(), record.value_bytes().to_vec()));
                }
                Some(name) => self.note(&path, &format!("the attribute {name}")),
                None => {}
            }
        }
        Ok(Description { path, owner, mode, time, attributes })
    }

    /// Refuses a path that leaves `staging` or leads through a link.
    fn check(&self, path: &Path) -> io::Result<()> {
        if path.starts_with(self.staging) && path.canonicalize()? == path {
            return Ok(());
        }
        Err(io::Error::new(ErrorKind::InvalidInput, "a name in what came leads through a link"))
    }

    fn apply(&mut self, description: Description) -> io::Result<()> {
        let Description { path, owner, mode, time, attributes } = description;
        self.check(&path)?;
        lchown(&path, Some(owner.0), Some(owner.1))?;
        fs::set_permissions(&path, Permissions::from_mode(mode))?;
        for (name, value) in attributes {
            match sys::lsetxattr(&path, &name, &value, XattrFlags::empty()) {
                // gVisor has no ACLs.
                Err(rustix::io::Errno::OPNOTSUPP) => {
                    self.note(&path, &format!("the attribute {name}"))
                }
                set => set?,
            }
        }
        set_time(&path, time)
    }

    fn note(&mut self, path: &Path, what: &str) {
        if self.dropped.len() < MOST_DROPPED {
            let inside = path.strip_prefix(self.staging.join(COPY_NAME)).unwrap_or(path);
            let path = PathBuf::from_iter(self.destination.join(inside).components());
            let cut = |text: &str| text.chars().take(MOST_REPORTED_CHARS).collect();
            self.dropped.push(Dropped { path: cut(&path.to_string_lossy()), what: cut(what) });
        }
    }
}

fn swap(new: &Path, old: &Path) -> io::Result<()> {
    if new.symlink_metadata()?.is_symlink() {
        return Err(io::Error::new(ErrorKind::InvalidInput, "what came for it is a link"));
    }
    match renameat_with(CWD, new, CWD, old, RenameFlags::EXCHANGE) {
        Err(Errno::NOENT) => fs::rename(new, old),
        // gVisor cannot do it in one step.
        Err(Errno::INVAL) if old.symlink_metadata().is_err() => fs::rename(new, old),
        Err(Errno::INVAL) => {
            let aside = new.with_extension("replaced");
            fs::rename(old, &aside)?;
            fs::rename(new, old).or_else(|error| fs::rename(&aside, old).and(Err(error)))
        }
        swapped => Ok(swapped?),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use tar::{Builder, EntryType, Header};

    use super::*;

    /// Names go in unchecked, as a hostile guest would write them.
    fn tar(entries: &[(EntryType, &str, &Path)]) -> Vec<u8> {
        let (mut tar, me) = (Builder::new(Vec::new()), fs::metadata("/proc/self").unwrap());
        for (kind, name, target) in entries {
            let mut header = Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(target.as_os_str().as_encoded_bytes()).unwrap();
            header.set_entry_type(*kind);
            header.set_mode(0o4755);
            header.set_uid(me.uid().into());
            header.set_gid(me.gid().into());
            header.set_size(0);
            header.set_cksum();
            tar.append(&header, io::empty()).unwrap();
        }
        tar.into_inner().unwrap()
    }

    #[test]
    fn nothing_in_a_tar_reaches_beyond_its_destination() {
        let dir = tempfile::tempdir().unwrap();
        let (app, tests) = (dir.path().join("app"), dir.path().join("tests"));
        let (check, none) = (tests.join("check"), Path::new(""));
        DirBuilder::new().mode(0o700).create(&tests).unwrap();
        fs::write(&check, "ours").unwrap();
        let (top, file) = ((EntryType::Directory, "copy", none), EntryType::Regular);
        let link = (EntryType::Symlink, "copy/out", tests.as_path());
        for entries in [
            &[top, (file, "../tests/check", none)][..],
            &[top, (file, check.to_str().unwrap(), none)],
            &[top, link, (file, "copy/out/check", none)],
            &[top, (EntryType::Link, "copy/same", &check), (file, "copy/same", none)],
            &[top, link, (EntryType::Directory, "copy/out", none)],
            &[(EntryType::Symlink, "copy", &tests)],
        ] {
            let _ = import(&app, &tar(entries)[..]);
            assert_eq!(fs::read_to_string(&check).unwrap(), "ours", "{entries:?}");
            assert!(!app.is_symlink() && check.metadata().unwrap().nlink() == 1);
            assert_eq!(tests.metadata().unwrap().mode() & 0o777, 0o700);
        }

        let dropped = import(&app, &tar(&[top, link, (file, "copy/tool", none)])[..]).unwrap();
        let tool = app.join("tool").display().to_string();
        assert!(dropped.contains(&Dropped { path: tool, what: "the set-uid bit".into() }));
        assert_eq!(app.join("tool").metadata().unwrap().mode() & 0o7777, 0o755);
        let steered = import(&app.join("out/check"), &tar(&[(file, "copy", none)])[..]);
        assert!(steered.unwrap_err().message.contains("is a link"));
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 2);
    }
}
