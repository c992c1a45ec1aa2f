//! `aenv df`, `gc`, `verify` and `prefetch`.

use std::path::PathBuf;

use aenv_client::Client;
use aenv_types::storage::{CacheUsage, Tally, Usage};
use anyhow::{Context, Result};
use indicatif::HumanBytes;
use serde_json::json;

use crate::failure::hinted;
use crate::global::Global;
use crate::table::{Table, wants_table};
use crate::{explain, print, table};

const PREFETCHED_AT_ONCE: usize = 8;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Show what the store holds, what waits for upload, and how the cache is doing
    Df {
        /// Instead, list what each template, run and tree of checkpoints holds, and what deleting it would free
        #[arg(long, short)]
        verbose: bool,
    },
    /// Expire unused templates, and delete every blob that nothing needs, now
    Gc {
        /// Also delete the blobs that only a newer catalog may need, which makes a restore final
        #[arg(long)]
        unknown: bool,
    },
    /// Read what is stored, and name each bad blob and who needs it
    Verify {
        /// Only the blobs of these templates and snapshots
        #[arg(value_name = "NAME")]
        names: Vec<String>,
    },
    /// Fill the cache with what starts of these templates will read
    Prefetch(PrefetchArgs),
}

#[derive(Debug, clap::Args)]
pub struct PrefetchArgs {
    /// Templates or snapshots
    #[arg(value_name = "NAME", required_unless_present = "file")]
    names: Vec<String>,
    /// A file of names, one a line; `-` is standard input
    #[arg(long, short, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Fetch all of each, not only what a start and a first command read
    #[arg(long)]
    whole: bool,
}

pub async fn run(client: &Client, command: Command, global: &Global) -> Result<()> {
    match command {
        Command::Df { verbose: false } => df(client, global).await,
        Command::Df { verbose: true } => {
            let headings = ["KIND", "NAME", "HOLDS", "DELETING FREES"];
            table::list(global, client.holdings().await?, headings, |it| {
                let [all, own] =
                    [it.bytes, it.own_bytes].map(|bytes| HumanBytes(bytes).to_string());
                [print::text(&it.kind), it.name.clone(), all, own]
            })
        }
        Command::Gc { unknown } => gc(client, unknown, global).await,
        Command::Verify { names } => verify(client, &names, global).await,
        Command::Prefetch(args) => prefetch(client, args).await,
    }
}

fn tally_row(name: &str, tally: Tally, note: String) -> [String; 4] {
    [name.into(), HumanBytes(tally.bytes).to_string(), tally.blobs.to_string(), note]
}

async fn df(client: &Client, global: &Global) -> Result<()> {
    let usage = client.usage().await?;
    let CacheUsage { bytes, limit_bytes, hits, misses, requests, fetched_bytes, peer_bytes } =
        usage.cache;
    let hit_rate = (hits + misses > 0).then(|| hits as f64 / (hits + misses) as f64);
    if !wants_table(global) {
        let mut usage = json!(usage);
        usage["cache"]["hit_rate"] = json!(hit_rate);
        return print::json(&usage);
    }
    let mut table = Table::new(["WHERE", "SIZE", "BLOBS", "NOTE"]);
    let (free, reserved) = (HumanBytes(usage.free_bytes), HumanBytes(usage.reserved_bytes));
    let space = format!("{free} free, of which {reserved} in reserve");
    table.row(tally_row("local", usage.local, space));
    if let Some(store) = usage.shared_store {
        table.row(tally_row("to upload", usage.pending, usage.upload_problem.unwrap_or_default()));
        table.row(tally_row("stored", usage.stored, format!("before compression, in {store}")));
    }
    let rate = hit_rate.map_or("no reads yet".into(), |rate| format!("{:.1}% hits", 100.0 * rate));
    let (limit, fetched) = (HumanBytes(limit_bytes), HumanBytes(fetched_bytes));
    let mut note = format!("of {limit}; {rate}; {fetched} fetched in {requests} requests");
    if !usage.nodes.is_empty() {
        note += &format!(", and {} from peers", HumanBytes(peer_bytes));
    }
    table.row(["cache".into(), HumanBytes(bytes).to_string(), String::new(), note]);
    for (node, usage) in usage.nodes {
        let describe = |usage: &Usage| {
            let sizes = [usage.free_bytes, usage.pending.bytes, usage.cache.bytes];
            let [free, pending, cached] = sizes.map(HumanBytes);
            format!("{free} free, {pending} to upload, {cached} cached")
        };
        let note = usage.as_ref().map_or("it did not answer, and is not counted".into(), describe);
        table.row(tally_row(&format!("node {node}"), usage.unwrap_or_default().local, note));
    }
    table.print()
}

async fn gc(client: &Client, unknown: bool, global: &Global) -> Result<()> {
    let collected =
        if unknown { client.collect_unknown().await? } else { client.collect().await? };
    if !wants_table(global) {
        return print::json(&collected);
    }
    for name in &collected.expired {
        print::line(format_args!("expired {}", print::escaped(name)))?;
    }
    let places = [("locally", collected.local), ("in the shared store", collected.shared)];
    for (place, Tally { blobs, bytes }) in places {
        if blobs > 0 {
            let size = HumanBytes(bytes);
            print::line(format_args!("deleted {blobs} stray blobs {place}, {size}"))?;
        }
    }
    match collected.unknown {
        0 => print::line("nothing unneeded is left"),
        kept => print::line(format_args!(
            "kept {kept} blobs that a newer catalog may need; `aenv gc --unknown` deletes them"
        )),
    }
}

async fn verify(client: &Client, names: &[String], global: &Global) -> Result<()> {
    let verified = client.verify(names).await?;
    let (checked, bad) = (verified.checked, verified.bad.len());
    if !wants_table(global) {
        print::json(&verified)?;
    } else if bad == 0 {
        print::line(format_args!("all {checked} blobs are sound"))?;
    } else {
        let mut table = Table::new(["BLOB", "NEEDED BY", "PROBLEM"]);
        for blob in verified.bad {
            table.row([blob.blob.into(), blob.needed_by.join(", "), blob.problem]);
        }
        table.print()?;
    }
    if bad > 0 {
        let hint = "put them back from a backup of the store, or delete what needs them";
        return Err(hinted(format!("{bad} of {checked} blobs are missing or damaged"), hint));
    }
    Ok(())
}

async fn prefetch(client: &Client, args: PrefetchArgs) -> Result<()> {
    let PrefetchArgs { mut names, file, whole } = args;
    if let Some(file) = file {
        let text = match file.to_str() {
            Some("-") => std::io::read_to_string(std::io::stdin()),
            _ => std::fs::read_to_string(&file),
        };
        let text = text.with_context(|| format!("cannot read {}", file.display()))?;
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
        names.extend(lines.filter(|line| !line.starts_with('#')).map(str::to_owned));
    }
    let fetch = async |name: &str| Ok(client.prefetch(name, whole).await?);
    explain::each(&names, PREFETCHED_AT_ONCE, fetch).await
}
