//! Snapshots of guests that have changed much.

use std::io::Write;

use aenv_client::{Command, Event, Sandbox};
use aenv_types::MIB;
use aenv_types::storage::Level;
use anyhow::{Result, bail};
use indicatif::ProgressBar;

use super::measure::Measure;
use super::report::Samples;
use super::rig::{Rig, run, start};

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
    // A drive stores zeros as it does any data. Memory does not, so that is filled with other bytes.
    let write = format!(
        "dd if=/dev/zero of=/var/tmp/written bs=1M count={} oflag=direct conv=notrunc status=none",
        args.writes
    );
    let go_on = format!("{write}; echo; while {write}; do :; done");
    let change = format!(
        "python3 -c 'import os, time; held = os.urandom(4096) * 256 * {changed}; print(flush=True); time.sleep(600)'"
    );
    for _ in 0..args.samples {
        snapshot(rig, &mut samples, Measure::IdleSnapshot, &rig.used_sandbox().await?).await?;

        let sandbox = rig.used_sandbox().await?;
        run(&sandbox, &write).await?;
        snapshot(rig, &mut samples, Measure::SnapshotAfterWrites, &sandbox).await?;

        for (measure, script) in
            [(Measure::SnapshotDuringWrites, &go_on), (Measure::SnapshotOfChangedMemory, &change)]
        {
            let sandbox = rig.used_sandbox().await?;
            let mut process = sandbox.start(&Command::shell(script)).await?;
            match process.next().await? {
                Event::Stdout(_) => snapshot(rig, &mut samples, measure, &sandbox).await?,
                other => bail!("`{script}` did not begin: {other:?}"),
            }
        }
        write_file(rig, &mut samples, changed).await?;
        bar.inc(1);
    }
    bar.finish_and_clear();
    Ok(samples)
}

/// Returns once the server has synced it, so that the next sample has the disk to itself.
async fn snapshot(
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

/// Beside the store, and like a capture not synced.
async fn write_file(rig: &Rig, samples: &mut Samples, mib: u32) -> Result<()> {
    let bytes = vec![1; usize::try_from(u64::from(mib) * MIB)?];
    let mut file = tempfile::tempfile_in(rig.server.data_dir.private())?;
    let clock = start().await;
    file.write_all(&bytes)?;
    samples.add(Measure::FileWrite, clock.elapsed());
    Ok(())
}
