//! `aenv run`.

use aenv_client::{Client, SandboxFilter};
use aenv_types::runs::RUN_KEY;
use anyhow::{Result, anyhow};

use crate::global::Global;
use crate::{explain, list, print, units};

#[derive(Debug, clap::Args)]
pub struct Named {
    /// The value of `run` in its sandboxes' metadata
    run: String,
}

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// List a run's sandboxes
    #[command(visible_alias = "ls")]
    List(Named),
    /// Pause a run's sandboxes
    Pause(Named),
    /// Delete a run's sandboxes, running or paused
    #[command(visible_alias = "rm")]
    Delete(Named),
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
        Command::List(Named { run }) => {
            let filter =
                SandboxFilter { metadata: vec![(RUN_KEY.into(), run)], ..SandboxFilter::default() };
            return list::show(client, &filter, global).await;
        }
        Command::Lease { named, time } => return Ok(client.lease_run(&named.run, time).await?),
        Command::Pause(Named { run }) => ("paused", client.pause_run(&run).await?),
        Command::Delete(Named { run }) => ("deleted", client.delete_run(&run).await?),
    };
    print::plain(global, format!("{verb} {} sandboxes", swept.done), &swept)?;
    explain::all(
        swept.failed.iter().map(|(id, why)| Err(anyhow!("sandbox {id} was not {verb}: {why}"))),
    )
}
