//! Running fio.

use std::fs::File;
use std::path::Path;

use aenv_types::MIB;
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::process::Command;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub name: &'static str,
    random: bool,
    /// `read` or `write`, as fio has it both in options and in results.
    direction: &'static str,
}

pub const PATTERNS: [Pattern; 4] = [
    Pattern { name: "4 KiB random read", random: true, direction: "read" },
    Pattern { name: "4 KiB random write", random: true, direction: "write" },
    Pattern { name: "1 MiB sequential read", random: false, direction: "read" },
    Pattern { name: "1 MiB sequential write", random: false, direction: "write" },
];

#[derive(Debug)]
pub struct Fio {
    pub bytes: u64,
    pub millis: u32,
    pub depth: u32,
}

impl Fio {
    /// Measures MiB/s. The cold job touches no block twice. Before the warm one, the disk is read
    /// or written whole. What is not `direct` is timed up to the end of an `fsync`, as a capture
    /// has to wait for one.
    pub async fn cold_then_warm(
        &self,
        disk: &Path,
        pattern: Pattern,
        direct: bool,
    ) -> Result<[f64; 2]> {
        let Pattern { random, direction, .. } = pattern;
        let (order, block) = if random { ("rand", "4k") } else { ("", "1m") };
        let timed = format!("--rw={order}{direction} --bs={block} --runtime={}ms", self.millis);
        let jobs = format!(
            "--name=cold {timed} --name=between --rw={direction} --bs=1m --name=warm {timed} --time_based"
        );
        let results = self.run(disk, direct, &jobs).await?;
        let speed = |job: usize| {
            let bytes = results["jobs"][job][direction]["bw_bytes"].as_f64();
            bytes.filter(|&bytes| bytes > 0.0).context("fio has measured nothing")
        };
        Ok([speed(0)? / MIB as f64, speed(2)? / MIB as f64])
    }

    pub async fn read_all(&self, disk: &Path, direct: bool) -> Result<()> {
        self.run(disk, direct, "--name=all --rw=read --bs=1m").await.map(drop)
    }

    async fn run(&self, disk: &Path, direct: bool, jobs: &str) -> Result<Value> {
        let Self { bytes, depth, .. } = self;
        let engine = if *depth == 1 { "psync" } else { "libaio" };
        // By this name, no character of the disk's own can mean anything to fio.
        let options = format!(
            "--output-format=json --filename=/proc/self/fd/0 --size={bytes} --allow_file_create=0 \
             --thread --stonewall --invalidate=0 --fadvise_hint=0 --ioengine={engine} --iodepth={depth} \
             --direct={} --end_fsync={} {jobs}",
            u8::from(direct),
            u8::from(!direct),
        );
        let mut fio = Command::new("fio");
        fio.args(options.split(' ')).stdin(File::open(disk)?).kill_on_drop(true);
        let output =
            fio.output().await.map_err(|error| super::not_started("fio", "fio", &error))?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "fio failed: {}", stderr.trim());
        serde_json::from_slice(&output.stdout).context("cannot understand fio's results")
    }
}
