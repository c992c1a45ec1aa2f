//! `aenv snapshot` and `aenv template`.

use aenv_client::Client;
use anyhow::Result;
use serde_json::json;

use super::print::{self, text, when};
use super::{explain, ids, table};
use crate::Global;
use crate::failure::hinted;

#[derive(Debug, clap::Subcommand)]
pub enum SnapshotCommand {
    /// Capture a sandbox, which goes on, and print the id that `aenv start` takes
    Create {
        #[command(flatten)]
        sandbox: ids::One,
        /// With `:TAG` or without. A name that exists moves to the new snapshot
        #[arg(long)]
        name: Option<String>,
    },
    /// List snapshots, newest first
    #[command(visible_alias = "ls")]
    List {
        /// Only those of this sandbox
        #[arg(long, value_name = "ID")]
        sandbox: Option<String>,
    },
    /// Delete snapshots; their sandboxes run on
    #[command(visible_alias = "rm")]
    Delete {
        /// Names or ids; with `:TAG`, only that tag
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(Debug, clap::Subcommand)]
pub enum TemplateCommand {
    /// List templates, newest first
    #[command(visible_alias = "ls")]
    List,
    /// Delete templates; their sandboxes run on
    #[command(visible_alias = "rm")]
    Delete {
        /// Names or ids; with `:TAG`, only that tag
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

pub async fn snapshot(client: &Client, command: SnapshotCommand, global: &Global) -> Result<()> {
    match command {
        SnapshotCommand::Create { sandbox, name } => {
            let id = sandbox.find(client).await?.snapshot(name.as_deref()).await?;
            print::plain(global, &id, &json!({"snapshotID": id}))
        }
        SnapshotCommand::List { mut sandbox } => {
            if let Some(id) = &mut sandbox {
                *id = ids::complete(client, id).await?;
            }
            let snapshots = client.snapshots(sandbox.as_deref()).await?;
            table::list(global, snapshots, ["SNAPSHOT", "SANDBOX", "HOLDS", "TAKEN"], |snapshot| {
                [
                    text(&snapshot["snapshotID"]),
                    text(&snapshot["sandboxID"]),
                    if snapshot["memory"] == true { "memory and disk" } else { "disk" }.into(),
                    when(&snapshot["createdAt"]),
                ]
            })
        }
        SnapshotCommand::Delete { names } => {
            let mut results = Vec::new();
            for name in &names {
                results.push(delete_snapshot(client, name).await);
            }
            explain::all(results)
        }
    }
}

async fn delete_snapshot(client: &Client, name: &str) -> Result<()> {
    // The route would as readily delete a template of that name.
    if client.snapshots_named(name).await?.is_empty() {
        let hint = "`aenv snapshot list` shows them all";
        return Err(hinted(format!("there is no snapshot `{name}`"), hint));
    }
    Ok(client.delete_template(name).await?)
}

pub async fn template(client: &Client, command: TemplateCommand, global: &Global) -> Result<()> {
    match command {
        TemplateCommand::List => {
            let headings = ["NAME", "TAGS", "ID", "CPU", "MEMORY", "UPDATED", "IMAGE"];
            table::list(global, client.templates().await?, headings, |template| {
                [
                    text(&template["aliases"]),
                    text(&template["tags"]),
                    text(&template["templateID"]),
                    text(&template["cpuCount"]),
                    format!("{} MiB", template["memoryMB"]),
                    when(&template["updatedAt"]),
                    text(&template["image"]),
                ]
            })
        }
        TemplateCommand::Delete { names } => {
            let mut results = Vec::new();
            for name in &names {
                results.push(client.delete_template(name).await.map_err(Into::into));
            }
            explain::all(results)
        }
    }
}
