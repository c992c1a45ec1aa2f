//! The server's options for registries.

use aenv_image::{Mirror, Registries};
use anyhow::Result;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "registry-args")]
#[command(next_help_heading = "Registries")]
pub struct Args {
    /// A registry to pull from over plain HTTP; may be repeated
    #[arg(long, value_name = "HOST")]
    insecure_registry: Vec<String>,
    /// A mirror to ask before the registry HOST [default: docker.io]; may be repeated
    #[arg(long, value_name = "[HOST=]URL")]
    registry_mirror: Vec<Mirror>,
}

impl Args {
    pub fn config(&self) -> Result<Registries> {
        let (insecure, mirrors) = (self.insecure_registry.clone(), self.registry_mirror.clone());
        Ok(Registries { insecure, mirrors, ..Registries::default() })
    }
}
