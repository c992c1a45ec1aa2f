//! `aenv node`.

use aenv_client::Client;
use aenv_types::fleet::NodeEntry;
use anyhow::Result;
use indicatif::HumanBytes;

use crate::failure::hinted;
use crate::global::Global;
use crate::{print, table};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// List the nodes
    #[command(visible_alias = "ls")]
    List,
    /// Move a node's sandboxes to the others, with their memory, and give it no new ones
    Drain(Named),
    /// Let a drained node take sandboxes again
    Undrain(Named),
    /// Give up a dead node whose machine is off for good; what only it had is lost
    #[command(visible_alias = "rm")]
    Remove(Named),
}

#[derive(Debug, clap::Args)]
pub struct Named {
    /// Its name or its id
    node: String,
}

pub async fn run(client: &Client, command: Command, global: &Global) -> Result<()> {
    match command {
        Command::List => list(client.nodes().await?, global),
        Command::Undrain(Named { node }) => Ok(client.undrain(&node).await?),
        Command::Remove(Named { node }) => Ok(client.give_up_node(&node).await?),
        Command::Drain(Named { node }) => {
            let drained = client.drain(&node).await?;
            print::plain(global, format_args!("moved {}", drained.moved), &drained)?;
            for (sandbox, why) in &drained.stayed {
                print::note(format_args!("{sandbox} stays: {why}"));
            }
            match drained.stayed.len() {
                0 => Ok(()),
                count => Err(hinted(
                    format!("{count} sandboxes are still on {node}"),
                    "they are as they were; drain it again once the cause is gone",
                )),
            }
        }
    }
}

fn list(nodes: Vec<NodeEntry>, global: &Global) -> Result<()> {
    let headings =
        ["NAME", "STATE", "RUNNING", "FREE", "SEEN", "ADDRESS", "RUNTIME", "VERSION", "ID"];
    table::list(global, nodes, headings, |node| {
        let report = node.report.as_ref();
        let live = report.filter(|_| node.state.is_live());
        [
            node.name.clone(),
            format!("{}{}", node.state.name(), if node.drained { ", drained" } else { "" }),
            live.map(|it| it.running.to_string()).unwrap_or_default(),
            live.map(|it| HumanBytes(it.memory_free).to_string()).unwrap_or_default(),
            format!("{} ago", print::span(node.silent_ms / 1000)),
            node.address.clone(),
            report.map(|it| it.platform.to_string()).unwrap_or_default(),
            report.map(|it| it.version.clone()).unwrap_or_default(),
            node.id.to_string(),
        ]
    })
}
