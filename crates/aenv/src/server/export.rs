//! How guests' disks reach their VMMs.

use aenv_disks::DiskExport;
use aenv_types::RuntimeKind;
use anyhow::Result;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "export-args")]
pub struct Args {}

impl Args {
    pub fn choose(&self, _: RuntimeKind) -> Result<DiskExport> {
        Ok(DiskExport::Fuse)
    }
}
