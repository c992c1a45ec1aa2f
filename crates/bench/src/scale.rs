//! Many sandboxes running, and many more paused.

use std::time::{Duration, Instant};

use aenv_types::storage::Level;
use anyhow::Result;
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;

use crate::host;
use crate::measure::{COMMAND, Measure, Target};
use crate::report::Samples;
use crate::rig::{Rig, run};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// How many to create at once
    #[arg(long, default_value_t = 100, value_name = "N")]
    running: u32,
    /// How many to have paused
    #[arg(long, default_value_t = 2000, value_name = "N")]
    paused: u32,
    /// How many starts to time beside them
    #[arg(long, default_value_t = 50, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
}

pub async fn measure(args: &Args, rig: &Rig) -> Result<Samples> {
    let (mut samples, mounts) = (Samples::default(), host::mounts()?);
    rig.pool(Some(0)).await?;
    let clock = Instant::now();
    let created =
        join_all((0..args.running).map(async |_| (rig.create().await, clock.elapsed()))).await;
    let mut failures = 0;
    for (sandbox, time) in &created {
        samples.add(Measure::CreateAtOnce, *time);
        failures += u32::from(match sandbox {
            Ok(sandbox) => run(sandbox, COMMAND).await.is_err(),
            Err(_) => true,
        });
    }
    let none = Some(Target::AtMost(0.0));
    let name = "creates at once that failed, or did not then answer";
    samples.figure(name, failures.into(), "", none);
    let mut paused = 0;
    for sandbox in created.into_iter().filter_map(|created| created.0.ok()) {
        sandbox.pause().await?;
        paused += 1;
    }

    let bar = ProgressBar::new(args.paused.into());
    let cores = std::thread::available_parallelism()?.get();
    for (measure, count) in [
        (Measure::StartBesideFewPaused, args.paused / 10),
        (Measure::StartBesideManyPaused, args.paused),
    ] {
        let add = async |_| {
            bar.inc(1);
            let sandbox = rig.create().await?;
            sandbox.pause().await?;
            anyhow::Ok(sandbox.wait_for(Level::Synced).await.map(drop)?)
        };
        let added = stream::iter(paused..count).map(add).buffer_unordered(cores + 1);
        added.try_collect::<()>().await?;
        paused = paused.max(count);
        for _ in 0..args.samples {
            rig.time(&mut samples, measure, rig.create()).await?.kill().await?;
        }
    }
    bar.finish_and_clear();

    tokio::time::sleep(Duration::from_secs(1)).await;
    let status = rig.client.node_status().await?;
    let known = status.guests.len() + status.pools.iter().map(|pool| pool.ready).sum::<usize>();
    let (daemons, vmms): (Vec<_>, Vec<_>) =
        host::children(rig.server.pid)?.into_iter().partition(|&pid| host::is_daemon(pid));
    let private =
        daemons.into_iter().chain([rig.server.pid]).map(host::private).sum::<Result<f64>>()?;
    samples.figure("paused sandboxes", paused.into(), "", None);
    samples.figure("processes that they hold", vmms.len() as f64 - known as f64, "", none);
    samples.figure("mounts that they hold", host::mounts()? as f64 - mounts as f64, "", none);
    let target = Some(Target::AtMost(300.0));
    samples.figure("private memory of the server and its daemons", private, "MiB", target);
    Ok(samples)
}
