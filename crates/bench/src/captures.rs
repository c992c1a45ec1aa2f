//! Snapshots of guests that have changed much.

use std::io::Write;

use aenv_client::{Command, Event, Sandbox};
use aenv_types::MIB;
use aenv_types::storage::Level;
use anyhow::{Result, bail};
use indicatif::ProgressBar;

use crate::measure::{Measure, start};
use crate::report::Samples;
use crate::rig::{Rig, run};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// How many times to measure each thing
    #[arg(long, default_value_t = 50, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
    /// How much the guest writes to its disk
    #[arg(long, default_value_t = 2048, value_name = "MIB", value_parser = clap::value_parser!(u32).range(1..))]
    writes: u32,
}

pub async fn measure(args: &Args, rig: &Rig) -> Result<Samples> {
    let (mut samples, bar) = (Samples::default(), ProgressBar::new(args.samples.into()));
    rig.pool(Some(0)).await?;
    let changed = rig.manifest.machine.memory_mib / 2;
    // A page of zeros is not stored, so memory is filled with other bytes.
    let change = format!(
        "python3 -c 'import os, time; held = os.urandom(4096) * 256 * {changed}; print(flush=True); time.sleep(600)'"
    );
    for _ in 0..args.samples {
        idle_and_during_writes(rig, &mut samples, args.writes).await?;

        let sandbox = rig.used_sandbox().await?;
        run(&sandbox, &disk_writer(args.writes)).await?;
        snapshot(rig, &mut samples, Measure::SnapshotAfterWrites, &sandbox).await?;

        snapshot_while(rig, &mut samples, Measure::SnapshotOfChangedMemory, &change).await?;
        write_file(rig, &mut samples, changed).await?;
        bar.inc(1);
    }
    bar.finish_and_clear();
    Ok(samples)
}

/// Writes past the guest's page cache. A drive stores zeros as it does any data.
fn disk_writer(mib: u32) -> String {
    format!(
        "dd if=/dev/zero of=/tmp/written bs=1M count={mib} oflag=direct conv=notrunc status=none"
    )
}

/// Times a snapshot of an idle sandbox, and one of a sandbox that keeps rewriting `mib` of its disk.
pub async fn idle_and_during_writes(rig: &Rig, samples: &mut Samples, mib: u32) -> Result<()> {
    snapshot(rig, samples, Measure::IdleSnapshot, &rig.used_sandbox().await?).await?;
    let write = disk_writer(mib);
    let go_on = format!("{write} && echo && while {write}; do :; done");
    snapshot_while(rig, samples, Measure::SnapshotDuringWrites, &go_on).await
}

/// Times a snapshot of a new sandbox in which `script` has printed something and still runs.
async fn snapshot_while(
    rig: &Rig,
    samples: &mut Samples,
    measure: Measure,
    script: &str,
) -> Result<()> {
    let sandbox = rig.used_sandbox().await?;
    let mut process = sandbox.start(&Command::shell(script)).await?;
    match process.next().await? {
        Event::Stdout(_) => snapshot(rig, samples, measure, &sandbox).await,
        other => bail!("`{script}` did not begin: {other:?}"),
    }
}

/// Times a snapshot, and deletes it and the sandbox. It waits until the server has synced the
/// snapshot, so that the next sample has the disk to itself.
pub async fn snapshot(
    rig: &Rig,
    samples: &mut Samples,
    measure: Measure,
    sandbox: &Sandbox,
) -> Result<()> {
    rig.time(samples, measure, sandbox.snapshot(Some(&rig.mark))).await?;
    sandbox.wait_for(Level::Synced).await?;
    sandbox.kill().await?;
    rig.client.delete_template(&rig.mark).await?;
    Ok(())
}

/// Times writing a file beside the store. Like a capture, the file is not synced.
async fn write_file(rig: &Rig, samples: &mut Samples, mib: u32) -> Result<()> {
    let bytes = vec![1; usize::try_from(u64::from(mib) * MIB)?];
    let mut file = tempfile::tempfile_in(rig.server.data_dir.private())?;
    let clock = start().await;
    file.write_all(&bytes)?;
    samples.add(Measure::FileWrite, clock.elapsed());
    Ok(())
}
