//! The figures, and what is printed of them.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_cli::Global;
use serde::Serialize;
use serde_json::json;

use super::fio::Pattern;
use super::subjects::Subject;
use super::{Args, READERS};

#[derive(Debug, Default, Serialize)]
struct Cell {
    pattern: &'static str,
    cache: &'static str,
    /// The median of the rounds.
    mib_per_second: BTreeMap<Subject, f64>,
    /// The speed of each round, in ascending order.
    rounds: BTreeMap<Subject, Vec<f64>>,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    image_mib: u64,
    depth: u32,
    qemu_aio: Option<&'static str>,
    cells: Vec<Cell>,
    make_ms: BTreeMap<Subject, f64>,
    release_ms: BTreeMap<Subject, f64>,
    readers: u32,
    /// The copies of the image in the host's cache, once `readers` exports have each read it all.
    copies_in_memory: BTreeMap<Subject, f64>,
}

impl Report {
    pub fn new(args: &Args, qemu_aio: Option<&'static str>) -> Self {
        let Args { mib, depth, .. } = *args;
        Self { image_mib: mib, depth, qemu_aio, readers: READERS, ..Self::default() }
    }

    pub fn add(&mut self, pattern: Pattern, subject: Subject, speeds: [f64; 2]) {
        for (cache, speed) in ["cold", "warm"].into_iter().zip(speeds) {
            let pattern = pattern.name;
            let known =
                self.cells.iter().position(|cell| (cell.pattern, cell.cache) == (pattern, cache));
            let at = known.unwrap_or_else(|| {
                self.cells.push(Cell { pattern, cache, ..Cell::default() });
                self.cells.len() - 1
            });
            let cell = &mut self.cells[at];
            let rounds = cell.rounds.entry(subject).or_default();
            rounds.push(speed);
            rounds.sort_by(f64::total_cmp);
            cell.mib_per_second.insert(subject, rounds[(rounds.len() - 1) / 2]);
        }
    }

    pub fn add_costs(&mut self, subject: Subject, [make, release]: [Duration; 2]) {
        self.make_ms.insert(subject, make.as_secs_f64() * 1000.0);
        self.release_ms.insert(subject, release.as_secs_f64() * 1000.0);
    }

    pub fn add_copies(&mut self, subject: Subject, copies: f64) {
        self.copies_in_memory.insert(subject, copies);
    }

    pub fn print(&self, global: &Global) {
        if !aenv_cli::wants_table(global) {
            return println!("{:#}", json!(self));
        }
        let subjects: Vec<_> =
            self.cells.iter().take(1).flat_map(|cell| cell.rounds.keys()).collect();
        let row = |name: &str, cell: &dyn Fn(&Subject) -> Option<String>| {
            let cells =
                subjects.iter().map(|subject| format!("{:>18}", cell(subject).unwrap_or_default()));
            println!("{name:30}{}", cells.collect::<String>().trim_end());
        };
        let Self { image_mib, depth, .. } = self;
        println!("{image_mib} MiB, queue depth {depth}; in brackets, as a share of FUSE's\n");
        row("MiB/s", &|subject| Some(subject.heading().to_owned()));
        for Cell { pattern, cache, mib_per_second: speeds, .. } in &self.cells {
            row(&format!("{pattern}, {cache}"), &|subject| {
                let (speed, fuse) = (speeds.get(subject)?, speeds.get(&Subject::Fuse)?);
                let share = format!(" ({:.2})", speed / fuse);
                Some(format!("{speed:.1}{}", if *subject == Subject::Fuse { "" } else { &share }))
            });
        }
        println!();
        let copies = format!("copies cached for {} readers", self.readers);
        let others = [
            ("ms to make", &self.make_ms),
            ("ms to release", &self.release_ms),
            (&copies, &self.copies_in_memory),
        ];
        for (name, figures) in others.into_iter().filter(|(_, figures)| !figures.is_empty()) {
            row(name, &|subject| Some(format!("{:.2}", figures.get(subject)?)));
        }
    }
}
