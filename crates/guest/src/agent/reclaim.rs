//! `/aenv/reclaim`: an idle guest frees its cold cache, and tells the balloon of all that is free.
//!
//! Both cost processor time while they last, so they run in a burst that the host asks for.

use std::fs;
use std::io;
use std::time::Duration;

use aenv_types::agent::Reclaim;
use tokio::time::sleep;

use crate::wire::{self, Fault, Request, Result};

const DAMON: &str = "/sys/module/damon_reclaim/parameters";
const ORDER: &str = "/sys/module/page_reporting/parameters/page_reporting_order";
/// By default the kernel reports free memory in blocks of 2 MiB.
const USUAL_ORDER: u32 = 9;
/// Times are in microseconds, but for the quota's.
const DAMON_SETTINGS: [(&str, &str); 10] = [
    ("sample_interval", "100000"),
    ("aggr_interval", "1000000"),
    ("min_age", "3000000"),
    ("quota_ms", "0"),
    ("quota_sz", "0"),
    // It works however much memory is free, as it is the host that wants it.
    ("wmarks_interval", "1000000"),
    ("wmarks_high", "1000"),
    ("wmarks_mid", "1000"),
    ("wmarks_low", "0"),
    // There is no swap.
    ("skip_anon", "Y"),
];
const WATCH_FOR: Duration = Duration::from_secs(8);
/// The kernel reports a sixteenth of its free blocks every two seconds.
const REPORT_FOR: Duration = Duration::from_secs(50);

/// Puts a setting back, also when the host hangs up.
struct Undo(fn() -> io::Result<()>);

impl Drop for Undo {
    fn drop(&mut self) {
        // Stopping DAMON waits for its thread.
        drop(tokio::task::spawn_blocking(self.0));
    }
}

pub async fn run(request: Request) -> Result<()> {
    let text = wire::read_all(&mut request.into_body()).await?;
    let Reclaim { urgent, order } =
        serde_json::from_slice(&text).map_err(|error| Fault::invalid(error.to_string()))?;
    let _order = Undo(|| fs::write(ORDER, USUAL_ORDER.to_string()));
    let damon = Undo(|| fs::write(format!("{DAMON}/enabled"), "N"));
    let begin = move || {
        // Without it, only large blocks come back.
        let _ = fs::write(ORDER, order.min(USUAL_ORDER).to_string());
        // Only clean pages can be freed.
        rustix::fs::sync();
        let watching = !urgent && start_damon().is_ok();
        if !watching {
            fs::write("/proc/sys/vm/drop_caches", "3").map_err(|error| Fault::internal(&error))?;
        }
        Ok(watching)
    };
    if wire::blocking(begin).await? {
        sleep(WATCH_FOR).await;
    }
    drop(damon);
    sleep(REPORT_FOR).await;
    Ok(())
}

fn start_damon() -> io::Result<()> {
    let set = |name: &str, value: &str| fs::write(format!("{DAMON}/{name}"), value);
    DAMON_SETTINGS.iter().try_for_each(|(name, value)| set(name, value))?;
    // By itself it would watch only the largest range, and a large guest has two.
    let map = fs::read_to_string("/proc/iomem")?;
    let last = map.lines().rfind(|line| line.ends_with(": System RAM"));
    let end = last.and_then(|line| u64::from_str_radix(line.split(['-', ' ']).nth(1)?, 16).ok());
    set("monitor_region_start", "1048576")?;
    set("monitor_region_end", &(end.ok_or(io::ErrorKind::InvalidData)? + 1).to_string())?;
    set("enabled", "Y")
}
