//! The samples, and what is printed of them.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_cli::Global;
use aenv_types::{Machine, Platform, RuntimeKind};
use serde::Serialize;
use serde_json::json;

use crate::measure::{Measure, Target};

/// The server's phases of one operation, in order, in milliseconds.
pub type Phases = Vec<(String, f64)>;

#[derive(Debug, Default)]
pub struct Samples {
    times: BTreeMap<Measure, Vec<f64>>,
    phases: BTreeMap<Measure, Vec<Phases>>,
    figures: Vec<Figure>,
}

/// A result that is not a time.
#[derive(Debug, Serialize)]
pub struct Figure {
    name: String,
    value: f64,
    unit: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<Target>,
}

impl Samples {
    pub fn add(&mut self, measure: Measure, time: Duration) {
        self.times.entry(measure).or_default().push(time.as_secs_f64() * 1000.0);
    }

    pub fn add_phases(&mut self, measure: Measure, phases: Phases) {
        self.phases.entry(measure).or_default().push(phases);
    }

    pub fn figure(&mut self, name: &str, value: f64, unit: &'static str, target: Option<Target>) {
        self.figures.push(Figure { name: name.into(), value, unit, target });
    }

    pub fn percentile(&self, measure: Measure, percent: usize) -> Option<f64> {
        self.times.get(&measure).map(|times| percentile(times.clone(), percent))
    }

    fn median_phases(&self, measure: Measure) -> Phases {
        let all = self.phases.get(&measure).map_or(&[][..], Vec::as_slice);
        let mut names: Vec<&String> = Vec::new();
        for (name, _) in all.iter().flatten() {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        let spent =
            |name, phases: &Phases| phases.iter().find(|it| it.0 == name).map_or(0.0, |it| it.1);
        let median =
            |name: &String| percentile(all.iter().map(|it| spent(name.clone(), it)).collect(), 50);
        names.into_iter().map(|name| (name.clone(), median(name))).collect()
    }
}

/// Returns a percentile by nearest rank, so the result is always one of the samples.
pub fn percentile(mut samples: Vec<f64>, percent: usize) -> f64 {
    samples.sort_unstable_by(f64::total_cmp);
    let rank = (samples.len() * percent).div_ceil(100);
    samples.get(rank.saturating_sub(1)).copied().unwrap_or_default()
}

#[derive(Debug, Serialize)]
pub struct Row {
    samples: usize,
    pub p50_ms: f64,
    p99_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    baseline: Option<Measure>,
    /// This measure's median over the baseline's.
    #[serde(skip_serializing_if = "Option::is_none")]
    ratio: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<Target>,
    /// The median of each phase.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub phases_ms: Phases,
}

#[derive(Debug, Serialize)]
pub struct Report {
    template: String,
    machine: Machine,
    platform: Platform,
    emulated: bool,
    pub measures: BTreeMap<Measure, Row>,
    figures: Vec<Figure>,
}

fn verdict(value: f64, target: Option<Target>) -> String {
    let say = |target: Target| {
        format!("  ({target}: {})", if target.is_met(value) { "met" } else { "MISSED" })
    };
    target.map(say).unwrap_or_default()
}

impl Report {
    pub fn new(template: &str, machine: Machine, platform: Platform, samples: Samples) -> Self {
        let row = |(&measure, times): (&Measure, &Vec<f64>)| {
            let (baseline, target) = measure.comparison(platform.runtime).unzip();
            let p50_ms = percentile(times.clone(), 50);
            let row = Row {
                samples: times.len(),
                p50_ms,
                p99_ms: percentile(times.clone(), 99),
                baseline,
                ratio: baseline
                    .and_then(|baseline| Some(p50_ms / samples.percentile(baseline, 50)?)),
                target: target.flatten().map(Target::AtMost),
                phases_ms: samples.median_phases(measure),
            };
            (measure, row)
        };
        Self {
            template: template.to_owned(),
            machine,
            emulated: platform.runtime == RuntimeKind::QemuEmulated,
            measures: samples.times.iter().map(row).collect(),
            platform,
            figures: samples.figures,
        }
    }

    pub fn title(&self) -> String {
        let Self { template, machine, platform, .. } = self;
        format!("{template}, {} vCPU, {} MiB; {platform}", machine.cpus, machine.memory_mib)
    }

    pub fn print(&self, global: &Global) {
        if !aenv_cli::wants_table(global) {
            return println!("{:#}", json!(self));
        }
        println!("{}\n", self.title());
        if !self.measures.is_empty() {
            println!("{:44}{:>8}{:>9}{:>9}", "", "samples", "p50 ms", "p99 ms");
        }
        for (measure, row) in &self.measures {
            let compare = |(ratio, of): (f64, Measure)| {
                format!("   {ratio:.2} x {}{}", of.name(), verdict(ratio, row.target))
            };
            let ratio = row.ratio.zip(row.baseline).map(compare).unwrap_or_default();
            let Row { samples, p50_ms, p99_ms, .. } = row;
            println!("{:44}{samples:8}{p50_ms:9.1}{p99_ms:9.1}{ratio}", measure.name());
            let phases: Vec<_> =
                row.phases_ms.iter().map(|(name, ms)| format!("{name} {ms:.1}")).collect();
            if !phases.is_empty() {
                println!("    {}", phases.join(", "));
            }
        }
        println!();
        for Figure { name, value, unit, target } in &self.figures {
            println!("{name:61}{value:9.2} {unit}{}", verdict(*value, *target));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let samples: Vec<f64> = (1..=200).rev().map(f64::from).collect();
        assert_eq!(
            [50, 99, 100].map(|percent| percentile(samples.clone(), percent)),
            [100.0, 198.0, 200.0]
        );
        assert_eq!(percentile(vec![7.0], 99), 7.0);
    }
}
