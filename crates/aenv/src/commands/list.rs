//! `aenv list` and `aenv inspect`.

use aenv_client::{Client, SandboxFilter};
use anyhow::Result;
use serde_json::Value;

use super::pairs::{self, Pair};
use super::print::{self, text, when};
use super::{Table, ids, table, wants_table};
use crate::Global;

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
    client
        .sandboxes(&filter)
        .await?
        .iter()
        .try_for_each(|sandbox| print::line(text(&sandbox["sandboxID"])))
}

pub async fn show(client: &Client, filter: &SandboxFilter, global: &Global) -> Result<()> {
    let mut sandboxes = client.sandboxes(filter).await?;
    add_levels(client, &mut sandboxes).await?;
    let headings =
        ["ID", "TEMPLATE", "STATE", "LEVEL", "CPU", "MEMORY", "STARTED", "ENDS", "METADATA"];
    table::list(global, sandboxes, headings, |sandbox| {
        [
            text(&sandbox["sandboxID"]),
            text(sandbox.get("alias").unwrap_or(&sandbox["templateID"])),
            text(&sandbox["state"]),
            text(&sandbox["level"]),
            text(&sandbox["cpuCount"]),
            format!("{} MiB", sandbox["memoryMB"]),
            when(&sandbox["startedAt"]),
            when(&sandbox[if sandbox["state"] == "paused" { "expiresAt" } else { "endAt" }]),
            text(&sandbox["metadata"]),
        ]
    })
}

/// A running sandbox gets none: what it has done since its last capture is saved nowhere.
async fn add_levels(client: &Client, sandboxes: &mut [Value]) -> Result<()> {
    let paused = sandboxes.iter().filter(|sandbox| sandbox["state"] == "paused");
    let ids: Vec<_> = paused.filter_map(|sandbox| sandbox["sandboxID"].as_str()).collect();
    let levels = client.sandbox_levels(&ids).await?;
    for sandbox in sandboxes {
        if let Some(level) = sandbox["sandboxID"].as_str().and_then(|id| levels.get(id)) {
            sandbox["level"] = level.name().into();
        }
    }
    Ok(())
}

pub async fn inspect(client: &Client, sandbox: &ids::One, global: &Global) -> Result<()> {
    let sandbox = sandbox.find(client).await?;
    let (mut info, capture) = tokio::try_join!(sandbox.info(), sandbox.level())?;
    if let Some(fields) = info.as_object_mut() {
        fields.insert("latestCapture".into(), serde_json::json!(capture));
    }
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
