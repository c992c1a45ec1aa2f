//! One operation at a time, timed from outside, through HTTP.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use aenv_client::Sandbox;
use aenv_store::Store;
use aenv_types::{MIB, RuntimeKind};
use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use indicatif::ProgressBar;

use crate::containers::{Bundle, RUNSC};
use crate::direct::Agent;
use crate::measure::{COMMAND, Measure, Target, start};
use crate::report::{Samples, percentile};
use crate::rig::{Rig, latest_snapshot, run};
use crate::{bursts, captures, footprint};

/// Rounds that fill caches and are not counted, for the baselines and the server alike.
const WARM_UP_ROUNDS: u32 = 2;
/// Starts from which the pool learns of the demand, and which are not counted.
const WARM_UP_STARTS: u32 = 6;
/// Fills 64 MiB of a guest's memory with pages that are not zeros.
const CHANGE_MEMORY: &str = "cd /dev/shm && head -c 1048576 /dev/urandom > seed \
                             && cat $(yes seed | head -n 63) > changed";
/// How much of its disk a guest keeps rewriting while it is captured.
const REWRITTEN_MIB: u32 = 64;

#[derive(Debug, clap::Args)]
#[group(id = "latency-args")]
pub struct Args {
    /// How many times to measure each thing
    #[arg(long, default_value_t = 50, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
    /// How many pooled starts to measure [default: ten times the samples]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    starts: Option<u32>,
    /// How many of them arrive in a minute
    #[arg(long, default_value_t = 60, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rate: u32,
}

pub async fn measure(args: &Args, rig: &Rig) -> Result<Samples> {
    let starts = args.starts.unwrap_or(10 * args.samples);
    let bar = ProgressBar::new((10 * (WARM_UP_ROUNDS + args.samples) + starts).into());
    let (mut samples, mut stored) = (Samples::default(), Vec::new());
    let is_gvisor = rig.baseline.platform().runtime == RuntimeKind::Gvisor;
    let bundle = if is_gvisor { Some(Bundle::unpack(rig).await?) } else { None };
    rig.pool(Some(0)).await?;
    for round in 0..WARM_UP_ROUNDS + args.samples {
        if round == WARM_UP_ROUNDS {
            samples = Samples::default();
        }
        // Taking turns gives both the same noise.
        rig.settle().await?;
        let baselines = match &bundle {
            Some(bundle) => stock_containers(bundle, &mut samples).await,
            None => rig.baseline.round(&mut samples).await,
        };
        baselines.context("a baseline failed")?;
        pause_and_resume(rig, &mut samples).await?;
        roll_back(rig, &mut samples).await?;
        stored.push(snapshot_and_fork(rig, &mut samples).await?);
        // QEMU has no Diff save to compare with, and has these in `bursts` and `captures`.
        if rig.baseline.platform().runtime == RuntimeKind::Firecracker {
            changed_memory(rig, &mut samples).await?;
            bursts::fork(rig, &mut samples, [Measure::BareEight, Measure::ForkEight], 8).await?;
            captures::idle_and_during_writes(rig, &mut samples, REWRITTEN_MIB).await?;
        }
        bar.inc(10);
    }
    if is_gvisor {
        let (name, most) = ("second snapshot, 1 MiB of 512 changed", Some(Target::AtMost(10.0)));
        samples.figure(name, stored_for_a_small_change(rig).await?, "MiB", most);
    } else {
        footprint::measure(rig, &mut samples, args.samples.min(9)).await?;
        commands(rig, &mut samples, 4 * args.samples).await?;
    }
    rig.pool(None).await?;
    pooled(rig, &mut samples, starts, Duration::from_secs(60) / args.rate, &bar).await?;
    bar.finish_and_clear();

    let bare = samples.percentile(Measure::BareRestore, 50);
    let p99 = samples.percentile(Measure::PooledStart, 99);
    samples.figure("pooled starts arrived at", args.rate.into(), "a minute", None);
    if let Some((start, bare)) = p99.zip(bare) {
        samples.figure("p99 of a pooled start", start / bare, "R", Some(Target::AtMost(1.0)));
    }
    let (most, target) = (percentile(stored, 100), Some(Target::AtMost(10.0)));
    samples.figure("second snapshot of an idle sandbox, at most", most, "MiB", target);
    Ok(samples)
}

/// Times a request that leaves a sandbox running, and then that sandbox's first command.
async fn to_first_result(
    rig: &Rig,
    samples: &mut Samples,
    [reply, result]: [Measure; 2],
    request: impl Future<Output = Result<Sandbox>>,
) -> Result<Sandbox> {
    rig.settle().await?;
    let before = rig.spent().await?;
    let clock = start().await;
    let sandbox = request.await?;
    let replied = clock.elapsed();
    run(&sandbox, COMMAND).await?;
    samples.add(result, clock.elapsed());
    samples.add(reply, replied);
    let phases = rig.phases_since(&before).await?;
    if reply == Measure::Resume {
        // All that is not known to come later counts, the HTTP reply included.
        let later = phases.iter().filter(|(name, _)| name == "agent" || name == "publish");
        let later = Duration::from_secs_f64(later.map(|phase| phase.1).sum::<f64>() / 1000.0);
        samples.add(Measure::ResumeToVcpus, replied.saturating_sub(later));
    }
    samples.add_phases(reply, phases);
    Ok(sandbox)
}

async fn pause_and_resume(rig: &Rig, samples: &mut Samples) -> Result<()> {
    let measures = [Measure::Start, Measure::StartToFirstResult];
    let sandbox = to_first_result(rig, samples, measures, rig.create()).await?;
    rig.time(samples, Measure::Pause, sandbox.pause()).await?;
    let resume = async { Ok(rig.client.connect(sandbox.id(), None).await?) };
    to_first_result(rig, samples, [Measure::Resume, Measure::ResumeToFirstResult], resume).await?;
    Ok(sandbox.kill().await?)
}

async fn roll_back(rig: &Rig, samples: &mut Samples) -> Result<()> {
    let sandbox = rig.used_sandbox().await?;
    let checkpoint = String::from(sandbox.checkpoint(&Default::default()).await?.id);
    run(&sandbox, COMMAND).await?;
    let back = async { Ok(sandbox.roll_back(&checkpoint).await.map(|()| sandbox.clone())?) };
    to_first_result(rig, samples, [Measure::Rollback, Measure::RollbackToFirstResult], back)
        .await?;
    Ok(rig.client.delete_checkpoint(&checkpoint, true).await.map(drop)?)
}

/// Gives the MiB that a second snapshot stores.
async fn snapshot_and_fork(rig: &Rig, samples: &mut Samples) -> Result<f64> {
    let (sandbox, name) = (rig.used_sandbox().await?, Some(rig.mark.as_str()));
    rig.time(samples, Measure::Snapshot, sandbox.snapshot(name)).await?;

    let stored = stored_by_snapshot(rig, &sandbox).await?;
    sandbox.kill().await?;
    rig.client.delete_template(&rig.mark).await?;

    let parent = rig.used_sandbox().await?;
    let fork = async { Ok(parent.fork(1).await?.pop().context("the fork has no child")??) };
    to_first_result(rig, samples, [Measure::Fork, Measure::ForkToFirstResult], fork).await?;
    rig.delete_sandboxes().await?;
    Ok(stored)
}

/// Takes a snapshot, and gives the MiB that it has and the sandbox's last one has not.
async fn stored_by_snapshot(rig: &Rig, sandbox: &Sandbox) -> Result<f64> {
    let older = latest_snapshot(&rig.catalog, sandbox.id()).await?;
    let older: HashSet<_> = older.blobs().collect();
    start().await;
    sandbox.snapshot(Some(&rig.mark)).await?;
    let newer = latest_snapshot(&rig.catalog, sandbox.id()).await?;
    let store = Store::open(&rig.server.data_dir.store())?;
    let added = newer.blobs().filter(|blob| !older.contains(blob));
    // A blob that has already left for a shared store was small.
    let stored: u64 = added.filter_map(|blob| store.size(blob).ok()).sum();
    Ok(stored as f64 / MIB as f64)
}

async fn stored_for_a_small_change(rig: &Rig) -> Result<f64> {
    let sandbox = rig.create().await?;
    run(&sandbox, "head -c 512M /dev/urandom > /tmp/held").await?;
    sandbox.snapshot(Some(&rig.mark)).await?;
    run(&sandbox, "dd if=/dev/urandom of=/tmp/held bs=1M seek=100 count=1 conv=notrunc").await?;
    let stored = stored_by_snapshot(rig, &sandbox).await?;
    sandbox.kill().await?;
    Ok(rig.client.delete_template(&rig.mark).await.map(|()| stored)?)
}

/// Times what `runc` and `runsc` take for a start, a save and a restore.
async fn stock_containers(bundle: &Bundle, samples: &mut Samples) -> Result<()> {
    let clock = start().await;
    bundle.run_once().await?;
    samples.add(Measure::RuncRun, clock.elapsed());
    let container = bundle.start(RUNSC).await?;
    container.run(COMMAND).await?;
    let clock = start().await;
    let checkpoint = container.checkpoint().await?;
    samples.add(Measure::RunscCheckpoint, clock.elapsed());
    drop(container);
    let clock = start().await;
    let restored = bundle.restore(checkpoint.path()).await?;
    restored.run(COMMAND).await?;
    samples.add(Measure::RunscFirstResult, clock.elapsed());
    Ok(())
}

async fn changed_memory(rig: &Rig, samples: &mut Samples) -> Result<()> {
    rig.settle().await?;
    let mut bare = rig.baseline.used_guest().await?;
    bare.agent.run(CHANGE_MEMORY).await?;
    samples.add(Measure::ChangedDiffSave, bare.time_save().await?);
    bare.end().await;

    let changed_sandbox = async || {
        let sandbox = rig.used_sandbox().await?;
        run(&sandbox, CHANGE_MEMORY).await.map(|()| sandbox)
    };
    captures::snapshot(rig, samples, Measure::ChangedSnapshot, &changed_sandbox().await?).await?;
    let sandbox = changed_sandbox().await?;
    rig.time(samples, Measure::ChangedPause, sandbox.pause()).await?;
    rig.settle().await?;
    let clock = start().await;
    run(&rig.client.connect(sandbox.id(), None).await?, COMMAND).await?;
    samples.add(Measure::ChangedResumeToFirstResult, clock.elapsed());
    Ok(sandbox.kill().await?)
}

async fn commands(rig: &Rig, samples: &mut Samples, count: u32) -> Result<()> {
    let sandbox = rig.used_sandbox().await?;
    let mut agent = Agent::of(rig.pid(&sandbox).await?)?;
    agent.run(COMMAND).await?;
    rig.settle().await?;
    let rest = || tokio::time::sleep(Duration::from_millis(20));
    for _ in 0..count {
        rest().await;
        let clock = Instant::now();
        agent.run(COMMAND).await?;
        samples.add(Measure::DirectCommand, clock.elapsed());
        rest().await;
        let clock = Instant::now();
        run(&sandbox, COMMAND).await?;
        samples.add(Measure::Command, clock.elapsed());
    }
    Ok(sandbox.kill().await?)
}

/// Starts arrive on time whether or not earlier ones have ended, and one that finds the pool empty
/// counts like any other.
async fn pooled(
    rig: &Rig,
    samples: &mut Samples,
    count: u32,
    every: Duration,
    bar: &ProgressBar,
) -> Result<()> {
    let first = tokio::time::Instant::now();
    let arrive = async |index: u32| {
        tokio::time::sleep_until(first + every * index).await;
        let before = rig.spent().await?;
        let clock = Instant::now();
        let sandbox = rig.create().await?;
        let replied = clock.elapsed();
        run(&sandbox, COMMAND).await?;
        let times = (replied, clock.elapsed(), rig.phases_since(&before).await?);
        sandbox.kill().await?;
        bar.inc(1);
        anyhow::Ok(times)
    };
    let all = try_join_all((0..WARM_UP_STARTS + count).map(arrive)).await?;
    for (replied, result, phases) in all.into_iter().skip(WARM_UP_STARTS as usize) {
        samples.add(Measure::PooledStart, replied);
        samples.add(Measure::PooledStartToFirstResult, result);
        samples.add_phases(Measure::PooledStart, phases);
    }
    Ok(())
}
