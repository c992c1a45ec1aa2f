//! `aenv top`.

use std::cmp::Reverse;
use std::io::IsTerminal;
use std::time::Duration;

use aenv_client::{Client, SandboxFilter, StatusCode};
use aenv_types::e2b::{Listed, Metric};
use aenv_types::now;
use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::HumanBytes;
use serde::Serialize;

use crate::attach::terminal;
use crate::global::Global;
use crate::pairs::Pair;
use crate::table::wants_table;
use crate::{pairs, print, table};

/// The server samples a guest this often.
const REFRESH: Duration = Duration::from_secs(5);
/// An older sample says nothing of the present. This leaves room for two clocks that differ.
const OLDEST_SECONDS: i64 = 60;
const ASKED_AT_ONCE: usize = 32;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only those with this label; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = pairs::pair)]
    metadata: Vec<Pair>,
    /// Print all of them and exit, as happens when the output is not a terminal
    #[arg(long)]
    once: bool,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    sandbox: Listed,
    /// Absent for a sandbox that is asleep, or whose guest does not answer.
    usage: Option<Metric>,
}

pub async fn run(client: &Client, args: Args, global: &Global) -> Result<()> {
    let filter =
        SandboxFilter { state: Some("running".into()), template: None, metadata: args.metadata };
    if args.once || !wants_table(global) || !std::io::stdout().is_terminal() {
        return show(measure(client, &filter).await?, global);
    }
    loop {
        let mut rows = measure(client, &filter).await?;
        print::line(format_args!("\x1b[H\x1b[2J{} running; Ctrl-C ends this", rows.len()))?;
        rows.truncate(usize::from(terminal::size().rows).saturating_sub(3));
        show(rows, global)?;
        tokio::time::sleep(REFRESH).await;
    }
}

/// Those that use most memory come first.
async fn measure(client: &Client, filter: &SandboxFilter) -> Result<Vec<Row>> {
    let start = now().timestamp() - OLDEST_SECONDS;
    let row = async |sandbox: Listed| {
        if sandbox.asleep {
            return Ok(Some(Row { sandbox, usage: None }));
        }
        match client.samples(&sandbox.identity.sandbox_id, start).await {
            Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => Ok(None),
            samples => samples.map(|mut samples| Some(Row { sandbox, usage: samples.pop() })),
        }
    };
    let rows = stream::iter(client.sandboxes(filter).await?).map(row).buffered(ASKED_AT_ONCE);
    let mut rows = Vec::from_iter(rows.try_collect::<Vec<_>>().await?.into_iter().flatten());
    rows.sort_by_key(|row| Reverse(row.usage.as_ref().map(|it| it.mem_used)));
    Ok(rows)
}

fn show(rows: Vec<Row>, global: &Global) -> Result<()> {
    table::list(
        global,
        rows,
        ["ID", "TEMPLATE", "MEMORY", "CPU", "DISK"],
        |Row { sandbox, usage }| {
            let [memory, cpu, disk] = match usage {
                Some(it) => [
                    format!("{} of {} MiB", HumanBytes(it.mem_used), sandbox.memory_mb),
                    format!("{:.0}% of {}", it.cpu_used_pct, it.cpu_count),
                    HumanBytes(it.disk_used).to_string(),
                ],
                None => {
                    [if sandbox.asleep { "asleep" } else { "no answer" }, "", ""].map(Into::into)
                }
            };
            let identity = &sandbox.identity;
            let template = identity.alias.as_ref().unwrap_or(&identity.template_id);
            [identity.sandbox_id.clone(), template.clone(), memory, cpu, disk]
        },
    )
}
