//! Pulling and converting an image, beside `skopeo copy` and `umoci unpack`.

use std::time::{Duration, Instant};

use aenv_cli::failure::hinted;
use aenv_image::Source;
use aenv_types::Machine;
use aenv_types::pull::{LayerStage, PullEvent, PullRequest};
use anyhow::{Context, Result, ensure};
use serde::Serialize;
use tokio::process::Command;

use super::Bench;

/// The median times of our pull, and of skopeo and umoci.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Pulls {
    pub seconds: f64,
    pub baseline_seconds: f64,
}

pub(super) async fn measure(bench: &Bench, rounds: u32) -> Result<Pulls> {
    let (mut own, mut baselines) = (Vec::new(), Vec::new());
    for round in 1..=rounds {
        baselines.push(baseline(bench).await?);
        own.push(pull(bench, round).await?);
    }
    let median = |mut times: Vec<Duration>| {
        times.sort();
        times[times.len() / 2].as_secs_f64()
    };
    Ok(Pulls { seconds: median(own), baseline_seconds: median(baselines) })
}

/// Times a pull until its boot begins.
async fn pull(bench: &Bench, round: u32) -> Result<Duration> {
    let request = PullRequest {
        image: bench.image.to_string(),
        name: format!("{}:pulled", bench.name),
        // Layers are shared only between disks of one size.
        disk_mib: Some(Machine::default().disk_mib - 128 * round),
        plain: true,
        ..PullRequest::default()
    };
    let (clock, mut time, mut reused) = (Instant::now(), None, false);
    let note = |event: &PullEvent| match event {
        PullEvent::Booting => time = Some(clock.elapsed()),
        PullEvent::Layer { stage: LayerStage::Reused, .. } => reused = true,
        _ => {}
    };
    bench.client.pull(&request, note).await?;
    ensure!(!reused, "the server has converted the image for this size of disk before");
    time.context("the pull did not say when it booted")
}

async fn baseline(bench: &Bench) -> Result<Duration> {
    // On the store's filesystem.
    let dir = tempfile::tempdir_in(bench.server.data_dir.run())?;
    let source = match &bench.image {
        Source::Registry(_) => format!("docker://{}", bench.image),
        local => local.to_string(),
    };
    let layout = "oci:layout:image";
    let copy = ["skopeo", "copy", "--insecure-policy", "--src-tls-verify=false", &source, layout];
    let clock = Instant::now();
    for words in [&copy[..], &["umoci", "unpack", "--image", "layout:image", "bundle"]] {
        let (program, mut command) = (words[0], Command::new(words[0]));
        let output = command.args(&words[1..]).current_dir(&dir).kill_on_drop(true).output().await;
        let output = output.map_err(|e| {
            hinted(format!("cannot run {program}: {e}"), "install skopeo and umoci")
        })?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{program} failed: {}", stderr.trim());
    }
    Ok(clock.elapsed())
}
