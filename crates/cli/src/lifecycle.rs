//! `aenv pause`, `resume`, `timeout`, `fork` and `delete`.

use aenv_client::{Client, Error, Sandbox};
use aenv_types::e2b::Status;
use anyhow::{Context, Result};
use serde_json::json;

use crate::global::{Global, Output};
use crate::wait::Wait;
use crate::{explain, ids, print};

const AT_ONCE: usize = 8;

#[derive(Debug, clap::Args)]
pub struct PauseArgs {
    #[command(flatten)]
    sandboxes: ids::Many,
    #[command(flatten)]
    wait: Wait,
}

#[derive(Debug, clap::Args)]
pub struct ResumeArgs {
    #[command(flatten)]
    sandboxes: ids::Many,
    /// How long they then run, at least
    #[arg(long, default_value_t = 300, value_name = "SECONDS")]
    timeout: u32,
}

#[derive(Debug, clap::Args)]
pub struct TimeoutArgs {
    #[command(flatten)]
    sandbox: ids::One,
    /// It may be sooner than before
    seconds: u32,
}

#[derive(Debug, clap::Args)]
pub struct ForkArgs {
    #[command(flatten)]
    sandbox: ids::One,
    /// How many copies
    #[arg(long, short = 'n', default_value_t = 1, value_name = "N")]
    count: u32,
    /// How long the copies run
    #[arg(long, default_value_t = 300, value_name = "SECONDS")]
    timeout: u32,
}

pub async fn pause(client: &Client, args: &PauseArgs) -> Result<()> {
    let level = args.wait.checked(client).await?;
    explain::each(&args.sandboxes.ids, AT_ONCE, async |id| {
        let sandbox = ids::find(client, id).await?;
        let Some(level) = level else { return Ok(sandbox.pause().await?) };
        // So that a wait that failed can be repeated.
        if sandbox.info().await?.listed.state != Status::Paused {
            sandbox.pause().await?;
        }
        let waited = sandbox.wait_for(level).await.map(drop);
        waited.with_context(|| format!("sandbox {} is paused, but not {level}", sandbox.id()))
    })
    .await
}

pub async fn delete(client: &Client, sandboxes: &ids::Many) -> Result<()> {
    let kill = async |id: &str| Ok(ids::find(client, id).await?.kill().await?);
    explain::each(&sandboxes.ids, AT_ONCE, kill).await
}

pub async fn resume(client: &Client, args: &ResumeArgs) -> Result<()> {
    explain::each(&args.sandboxes.ids, AT_ONCE, async |id| {
        client.connect(&ids::complete(client, id).await?, Some(args.timeout)).await?;
        Ok(())
    })
    .await
}

pub async fn timeout(client: &Client, args: &TimeoutArgs) -> Result<()> {
    Ok(args.sandbox.find(client).await?.set_timeout(args.seconds).await?)
}

pub async fn fork(client: &Client, args: &ForkArgs, global: &Global) -> Result<()> {
    let parent = args.sandbox.find(client).await?;
    print_children(parent.fork_for(args.count, Some(args.timeout)).await?, global)
}

pub fn print_children(children: Vec<Result<Sandbox, Error>>, global: &Global) -> Result<()> {
    let mut ids = children.iter().flatten().map(|child| child.id());
    if global.output == Some(Output::Json) {
        print::json(&ids.map(|id| json!({"sandboxID": id})).collect::<Vec<_>>())?;
    } else {
        ids.try_for_each(print::line)?;
    }
    explain::all(children.into_iter().map(|child| Ok(child.map(drop)?)))
}
