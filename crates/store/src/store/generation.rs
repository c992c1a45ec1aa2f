//! A count that the store keeps in step with its catalog, to tell when that is an older copy.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use super::Store;
use crate::{Result, StoreError};

const FILE: &str = "generation";

impl Store {
    /// Returns `None` if no generation has been set, or if a loss of power has torn it.
    pub fn generation(&self) -> Result<Option<i64>> {
        match fs::read(self.0.local.root.join(FILE)) {
            Ok(bytes) => Ok(bytes.try_into().ok().map(i64::from_le_bytes)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(StoreError::directory(&self.0.local.root, error)),
        }
    }

    /// The catalog must have `number` on its disk already. The file is overwritten in place, so
    /// that this works on a full disk.
    pub fn set_generation(&self, number: i64) -> Result<()> {
        let root = &self.0.local.root;
        let file = File::options().write(true).create(true).truncate(false).open(root.join(FILE));
        let written = file.and_then(|file| file.write_all_at(&number.to_le_bytes(), 0));
        written.map_err(|error| StoreError::directory(root, error))
    }
}
