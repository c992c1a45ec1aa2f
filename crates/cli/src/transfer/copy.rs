//! `aenv copy`.

use aenv_client::Client;
use aenv_types::copy::{CopyPath, CopyRequest, CopySource};
use anyhow::{Result, bail};

use crate::ids;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The sandbox to copy from
    source: String,
    /// The sandbox to copy into
    target: String,
    /// A file or a directory, which replaces the same path there, or TO
    #[arg(required = true, value_name = "PATH[=TO]")]
    paths: Vec<String>,
    /// SOURCE is a checkpoint
    #[arg(long)]
    checkpoint: bool,
}

pub async fn run(client: &Client, args: Args) -> Result<()> {
    let from = match args.checkpoint {
        true => CopySource::Checkpoint(args.source),
        false => CopySource::Sandbox(ids::complete(client, &args.source).await?),
    };
    let path = |text: String| match text.split_once("=/") {
        Some((path, to)) => CopyPath { path: path.into(), to: Some(format!("/{to}")) },
        None => CopyPath { path: text, to: None },
    };
    let request = CopyRequest { from, paths: args.paths.into_iter().map(path).collect() };
    let missing = ids::find(client, &args.target).await?.copy(&request).await?.missing;
    if !missing.is_empty() {
        bail!("the source has no {}; any other path was copied", missing.join(" and no "));
    }
    Ok(())
}
