//! `aenv list` and `aenv inspect`.

use aenv_client::{Client, SandboxFilter};
use aenv_types::e2b::{Listed, Status};
use aenv_types::storage::Level;
use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

use crate::global::Global;
use crate::pairs::Pair;
use crate::print::{text, when};
use crate::table::{Table, wants_table};
use crate::{ids, pairs, print, table};

#[derive(Debug, clap::Args)]
pub struct ListArgs {
    /// Only those in this state
    #[arg(long, value_parser = ["running", "paused"])]
    state: Option<String>,
    /// Only those of this template
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    /// Only those with this label; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = pairs::pair)]
    metadata: Vec<Pair>,
    /// Print only the ids, one a line
    #[arg(long, short, conflicts_with = "output")]
    quiet: bool,
}

pub async fn list(client: &Client, args: ListArgs, global: &Global) -> Result<()> {
    let ListArgs { state, template, metadata, quiet } = args;
    let filter = SandboxFilter { state, template, metadata };
    if !quiet {
        return show(client, &filter, global).await;
    }
    let sandboxes = client.sandboxes(&filter).await?;
    sandboxes.iter().try_for_each(|sandbox| print::line(&sandbox.identity.sandbox_id))
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    sandbox: Listed,
    /// A running sandbox has none, because what it has done since its last capture is saved nowhere.
    #[serde(skip_serializing_if = "Option::is_none")]
    level: Option<Level>,
}

pub async fn show(client: &Client, filter: &SandboxFilter, global: &Global) -> Result<()> {
    let sandboxes = client.sandboxes(filter).await?;
    let paused = sandboxes.iter().filter(|it| it.state == Status::Paused);
    let levels =
        client.sandbox_levels(&Vec::from_iter(paused.map(|it| &*it.identity.sandbox_id))).await?;
    let row = |it: Listed| Row { level: levels.get(&it.identity.sandbox_id).copied(), sandbox: it };
    let headings =
        ["ID", "TEMPLATE", "STATE", "LEVEL", "CPU", "MEMORY", "STARTED", "ENDS", "METADATA"];
    let rows = sandboxes.into_iter().map(row).collect();
    table::list(global, rows, headings, |Row { sandbox: it, level }| {
        [
            text(&it.identity.sandbox_id),
            text(it.identity.alias.as_ref().unwrap_or(&it.identity.template_id)),
            text(&it.state),
            text(level),
            text(&it.cpu_count),
            format!("{} MiB", it.memory_mb),
            when(it.started_at),
            when(if it.state == Status::Paused { it.expires_at } else { Some(it.end_at) }),
            text(&it.metadata),
        ]
    })
}

pub async fn inspect(client: &Client, sandbox: &ids::One, global: &Global) -> Result<()> {
    let sandbox = sandbox.find(client).await?;
    let (info, capture) = tokio::try_join!(sandbox.info(), sandbox.level())?;
    let mut info = json!(info);
    info["latestCapture"] = json!(capture);
    if !wants_table(global) {
        return print::json(&info);
    }
    let mut table = Table::new(["FIELD", "VALUE"]);
    // Tokens stay off the screen.
    let fields = info.as_object().into_iter().flatten();
    for (name, value) in fields.filter(|(name, _)| !name.ends_with("AccessToken")) {
        add_field(&mut table, name.clone(), value);
    }
    table.print()
}

fn add_field(table: &mut Table<2>, name: String, value: &Value) {
    match value.as_object() {
        Some(fields) => {
            fields.iter().for_each(|(own, value)| add_field(table, format!("{name}.{own}"), value));
        }
        None => table.row([name, text(value)]),
    }
}
