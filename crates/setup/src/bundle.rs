//! What a package carries beside the program, in `PREFIX/lib/aenv`.

use std::path::{Path, PathBuf};

use crate::rootfs::Recipe;

/// Any of its parts may be absent.
#[derive(Clone, Debug)]
pub struct Bundle(PathBuf);

impl Bundle {
    pub fn at(dir: &Path) -> Self {
        Self(dir.to_owned())
    }

    /// That of the running program, which is `PREFIX/bin/aenv`.
    pub fn installed() -> Option<Self> {
        let dir = std::env::current_exe().ok()?.parent()?.parent()?.join("lib/aenv");
        dir.is_dir().then_some(Self(dir))
    }

    /// The part of the running program's bundle that `part` names, if it has that.
    pub fn find(part: impl FnOnce(&Self) -> PathBuf) -> Option<PathBuf> {
        Some(part(&Self::installed()?)).filter(|path| path.exists())
    }

    /// Laid out as [`Kernel::install`](crate::Kernel::install) does.
    pub fn kernel(&self) -> PathBuf {
        self.0.join("kernel")
    }

    /// Has `firecracker` and `jailer`.
    pub fn firecracker(&self) -> PathBuf {
        self.0.join("firecracker")
    }

    /// An OCI layout.
    pub fn image(&self, recipe: Recipe) -> PathBuf {
        self.0.join("images").join(recipe.name())
    }
}
