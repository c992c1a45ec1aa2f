//! Images that are made from the host's own distribution, as OCI layouts.

mod apt;
mod bootstrap;
mod changes;
mod extend;
mod layout;
mod recipe;

use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

pub use self::recipe::Recipe;
use crate::distribution::Distribution;
use crate::files::{self, At, FileError};
use crate::tool::MMDEBSTRAP;
use crate::{DistributionError, ToolError};

#[derive(Debug, thiserror::Error)]
pub enum BuildError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Tool(#[from] ToolError),
    #[error(transparent)]
    Distribution(#[from] DistributionError),
    #[error("apt has no lists for the distribution's own suite `{0}`: run `apt-get update`")]
    NoSources(String),
    #[error("{} holds something other than an OCI layout", .0.display())]
    Occupied(PathBuf),
    #[error("cannot write the image's layer")]
    Layer(#[source] io::Error),
}

/// Whether `layout_dir` holds what [`build`] makes of this recipe as it is now.
pub fn is_built(recipe: Recipe, layout_dir: &Path) -> bool {
    Distribution::of_host().is_ok_and(|host| layout::holds(layout_dir, &recipe.fingerprint(&host)))
}

/// Whether this host has a distribution to make images from, and the tool for it.
pub fn can_build() -> bool {
    Distribution::of_host().is_ok() && MMDEBSTRAP.command().is_ok()
}

/// Makes an OCI layout with the tag `latest`, unless it [`is_built`], and replaces an older one
/// in one step. A recipe that adds to `base` takes it from the sibling directory of that name,
/// and builds it there first.
pub fn build(recipe: Recipe, layout_dir: &Path, progress: &dyn Fn(&str)) -> Result<(), BuildError> {
    let layout_dir = std::path::absolute(layout_dir).at("find", layout_dir)?;
    let occupied = || BuildError::Occupied(layout_dir.clone());
    let (parent, name) = layout_dir.parent().zip(layout_dir.file_name()).ok_or_else(occupied)?;
    let is_empty = fs::read_dir(&layout_dir).is_ok_and(|mut entries| entries.next().is_none());
    if layout_dir.exists() && !is_empty && !layout_dir.join(layout::MARKER).is_file() {
        return Err(occupied());
    }
    files::make_dir(parent)?;
    let base = parent.join(Recipe::Base.name());
    if recipe.extension().is_some() && !is_built(recipe, &layout_dir) {
        build(Recipe::Base, &base, progress)?;
    }
    let _lock = files::lock(parent)?;
    if is_built(recipe, &layout_dir) {
        return Ok(());
    }

    let host = Distribution::of_host()?;
    let prefix = format!(".{}-staging-", name.display());
    files::sweep(parent, |name| name.starts_with(&prefix))?;
    let staging = tempfile::TempDir::with_prefix_in(&prefix, parent).at("write to", parent)?;
    let fresh = staging.path().join("layout");
    let writer = layout::Writer::create(&fresh)?;
    let layers = match recipe.extension() {
        None => vec![bootstrap::run(&host, staging.path(), progress, |tar| writer.add_layer(tar))?],
        Some(extension) => {
            let mut layers = writer.share_layers(&base)?;
            layers.push(extend::run(extension, &layers, &writer, &host, staging.path(), progress)?);
            layers
        }
    };
    writer.finish(&layers, &recipe.settings(), &recipe.fingerprint(&host))?;

    match renameat_with(CWD, &fresh, CWD, &layout_dir, RenameFlags::EXCHANGE) {
        Err(Errno::NOENT) => rustix::fs::rename(&fresh, &layout_dir),
        outcome => outcome,
    }
    .at("replace", &layout_dir)?;
    Ok(files::sync(parent)?)
}
