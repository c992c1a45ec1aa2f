//! Snapshots of guests that have changed much.

use std::io::Write;

use aenv_client::{Command, Event, Sandbox};
use aenv_types::MIB;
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
    // The data is not zeros, which would take no space.
    let write = format!(
        "python3 -c 'if 1:
        import itertools, mmap, os, sys
        block = mmap.mmap(-1, 1 << 20); block.write(os.urandom(4096) * 256)
        file = os.open(\"/var/tmp/written\", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        for at in itertools.count():
            if at == {0} and sys.argv[1] == \"end\": break
            if at == {0}: print(flush=True)
            os.pwrite(file, block, at % {0} << 20)'",
        args.writes
    );
    let change = format!(
        "python3 -c 'import os, time; held = os.urandom(4096) * 256 * {changed}; print(flush=True); time.sleep(600)'"
    );
    for _ in 0..args.samples {
        snapshot(rig, &mut samples, Measure::IdleSnapshot, &rig.used_sandbox().await?).await?;

        let sandbox = rig.used_sandbox().await?;
        run(&sandbox, &format!("{write} end")).await?;
        snapshot(rig, &mut samples, Measure::SnapshotAfterWrites, &sandbox).await?;

        for (measure, script) in [
            (Measure::SnapshotDuringWrites, &format!("{write} on")),
            (Measure::SnapshotOfChangedMemory, &change),
        ] {
            let sandbox = rig.used_sandbox().await?;
            let mut process = sandbox.start(&Command::shell(script)).await?;
            match process.next().await? {
                Event::Stdout(_) => snapshot(rig, &mut samples, measure, &sandbox).await?,
                other => bail!("the guest needs python3: {other:?}"),
            }
        }
        write_file(rig, &mut samples, changed).await?;
        bar.inc(1);
    }
    bar.finish_and_clear();
    Ok(samples)
}

/// Returns once the server has synced and deleted it, so that the next sample has the disk to itself.
async fn snapshot(
    rig: &Rig,
    samples: &mut Samples,
    measure: Measure,
    sandbox: &Sandbox,
) -> Result<()> {
    rig.time(samples, measure, sandbox.snapshot(Some(&rig.mark))).await?;
    sandbox.kill().await?;
    rig.client.delete_template(&rig.mark).await?;
    rig.settle().await?;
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
