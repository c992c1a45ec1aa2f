//! The server's options for registries.

use aenv_image::Registries;
use anyhow::Result;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "registry-args")]
#[command(next_help_heading = "Registries")]
pub struct Args {
    /// A registry to pull from over plain HTTP; may be repeated
    #[arg(long, value_name = "HOST")]
    insecure_registry: Vec<String>,
}

impl Args {
    pub fn config(&self) -> Result<Registries> {
        Ok(Registries { insecure: self.insecure_registry.clone() })
    }
}
