//! The samples, and what is printed of them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use aenv_types::{MIB, Machine, Platform, RuntimeKind};
use serde::Serialize;
use serde_json::json;

use crate::{Global, commands};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    BareRestore,
    BareFirstResult,
    StockSave,
    Start,
    StartToFirstResult,
    Pause,
    Resume,
    ResumeToFirstResult,
    Snapshot,
    Fork,
}

impl Measure {
    /// Its name, and the baseline that does the same work.
    fn describe(self) -> (&'static str, Option<Self>) {
        match self {
            Self::BareRestore => ("bare restore (R)", None),
            Self::BareFirstResult => ("bare restore to first result", None),
            Self::StockSave => ("stock full save (S)", None),
            Self::Start => ("start", Some(Self::BareRestore)),
            Self::StartToFirstResult => ("start to first result", Some(Self::BareFirstResult)),
            Self::Pause => ("pause", Some(Self::StockSave)),
            Self::Resume => ("resume", Some(Self::BareRestore)),
            Self::ResumeToFirstResult => ("resume to first result", Some(Self::BareFirstResult)),
            Self::Snapshot => ("snapshot", Some(Self::StockSave)),
            Self::Fork => ("fork", Some(Self::BareRestore)),
        }
    }
}

/// Waits for `gap`, and starts a clock.
pub async fn start(gap: Duration) -> Instant {
    tokio::time::sleep(gap).await;
    Instant::now()
}

#[derive(Debug, Default)]
pub struct Samples {
    times: BTreeMap<Measure, Vec<Duration>>,
    pub idle_snapshot_bytes: Vec<u64>,
}

impl Samples {
    pub fn add(&mut self, measure: Measure, clock: Instant) {
        self.times.entry(measure).or_default().push(clock.elapsed());
    }
}

/// By nearest rank, so it is always one of the samples.
fn percentile<T: Ord + Copy + Default>(samples: &[T], percent: usize) -> T {
    let mut sorted = samples.to_vec();
    sorted.sort_unstable();
    sorted
        .get((sorted.len() * percent).div_ceil(100).saturating_sub(1))
        .copied()
        .unwrap_or_default()
}

#[derive(Debug, Serialize)]
struct Row {
    p50_ms: f64,
    p99_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    baseline: Option<Measure>,
    /// Of the medians.
    #[serde(skip_serializing_if = "Option::is_none")]
    ratio: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct Report {
    template: String,
    machine: Machine,
    platform: Platform,
    emulated: bool,
    samples: usize,
    measures: BTreeMap<Measure, Row>,
    /// The most that a second snapshot of an idle sandbox stored.
    idle_snapshot_bytes: u64,
}

impl Report {
    pub fn new(template: &str, machine: Machine, platform: Platform, samples: &Samples) -> Self {
        let ms = |measure: Measure, percent| {
            percentile(&samples.times[&measure], percent).as_secs_f64() * 1000.0
        };
        let row = |&measure: &Measure| {
            let baseline = measure.describe().1;
            let ratio = baseline.map(|baseline| ms(measure, 50) / ms(baseline, 50));
            (measure, Row { p50_ms: ms(measure, 50), p99_ms: ms(measure, 99), baseline, ratio })
        };
        Self {
            template: template.to_owned(),
            machine,
            emulated: platform.runtime == RuntimeKind::QemuEmulated,
            platform,
            samples: samples.idle_snapshot_bytes.len(),
            measures: samples.times.keys().map(row).collect(),
            idle_snapshot_bytes: percentile(&samples.idle_snapshot_bytes, 100),
        }
    }

    pub fn print(&self, global: &Global) {
        if !commands::wants_table(global) {
            return println!("{:#}", json!(self));
        }
        let Self { template, machine, platform, samples, .. } = self;
        println!(
            "{template}, {} vCPU, {} MiB; {platform}; {samples} samples\n",
            machine.cpus, machine.memory_mib
        );
        println!("{:30}{:>9}{:>9}", "", "p50 ms", "p99 ms");
        for (measure, row) in &self.measures {
            let ratio = row
                .ratio
                .zip(row.baseline)
                .map(|(ratio, of)| format!("   {ratio:.2} x {}", of.describe().0));
            println!(
                "{:30}{:9.1}{:9.1}{}",
                measure.describe().0,
                row.p50_ms,
                row.p99_ms,
                ratio.unwrap_or_default()
            );
        }
        let stored = self.idle_snapshot_bytes as f64 / MIB as f64;
        println!("\nA second snapshot of an idle sandbox stores at most {stored:.2} MiB.");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let samples: Vec<u64> = (1..=200).rev().collect();
        assert_eq!([50, 99, 100].map(|percent| percentile(&samples, percent)), [100, 198, 200]);
        assert_eq!(percentile(&[7_u64], 99), 7);
    }
}
