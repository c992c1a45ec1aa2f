//! The commands that move images.

use anyhow::Result;

use super::{connect, pull};
use crate::Global;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Make a template from an image
    Pull(pull::Args),
}

pub async fn run(command: Command, global: &Global) -> Result<()> {
    match command {
        Command::Pull(args) => pull::run(&connect(global)?, args, global).await,
    }
}
