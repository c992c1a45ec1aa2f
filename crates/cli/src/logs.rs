//! `aenv logs`.

use std::time::Duration;

use aenv_client::{Client, Error, StatusCode};
use aenv_types::Time;
use aenv_types::e2b::LogEntry;
use anyhow::Result;
use serde_json::json;

use crate::failure::hinted;
use crate::global::Global;
use crate::{ids, print};

const POLL: Duration = Duration::from_millis(500);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    sandbox: ids::One,
    /// Go on printing until the sandbox is gone
    #[arg(long, short)]
    follow: bool,
}

pub async fn run(client: &Client, args: &Args, global: &Global) -> Result<()> {
    let sandbox =
        args.sandbox.find(client).await.map_err(|error| match error.downcast_ref::<Error>() {
            Some(ended) if ended.status() == Some(StatusCode::NOT_FOUND) => hinted(
                ended.message(),
                format!("`aenv history {}` shows what it did", args.sandbox.id),
            ),
            _ => error,
        })?;
    let mut last: Option<Time> = None;
    loop {
        let logs = match sandbox.logs(last.map_or(0, |last| last.timestamp_millis())).await {
            Err(error) if args.follow && error.status() == Some(StatusCode::NOT_FOUND) => {
                return Ok(());
            }
            logs => logs?,
        };
        // The server's filter is coarser than its times.
        let shown = last;
        for entry in logs.log_entries.iter().filter(|entry| Some(entry.timestamp) > shown) {
            let LogEntry { timestamp, level, message, .. } = entry;
            let level = print::text(level);
            let fields = json!({"timestamp": timestamp, "level": level, "message": message});
            let time = timestamp.format("%Y-%m-%dT%H:%M:%S%.3fZ");
            print::plain(global, format_args!("{time} {level:5} {message}"), &fields)?;
            last = last.max(Some(*timestamp));
        }
        if !args.follow {
            return Ok(());
        }
        tokio::time::sleep(POLL).await;
    }
}
