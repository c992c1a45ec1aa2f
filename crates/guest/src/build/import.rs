//! Putting another sandbox's file or directory in the place of a path. That one may be hostile.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use aenv_types::build::guest::COPY_NAME;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use tar::Archive;

use super::At;
use crate::wire::Fault;

/// The path changes in one step, or not at all.
pub fn import(destination: &Path, tar: impl Read) -> Result<(), Fault> {
    let parent = destination.parent().ok_or_else(|| Fault::invalid("`/` cannot be replaced"))?;
    // An earlier copy may have left one, to steer this one.
    if let Some(link) = parent.ancestors().find(|path| path.is_symlink()) {
        let link = link.display();
        return Err(Fault::invalid(format!("'{link}' is a link; name where it leads")));
    }
    fs::create_dir_all(parent).at("make the directory", parent)?;
    let staging = parent.join(format!(".aenv-copy-{}", aenv_types::random_hex::<8>()));
    DirBuilder::new().mode(0o700).create(&staging).at("write in", parent)?;
    let placed = unpack(tar, &staging).and_then(|()| swap(&staging.join(COPY_NAME), destination));
    let cleared = fs::remove_dir_all(&staging);
    placed.and(cleared).at("replace", destination)
}

/// The library keeps every name and hard link inside `staging`, drops set-id bits and extended
/// attributes, and makes a plain file of a device.
fn unpack(tar: impl Read, staging: &Path) -> io::Result<()> {
    let mut archive = Archive::new(tar);
    archive.set_preserve_ownerships(true);
    archive.unpack(staging)
}

fn swap(new: &Path, old: &Path) -> io::Result<()> {
    if new.symlink_metadata()?.is_symlink() {
        return Err(io::Error::new(ErrorKind::InvalidInput, "what came for it is a link"));
    }
    match renameat_with(CWD, new, CWD, old, RenameFlags::EXCHANGE) {
        Err(Errno::NOENT) => fs::rename(new, old),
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

        import(&app, &tar(&[top, link, (file, "copy/tool", none)])[..]).unwrap();
        assert_eq!(app.join("tool").metadata().unwrap().mode() & 0o7777, 0o755);
        let steered = import(&app.join("out/check"), &tar(&[(file, "copy", none)])[..]);
        assert!(steered.unwrap_err().message.contains("is a link"));
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 2);
    }
}
