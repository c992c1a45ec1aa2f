//! Taking over the kernel that a package carries.
//!
//! It is copied, so that an upgrade of the package changes nothing under a running server. It
//! keeps its `modules_id`, so that all servers of one release have the same kernel.

use std::fs;
use std::path::Path;

use super::{INITRAMFS, InstallError, Kernel, OWN_FILES, Record, STAGING};
use crate::files::{self, At, FileError};

impl Kernel {
    /// Makes the kernel in `bundled` the one in `dir`, unless the operator has put one there.
    pub fn adopt(dir: &Path, bundled: &Path) -> Result<Self, InstallError> {
        files::make_dir(dir)?;
        let _lock = files::lock(dir)?;
        let present = Self::read(dir).ok();
        if let Some((record, kernel)) = &present
            && record.source.starts_with(OWN_FILES)
        {
            return Ok(kernel.clone());
        }
        let (record, original) =
            Self::read(bundled).map_err(|_| InstallError::DamagedBundle(bundled.to_owned()))?;
        if let Some((_, kernel)) = present.filter(|(had, _)| had.modules_id == record.modules_id) {
            return Ok(kernel);
        }
        let staging = tempfile::TempDir::with_prefix_in(STAGING, dir).at("write to", dir)?;
        let home = staging.path().join("home");
        copy(&original.home, &home)?;
        Ok(Self::switch(dir, &home, &Record { source: "package".into(), ..record })?)
    }
}

fn copy(from: &Path, to: &Path) -> Result<(), FileError> {
    files::make_dir(to)?;
    for entry in fs::read_dir(from).at("list", from)? {
        let name = entry.at("list", from)?.file_name();
        let (source, target) = (from.join(&name), to.join(&name));
        if source.is_dir() {
            copy(&source, &target)?;
        } else if !name.to_string_lossy().starts_with(INITRAMFS) {
            fs::copy(&source, &target).at("copy", &source)?;
            files::set_mode(&target, 0o644)?;
            files::sync(&target)?;
        }
    }
    files::sync(to)
}
