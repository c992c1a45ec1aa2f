//! `aenv key`, `team` and `audit`.

mod audit;
mod keys;
mod teams;

use aenv_client::Client;
use anyhow::Result;

use crate::global::Global;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Create, list and revoke API keys
    #[command(subcommand)]
    Key(keys::Command),
    /// Show teams, and set their quotas, rates and network policies
    #[command(subcommand)]
    Team(teams::Command),
    /// Show who changed what, and who was refused
    Audit(audit::Args),
}

pub async fn run(client: &Client, command: Command, global: &Global) -> Result<()> {
    match command {
        Command::Key(command) => keys::run(client, command, global).await,
        Command::Team(command) => teams::run(client, command, global).await,
        Command::Audit(args) => audit::run(client, args, global).await,
    }
}
