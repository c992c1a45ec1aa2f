//! What is printed of the cold starts.

use aenv_cli::{Global, Table, wants_table};
use anyhow::Result;
use indicatif::HumanBytes;
use serde::Serialize;
use serde_json::json;

/// What it took from the request to start a sandbox until a command's result.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Cost {
    pub ms: u64,
    pub requests: u64,
    pub fetched_bytes: u64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Round {
    /// The cost until the result of an empty command.
    pub first_result: Cost,
    /// The cost until the result of the command that follows the empty one.
    pub command: Cost,
}

impl Round {
    /// Takes the median of each figure by itself. `rounds` must not be empty.
    pub fn median(rounds: &[Self]) -> Self {
        let median = |figure: &dyn Fn(&Self) -> u64| {
            let mut figures: Vec<_> = rounds.iter().map(figure).collect();
            *figures.select_nth_unstable(rounds.len() / 2).1
        };
        let cost = |of: fn(&Self) -> Cost| Cost {
            ms: median(&|round| of(round).ms),
            requests: median(&|round| of(round).requests),
            fetched_bytes: median(&|round| of(round).fetched_bytes),
        };
        Self { first_result: cost(|it| it.first_result), command: cost(|it| it.command) }
    }
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub image: String,
    pub command: String,
    pub platform: String,
    pub delay_ms: u64,
    pub samples: u32,
    /// What the guest's `df` counts as used.
    pub file_bytes: u64,
    /// What could have been fetched, compressed: the template in the store, or the image's layers.
    pub remote_bytes: u64,
    /// What making the template fetched on demand.
    pub pull_fetched_bytes: u64,
    pub with_prefetch: Round,
    pub without_prefetch: Round,
}

impl Report {
    pub fn print(&self, global: &Global) -> Result<()> {
        let fetched = self.with_prefetch.command.fetched_bytes + self.pull_fetched_bytes;
        let percent = |of: u64| 100.0 * fetched as f64 / of as f64;
        let (of_files, of_remote) = (percent(self.file_bytes), percent(self.remote_bytes));
        let speedup = self.without_prefetch.first_result.ms as f64
            / self.with_prefetch.first_result.ms as f64;
        if !wants_table(global) {
            let mut report = json!(self);
            report["fetched_percent_of_files"] = of_files.into();
            report["fetched_percent_of_remote"] = of_remote.into();
            report["prefetch_speedup"] = speedup.into();
            println!("{report:#}");
            return Ok(());
        }
        let Self { image, platform, delay_ms, samples, .. } = self;
        println!(
            "{image}; {platform}; {delay_ms} ms added to each request; medians of {samples}\n"
        );
        let mut table = Table::new(["COLD START TO", "PREFETCH", "MS", "REQUESTS", "FETCHED"]);
        for (prefetch, round) in [("yes", self.with_prefetch), ("no", self.without_prefetch)] {
            let costs = [("first result", round.first_result), (&self.command, round.command)];
            for (what, Cost { ms, requests, fetched_bytes }) in costs {
                let fetched = HumanBytes(fetched_bytes).to_string();
                let (ms, requests) = (ms.to_string(), requests.to_string());
                table.row([what.into(), prefetch.into(), ms, requests, fetched]);
            }
        }
        table.print()?;
        println!("\nPrefetch makes the first result {speedup:.1} times as fast.");
        println!(
            "The pull and one run fetch {}: {of_files:.1}% of {} of files, and {of_remote:.1}% of the {} that they take compressed.",
            HumanBytes(fetched),
            HumanBytes(self.file_bytes),
            HumanBytes(self.remote_bytes),
        );
        Ok(())
    }
}
