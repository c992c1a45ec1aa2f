//! What has changed in a directory tree, as the entries of an OCI layer.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::files::{At, FileError};

/// Each entry's inode and time of change, which no program can set back.
pub(super) struct Inventory {
    root: PathBuf,
    entries: BTreeMap<PathBuf, (u64, i64, i64)>,
}

impl Inventory {
    pub fn take(root: &Path) -> Result<Self, FileError> {
        let mut entries = BTreeMap::new();
        for entry in WalkDir::new(root).min_depth(1) {
            let entry = entry.at("list", root)?;
            let meta = entry.metadata().at("inspect", entry.path())?;
            let path = entry.path().strip_prefix(root).expect("the walk stays below its root");
            entries.insert(path.to_owned(), (meta.ino(), meta.ctime(), meta.ctime_nsec()));
        }
        Ok(Self { root: root.to_owned(), entries })
    }

    /// Puts a whiteout in the place of what is gone, and lists all that is new or changed, each
    /// after its parents.
    pub fn changes(self) -> Result<BTreeSet<PathBuf>, FileError> {
        let now = Self::take(&self.root)?.entries;
        let differs = |path: &&PathBuf| self.entries.get(*path) != now.get(*path);
        let mut changed: Vec<_> = now.keys().filter(differs).cloned().collect();
        for gone in self.entries.keys().filter(|path| !now.contains_key(*path)) {
            let (parent, name) = gone.parent().zip(gone.file_name()).expect("it is not the root");
            // Whatever removed or replaced a directory hides its contents too.
            let is_kept = parent.as_os_str().is_empty() || now.contains_key(parent);
            if is_kept && self.root.join(parent).symlink_metadata().is_ok_and(|it| it.is_dir()) {
                let whiteout = parent.join(OsString::from_iter([".wh.".as_ref(), name]));
                File::create(self.root.join(&whiteout)).at("create", &whiteout)?;
                changed.push(whiteout);
            }
        }
        let with_parents = changed.iter().flat_map(|path| path.ancestors());
        Ok(with_parents.filter(|path| !path.as_os_str().is_empty()).map(Path::to_owned).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn new_replaced_and_removed_entries_are_listed_and_the_rest_is_not() {
        let root = tempfile::tempdir().unwrap();
        let sh = |script| {
            let status = Command::new("sh").args(["-euc", script]).current_dir(&root).status();
            assert!(status.unwrap().success());
        };
        sh("mkdir -p a/b gone/deep linked/deep quiet/deep
            touch a/b/same a/b/replaced a/removed gone/deep/x linked/deep/x quiet/deep/y");
        let before = Inventory::take(root.path()).unwrap();
        sh("cp -p a/b/replaced new; mv new a/b/replaced; touch a/added
            rm -r a/removed gone linked; ln -s quiet linked");
        let expected =
            [".wh.gone", "a", "a/.wh.removed", "a/added", "a/b", "a/b/replaced", "linked"];
        assert_eq!(before.changes().unwrap(), expected.map(PathBuf::from).into());
    }
}
