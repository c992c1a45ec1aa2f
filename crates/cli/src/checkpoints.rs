//! `aenv checkpoint`, `aenv rollback` and `aenv diff`.

use aenv_client::Client;
use aenv_types::checkpoint::{ChangeKind, CheckpointFork, NewCheckpoint};
use anyhow::Result;

use crate::global::{Global, Output};
use crate::pairs::Pair;
use crate::print::{text, when};
use crate::{ids, lifecycle, pairs, print, table};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Keep a sandbox's state in its tree, and print the checkpoint's id
    Create {
        #[command(flatten)]
        sandbox: ids::One,
        /// With a name it is kept until it is deleted, and without one as long as its tree has sandboxes
        #[arg(long)]
        name: Option<String>,
        /// May be repeated
        #[arg(long, value_name = "KEY=VALUE", value_parser = pairs::pair)]
        label: Vec<Pair>,
    },
    /// List checkpoints, newest first
    #[command(visible_alias = "ls")]
    List {
        /// Only those with this name
        #[arg(long)]
        name: Option<String>,
    },
    /// Start sandboxes from a checkpoint, and print their ids
    Fork {
        checkpoint: String,
        /// How many
        #[arg(long, short = 'n', default_value_t = 1, value_name = "N")]
        count: u32,
        /// How long they run
        #[arg(long, default_value_t = 300, value_name = "SECONDS")]
        timeout: u32,
    },
    /// Delete a checkpoint and all that descend from it
    #[command(visible_alias = "rm")]
    Delete {
        checkpoint: String,
        /// Also delete the sandboxes that stand on any of them
        #[arg(long)]
        sandboxes: bool,
    },
}

#[derive(Debug, clap::Args)]
pub struct RollbackArgs {
    #[command(flatten)]
    sandbox: ids::One,
    checkpoint: String,
}

#[derive(Debug, clap::Args)]
pub struct DiffArgs {
    /// A checkpoint's id
    before: String,
    /// Another's
    after: String,
    /// Only this file, or what is in this directory
    #[arg(default_value = "/")]
    path: String,
}

pub async fn run(client: &Client, command: Command, global: &Global) -> Result<()> {
    match command {
        Command::Create { sandbox, name, label } => {
            let new = NewCheckpoint { name, labels: label.into_iter().collect() };
            let made = sandbox.find(client).await?.checkpoint(&new).await?;
            print::plain(global, &made.id, &made)
        }
        Command::List { name } => {
            let headings = ["ID", "NAME", "TREE", "CREATED", "LABELS"];
            table::list(global, client.checkpoints(name.as_deref()).await?, headings, |it| {
                let created = when(it.created_at);
                [text(&it.id), text(&it.name), text(&it.tree), created, text(&it.labels)]
            })
        }
        Command::Fork { checkpoint, count, timeout } => {
            let options =
                CheckpointFork { count: Some(count), timeout: Some(timeout), metadata: None };
            lifecycle::print_children(client.fork_checkpoint(&checkpoint, &options).await?, global)
        }
        Command::Delete { checkpoint, sandboxes } => {
            let pruned = client.delete_checkpoint(&checkpoint, sandboxes).await?;
            let (checkpoints, sandboxes) = (pruned.checkpoints, pruned.sandboxes);
            let said = format!("deleted {checkpoints} checkpoints and {sandboxes} sandboxes");
            print::plain(global, said, &pruned)
        }
    }
}

pub async fn roll_back(client: &Client, args: &RollbackArgs) -> Result<()> {
    Ok(args.sandbox.find(client).await?.roll_back(&args.checkpoint).await?)
}

pub async fn diff(client: &Client, args: &DiffArgs, global: &Global) -> Result<()> {
    let diff = client.diff(&args.before, &args.after, &args.path).await?;
    if global.output == Some(Output::Json) {
        return print::json(&diff);
    }
    for change in &diff.changes {
        let letter = match change.change {
            ChangeKind::Added => 'A',
            ChangeKind::Removed => 'D',
            ChangeKind::Modified => 'M',
        };
        let slash = if change.directory && change.path != "/" { "/" } else { "" };
        print::line(format_args!("{letter} {}{slash}", print::escaped(&change.path)))?;
    }
    if diff.truncated {
        print::note("there are more changes than these; name a directory to see its own");
    }
    Ok(())
}
