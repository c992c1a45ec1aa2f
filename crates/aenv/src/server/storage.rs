//! The server's options for its store and cache.

use anyhow::Result;

use crate::data_dir::DataDir;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "storage-args")]
#[command(next_help_heading = "Storage")]
pub struct Args {}

impl Args {
    /// Runs once the data directory is claimed, and before the disk daemon starts.
    pub fn settle(&self, _: &DataDir) -> Result<aenv_node::storage::Config> {
        Ok(aenv_node::storage::Config {})
    }
}
