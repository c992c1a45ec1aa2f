//! The server's options for registries.

use std::path::PathBuf;
use std::time::Duration;

use aenv_cli::units;
use aenv_control::ImagePolicy;
use aenv_image::{Mirror, Registries};
use aenv_registry::{Allowed, Client};
use anyhow::{Context, Result};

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
    /// A Docker `config.json`, with whose logins and credential helpers every team's images are pulled
    #[arg(long, value_name = "FILE")]
    registry_logins: Option<PathBuf>,
    /// Pull from and push to only this registry; may be repeated, and HOST may begin with `*.`
    #[arg(long, value_name = "HOST[/PREFIX]")]
    allow_registry: Vec<Allowed>,
    /// A further host to which those registries may send the server, for a token or a blob
    #[arg(long, value_name = "HOST", requires = "allow_registry")]
    allow_redirect: Vec<Allowed>,
    /// How long creates that name an image go without asking whether its tag has moved [default: 1m]
    #[arg(long, value_name = "TIME", value_parser = units::seconds)]
    recheck_tags: Option<u32>,
    /// How long the template that such a create made is kept without a start [default: 7d]
    #[arg(long, value_name = "TIME", value_parser = units::seconds)]
    keep_images: Option<u32>,
}

impl Args {
    pub fn image_policy(&self) -> ImagePolicy {
        ImagePolicy {
            recheck_after: Duration::from_secs(self.recheck_tags.unwrap_or(60).into()),
            keep_seconds: self.keep_images.unwrap_or(7 * 86_400),
        }
    }

    pub fn logins(&self) -> Result<Option<PathBuf>> {
        let Some(file) = &self.registry_logins else { return Ok(None) };
        std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
        // Its links are not resolved, as Kubernetes renews a Secret by moving one.
        Ok(Some(std::path::absolute(file)?))
    }

    pub fn config(&self) -> Result<Registries> {
        let (insecure, mirrors) = (self.insecure_registry.clone(), self.registry_mirror.clone());
        let (allowed, redirects) = (self.allow_registry.clone(), self.allow_redirect.clone());
        let client = Client::default().with_logins(self.logins()?);
        Ok(Registries { insecure, mirrors, allowed, redirects, client })
    }
}
