//! `aenv snapshot` and `aenv template`.

use std::path::PathBuf;

use aenv_client::Client;
use aenv_types::storage::Expiry;
use anyhow::Result;
use serde_json::json;

use crate::failure::hinted;
use crate::global::Global;
use crate::print::{text, when};
use crate::wait::{Wait, reach};
use crate::{archive, explain, ids, print, table, units};

#[derive(Debug, clap::Subcommand)]
pub enum SnapshotCommand {
    /// Capture a sandbox, which goes on, and print the id that `aenv start` takes
    Create {
        #[command(flatten)]
        sandbox: ids::One,
        /// With `:TAG` or without. A name that exists moves to the new snapshot
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        wait: Wait,
    },
    /// Write a snapshot or a template as one file
    Export {
        /// Its name or id
        name: String,
        /// `-` is standard output
        file: PathBuf,
    },
    /// Make a snapshot of an exported file, and print its id
    Import {
        /// `-` is standard input
        file: PathBuf,
        /// With `:TAG` or without. A name that exists moves to the new snapshot
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        wait: Wait,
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
    /// Have templates or snapshots deleted when nobody has started them for a while
    Expire {
        /// Names or ids
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// Such as `12h` or `7d`; or `never`; or `default`, for what the server says
        #[arg(long, value_name = "TIME", value_parser = expiry)]
        after: Expiry,
    },
    /// Let every team start a template or a snapshot, which then only an admin changes
    Share {
        /// Its name or id
        name: String,
        /// Make it its own team's alone again
        #[arg(long)]
        stop: bool,
    },
    /// Delete templates; their sandboxes run on
    #[command(visible_alias = "rm")]
    Delete {
        /// Names or ids; with `:TAG`, only that tag
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

fn expiry(text: &str) -> Result<Expiry> {
    match text {
        "never" => Ok(Expiry::Never),
        "default" => Ok(Expiry::Default),
        _ => units::seconds(text).map(Expiry::AfterSeconds),
    }
}

/// Prints the id before it waits, as the snapshot exists however that goes.
async fn make_snapshot(
    client: &Client,
    wait: Wait,
    global: &Global,
    make: impl Future<Output = Result<String>>,
) -> Result<()> {
    let level = wait.checked(client).await?;
    let id = make.await?;
    print::plain(global, &id, &json!({"snapshotID": id}))?;
    reach(client, &id, level).await
}

pub async fn snapshot(client: &Client, command: SnapshotCommand, global: &Global) -> Result<()> {
    match command {
        SnapshotCommand::Create { sandbox, name, wait } => {
            let capture =
                async { Ok(sandbox.find(client).await?.snapshot(name.as_deref()).await?) };
            make_snapshot(client, wait, global, capture).await
        }
        SnapshotCommand::Export { name, file } => archive::export(client, &name, &file).await,
        SnapshotCommand::Import { file, name, wait } => {
            make_snapshot(client, wait, global, archive::import(client, &file, name.as_deref()))
                .await
        }
        SnapshotCommand::List { mut sandbox } => {
            if let Some(id) = &mut sandbox {
                *id = ids::complete(client, id).await?;
            }
            let snapshots = client.snapshots(sandbox.as_deref()).await?;
            let headings = ["SNAPSHOT", "SANDBOX", "HOLDS", "LEVEL", "TAKEN"];
            table::list(global, snapshots, headings, |it| {
                let holds = if it.memory { "memory and disk" } else { "disk" }.into();
                let (id, sandbox) = (text(&it.snapshot_id), text(&it.sandbox_id));
                [id, sandbox, holds, text(&it.level), when(it.created_at)]
            })
        }
        SnapshotCommand::Delete { names } => {
            explain::each(&names, 1, async |name| delete_snapshot(client, name).await).await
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
            let headings =
                ["NAME", "TAGS", "ID", "CPU", "MEMORY", "LEVEL", "SHARED", "UPDATED", "IMAGE"];
            table::list(global, client.templates().await?, headings, |template| {
                [
                    text(&template.aliases),
                    text(&template.tags),
                    text(&template.template_id),
                    text(&template.cpu_count),
                    format!("{} MiB", template.memory_mb),
                    text(&template.level),
                    if template.public { "yes" } else { "" }.into(),
                    when(template.updated_at),
                    text(&template.image),
                ]
            })
        }
        TemplateCommand::Expire { names, after } => {
            explain::each(&names, 1, async |name| Ok(client.set_expiry(name, after).await?)).await
        }
        TemplateCommand::Share { name, stop } => Ok(client.share_template(&name, !stop).await?),
        TemplateCommand::Delete { names } => {
            explain::each(&names, 1, async |name| Ok(client.delete_template(name).await?)).await
        }
    }
}
