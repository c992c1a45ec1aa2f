//! Listing how two mounted copies of a disk differ. No link is followed.
#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aenv_types::agent::Compare;
use aenv_types::checkpoint::{Change, ChangeKind, Diff};

use crate::wire::{self, Fault, Result};

/// This limit is below the most that the host reads of a reply.
const MOST_REPLY_BYTES: usize = 1_000_000;

struct Walk<'a> {
    asked: &'a Compare,
    below: PathBuf,
    /// The paths still to visit, each with whether its parent is a directory on either side.
    next: Vec<(PathBuf, [bool; 2])>,
    diff: Diff,
    bytes: usize,
}

pub fn compare(asked: &Compare) -> Result<Diff> {
    let below = asked.below.trim_start_matches('/').into();
    let next = vec![(PathBuf::new(), [true; 2])];
    let mut walk = Walk { asked, below, next, diff: Diff::default(), bytes: 0 };
    while let Some((path, sides)) = walk.next.pop().filter(|_| !walk.diff.truncated) {
        let visited = walk.visit(&path, sides);
        visited.map_err(|error| Fault::io("compare", &Path::new("/").join(path), &error))?;
    }
    Ok(walk.diff)
}

fn stat(path: &Path, may_exist: bool) -> io::Result<Option<Metadata>> {
    match may_exist.then(|| path.symlink_metadata()).transpose() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        found => found,
    }
}

impl Walk<'_> {
    fn visit(&mut self, path: &Path, sides: [bool; 2]) -> io::Result<()> {
        let paths = [&self.asked.before, &self.asked.after].map(|root| Path::new(root).join(path));
        let found = [stat(&paths[0], sides[0])?, stat(&paths[1], sides[1])?];
        let directories =
            found.each_ref().map(|found| found.as_ref().is_some_and(Metadata::is_dir));
        if let Ok(rest) = self.below.strip_prefix(path)
            && let Some(name) = rest.iter().next()
        {
            self.next.push((path.join(name), directories));
            return Ok(());
        }
        let change = match &found {
            [None, None] => None,
            [None, Some(new)] => Some((ChangeKind::Added, new)),
            [Some(old), None] => Some((ChangeKind::Removed, old)),
            [Some(old), Some(new)] => {
                self.differ(&paths, old, new)?.then_some((ChangeKind::Modified, new))
            }
        };
        if let Some((change, found)) = change {
            let path = format!("/{}", path.display());
            self.note(Change { path, change, directory: found.is_dir() });
        }
        let mut names = BTreeSet::new();
        for side in (0..2).filter(|&side| directories[side]) {
            for entry in fs::read_dir(&paths[side])? {
                names.insert(entry?.file_name());
            }
        }
        self.next.extend(names.into_iter().rev().map(|name| (path.join(name), directories)));
        Ok(())
    }

    fn differ(&self, paths: &[PathBuf; 2], old: &Metadata, new: &Metadata) -> io::Result<bool> {
        let [before, after] = paths;
        let nature = |it: &Metadata| (it.mode(), it.uid(), it.gid(), it.rdev());
        let age = |it: &Metadata| (it.ctime(), it.ctime_nsec(), it.mtime(), it.mtime_nsec());
        if nature(old) != nature(new) || !old.is_dir() && old.len() != new.len() {
            return Ok(true);
        }
        if age(old) == age(new) && old.ctime() < self.asked.recent {
            return Ok(false);
        }
        if old.is_symlink() {
            return Ok(fs::read_link(before)? != fs::read_link(after)?);
        }
        Ok(old.is_file() && !same_content(before, after)?)
    }

    fn note(&mut self, change: Change) {
        self.bytes += wire::to_json(&change).len() + 1;
        self.diff.truncated = self.bytes > MOST_REPLY_BYTES;
        if !self.diff.truncated {
            self.diff.changes.push(change);
        }
    }
}

fn same_content(before: &Path, after: &Path) -> io::Result<bool> {
    let open = |path| File::open(path).map(|file| BufReader::with_capacity(128 << 10, file));
    let (mut old, mut new) = (open(before)?, open(after)?);
    loop {
        let (a, b) = (old.fill_buf()?, new.fill_buf()?);
        let both = a.len().min(b.len());
        if both == 0 || a[..both] != b[..both] {
            return Ok(a.is_empty() && b.is_empty());
        }
        old.consume(both);
        new.consume(both);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn changes_are_found_by_content_and_no_link_is_followed() {
        let dir = tempfile::tempdir().unwrap();
        let [a, b] = ["a", "b"].map(|side| dir.path().join(side));
        for (root, text) in [(&a, "one"), (&b, "two")] {
            fs::create_dir_all(root.join("kept")).unwrap();
            fs::write(root.join("kept/same"), "same").unwrap();
            fs::write(root.join("kept/edited"), text).unwrap();
        }
        fs::create_dir(a.join("was")).unwrap();
        fs::write(a.join("was/same"), "same").unwrap();
        symlink("kept", b.join("was")).unwrap();
        fs::write(b.join("new"), "").unwrap();

        let changes = |below: &str| {
            let [before, after] = [&a, &b].map(|root| root.display().to_string());
            let diff = compare(&Compare { before, after, below: below.into(), recent: 0 }).unwrap();
            Vec::from_iter(diff.changes.iter().map(|it| format!("{:?} {}", it.change, it.path)))
        };
        let all = ["Modified /kept/edited", "Added /new", "Modified /was", "Removed /was/same"];
        assert_eq!(changes("/"), all);
        assert_eq!(changes("/kept/"), all[..1]);
        assert_eq!(changes("/was/same"), all[3..]);
        assert!(changes("/absent/too").is_empty());
    }
}
