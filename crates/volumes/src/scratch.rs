//! A directory beside the volumes, for uploads under way and for trees being deleted.

use std::fs;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use aenv_types::random_hex;
use rustix::fs::CWD;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Scratch(PathBuf);

/// An unused name. Whatever has it when this is dropped is deleted.
#[derive(Debug)]
pub(crate) struct TempPath {
    scratch: Scratch,
    pub path: PathBuf,
}

impl Scratch {
    /// Deletes what an earlier server left.
    pub fn open(dir: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&dir)?;
        let scratch = Self(dir);
        for left in fs::read_dir(&scratch.0)?.collect::<io::Result<Vec<_>>>()? {
            drop(TempPath { scratch: scratch.clone(), path: left.path() });
        }
        Ok(scratch)
    }

    pub fn temp_path(&self) -> TempPath {
        TempPath { scratch: self.clone(), path: self.0.join(random_hex::<16>()) }
    }

    /// Takes a file or a tree out of `dir` in one step, and then deletes it.
    pub fn discard(&self, dir: impl AsFd, name: &Path) -> io::Result<()> {
        Ok(rustix::fs::renameat(dir, name, CWD, &self.temp_path().path)?)
    }

    /// A guest can nest directories deeper than any stack, so each is moved up here to be emptied.
    /// No guest can swap a name that is directly in the scratch directory for a symlink.
    fn delete(&self, path: &Path) -> io::Result<()> {
        match fs::remove_file(path) {
            Err(error) if error.kind() == io::ErrorKind::IsADirectory => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            outcome => return outcome,
        }
        let batch = random_hex::<16>();
        let numbered = |number: u64| self.0.join(format!("{batch}-{number}"));
        fs::rename(path, numbered(0))?;
        let (mut done, mut found) = (0, 1);
        while done < found {
            for entry in fs::read_dir(numbered(done))? {
                let path = entry?.path();
                match fs::remove_file(&path) {
                    Err(error) if error.kind() == io::ErrorKind::IsADirectory => {
                        fs::rename(&path, numbered(found))?;
                        // It may have been swapped since it was seen to be a directory.
                        if fs::symlink_metadata(numbered(found))?.is_dir() {
                            found += 1;
                        } else {
                            fs::remove_file(numbered(found))?;
                        }
                    }
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    outcome => outcome?,
                }
            }
            fs::remove_dir(numbered(done))?;
            done += 1;
        }
        Ok(())
    }
}

impl Drop for TempPath {
    fn drop(&mut self) {
        if let Err(error) = self.scratch.delete(&self.path) {
            tracing::warn!(%error, "some deleted files of a volume stay until the next start");
        }
    }
}
