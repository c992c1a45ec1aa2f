//! `aenv run`.

use aenv_client::{Client, SandboxFilter};
use aenv_types::runs::RUN_KEY;
use anyhow::{Result, anyhow};

use crate::global::Global;
use crate::{explain, list, print, table, units};

#[derive(Debug, clap::Args)]
pub struct Named {
    /// The value of `run` in its sandboxes' metadata
    run: String,
}

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// List the runs and their leases, or the sandboxes of one run
    #[command(visible_alias = "ls")]
    List {
        /// The value of `run` in its sandboxes' metadata
        run: Option<String>,
    },
    /// Pause a run's sandboxes
    Pause(Named),
    /// Delete a run's sandboxes, running or paused
    #[command(visible_alias = "rm")]
    Delete {
        #[command(flatten)]
        named: Named,
        /// Also delete the checkpoints that were taken of them, named ones too
        #[arg(long)]
        checkpoints: bool,
    },
    /// Have a run deleted unless this is repeated in time
    Lease {
        #[command(flatten)]
        named: Named,
        /// Such as `90s`. Without it, the run has no lease any more
        #[arg(value_parser = units::seconds)]
        time: Option<u32>,
    },
}

pub async fn run(client: &Client, command: Command, global: &Global) -> Result<()> {
    let (verb, swept) = match command {
        Command::List { run: None } => {
            let headings = ["RUN", "RUNNING", "PAUSED", "LEASE"];
            return table::list(global, client.runs().await?, headings, |it| {
                let lease = it.lease_seconds.map(print::span).unwrap_or_default();
                [it.name.clone(), it.running.to_string(), it.paused.to_string(), lease]
            });
        }
        Command::List { run: Some(run) } => {
            let filter =
                SandboxFilter { metadata: vec![(RUN_KEY.into(), run)], ..SandboxFilter::default() };
            return list::show(client, &filter, global).await;
        }
        Command::Lease { named, time } => return Ok(client.lease_run(&named.run, time).await?),
        Command::Pause(Named { run }) => ("paused", client.pause_run(&run).await?),
        Command::Delete { named, checkpoints } => {
            ("deleted", client.delete_run(&named.run, checkpoints).await?)
        }
    };
    let also =
        swept.checkpoints.map(|count| format!(" and {count} checkpoints")).unwrap_or_default();
    print::plain(global, format!("{verb} {} sandboxes{also}", swept.done), &swept)?;
    explain::all(
        swept.failed.iter().map(|(id, why)| Err(anyhow!("sandbox {id} was not {verb}: {why}"))),
    )
}
