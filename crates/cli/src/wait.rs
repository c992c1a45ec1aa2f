//! `--wait`.

use aenv_client::Client;
use aenv_types::storage::Level;
use anyhow::{Context, Result};

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Wait {
    /// Return only once it survives a crash (`written`), a loss of power (`synced`), or the loss
    /// of the server's disk of blobs (`stored`) [default: written]
    #[arg(long, value_name = "LEVEL")]
    wait: Option<Level>,
}

impl Wait {
    /// The level to wait for, if any. One that the server cannot reach is refused before any work.
    pub async fn checked(self, client: &Client) -> Result<Option<Level>> {
        if let Some(level) = self.wait {
            client.check_level(level).await?;
        }
        Ok(self.wait)
    }
}

/// Waits until the template or snapshot `name` has reached `level`, if one is given.
pub async fn reach(client: &Client, name: &str, level: Option<Level>) -> Result<()> {
    let Some(level) = level else { return Ok(()) };
    let reached = client.wait_for(name, level).await;
    reached.map(drop).with_context(|| format!("`{name}` is made, but not {level}"))
}
