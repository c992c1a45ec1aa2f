//! A command as a file for a shell to source.
#![forbid(unsafe_code)]

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use crate::accounts::User;

/// A directory in the guest's memory, which is deleted when this is dropped.
pub struct Script {
    dir: PathBuf,
}

impl Script {
    /// Only `user` may read it. `root` is the guest's.
    pub fn write(root: &Path, user: &User, command: &str) -> io::Result<Self> {
        let dir = root.join("dev/.aenv/commands").join(aenv_types::random_hex::<8>());
        fs::create_dir_all(&dir)?;
        let script = Self { dir };
        let mut options = fs::File::options();
        let mut file = options.write(true).create_new(true).mode(0o400).open(script.path())?;
        fchown(&file, Some(user.uid), None)?;
        file.write_all(command.as_bytes()).map(|()| script)
    }

    pub fn path(&self) -> PathBuf {
        self.beside("command")
    }

    /// A name for another file that goes with it.
    pub fn beside(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.dir);
    }
}
