//! `aenv logs`.

use std::time::Duration;

use aenv_client::{Client, Method, StatusCode};
use aenv_types::Time;
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{ids, print};
use crate::Global;

const POLL: Duration = Duration::from_millis(500);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    sandbox: ids::One,
    /// Go on printing until the sandbox is gone
    #[arg(long, short)]
    follow: bool,
}

#[derive(Deserialize, Serialize)]
struct Entry {
    timestamp: Time,
    level: String,
    message: String,
}

pub async fn run(client: &Client, args: &Args, global: &Global) -> Result<()> {
    let sandbox = args.sandbox.find(client).await?;
    let mut last: Option<Time> = None;
    loop {
        let path = format!("/logs?start={}", last.map_or(0, |last| last.timestamp_millis()));
        let mut logs = match sandbox.request(Method::GET, &path, None).await {
            Err(error) if args.follow && error.status() == Some(StatusCode::NOT_FOUND) => {
                return Ok(());
            }
            logs => logs?,
        };
        let entries = logs.get_mut("logEntries").map(serde_json::Value::take).unwrap_or_default();
        let entries: Vec<Entry> = serde_json::from_value(entries).context("cannot read the log")?;
        // The server's filter is coarser than its times.
        let shown = last;
        for entry in entries.iter().filter(|entry| Some(entry.timestamp) > shown) {
            let Entry { timestamp, level, message } = entry;
            let time = timestamp.format("%Y-%m-%dT%H:%M:%S%.3fZ");
            print::plain(global, format_args!("{time} {level:5} {message}"), &json!(entry))?;
            last = last.max(Some(*timestamp));
        }
        if !args.follow {
            return Ok(());
        }
        tokio::time::sleep(POLL).await;
    }
}
