//! `aenv audit`.

use std::time::Duration;

use aenv_client::{AuditFilter, Client};
use aenv_types::{Team, now};
use anyhow::Result;
use serde_json::json;

use crate::global::Global;
use crate::{print, table, units};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only what was done within this team
    #[arg(long)]
    team: Option<Team>,
    /// Only what this key did
    #[arg(long, value_name = "ID")]
    key: Option<String>,
    /// Only this far back, such as 90m or 7d
    #[arg(long, value_name = "TIME", value_parser = units::seconds)]
    since: Option<u32>,
    /// The most entries to show, newest first
    #[arg(long, short = 'n', default_value_t = 100, value_name = "N")]
    limit: usize,
}

pub async fn run(client: &Client, args: Args, global: &Global) -> Result<()> {
    let since = args.since.map(|seconds| now() - Duration::from_secs(seconds.into()));
    let filter = AuditFilter { team: args.team, key: args.key, since };
    let entries = client.audit(&filter, args.limit).await?;
    let dropped: u64 = entries.iter().map(|entry| entry.dropped_before).sum();
    if dropped > 0 {
        print::note(format_args!("{dropped} more came too fast to be recorded"));
    }
    let headings = ["TIME", "TEAM", "KEY", "FROM", "STATUS", "METHOD", "PATH", "OBJECT"];
    table::list(global, entries, headings, |entry| {
        ["at", "team", "key", "from", "status", "method", "path", "object"]
            .map(|field| print::text(&json!(entry)[field]))
    })
}
