//! What a package carries beside the program, in `PREFIX/lib/aenv`.

use std::path::{Path, PathBuf};

use crate::rootfs::Recipe;

/// The directory of a package's kernel, Firecracker and images. Any of them may be absent.
#[derive(Clone, Debug)]
pub struct Bundle(PathBuf);

impl Bundle {
    pub fn at(dir: &Path) -> Self {
        Self(dir.to_owned())
    }

    /// The path that `part` names in the bundle of the running `PREFIX/bin/aenv`, if it exists.
    pub fn find(part: impl FnOnce(&Self) -> PathBuf) -> Option<PathBuf> {
        let dir = std::env::current_exe().ok()?.parent()?.parent()?.join("lib/aenv");
        dir.is_dir().then(|| part(&Self(dir))).filter(|path| path.exists())
    }

    /// The guest kernel's directory, as [`Kernel::install`](crate::Kernel::install) lays it out.
    pub fn kernel(&self) -> PathBuf {
        self.0.join("kernel")
    }

    /// The directory that has `firecracker` and `jailer`.
    pub fn firecracker(&self) -> PathBuf {
        self.0.join("firecracker")
    }

    /// The OCI layout of the recipe's image.
    pub fn image(&self, recipe: Recipe) -> PathBuf {
        self.0.join("images").join(recipe.name())
    }
}
