//! What idle sandboxes cost, and how much of the memory that they have used comes back.

use std::time::{Duration, Instant};

use aenv_client::Sandbox;
use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use crate::host;
use crate::measure::COMMAND;
use crate::measure::Target::{AtLeast, AtMost};
use crate::report::{Samples, percentile};
use crate::rig::{Rig, run};

/// Longer than a burst of reclaim and the quiet before it.
const STEADY_AFTER: Duration = Duration::from_secs(75);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// How many sandboxes
    #[arg(long, default_value_t = 50, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    sandboxes: u32,
    /// The longest that they idle; it ends sooner once no more memory is coming back
    #[arg(long, default_value_t = 300, value_name = "SECONDS")]
    idle: u64,
}

async fn each<'a, F: Future<Output = Result<()>>>(
    sandboxes: &'a [Sandbox],
    work: impl Fn(&'a Sandbox) -> F,
) -> Result<()> {
    let cores = std::thread::available_parallelism()?.get();
    stream::iter(sandboxes).map(work).buffer_unordered(cores).try_collect().await
}

pub async fn measure(args: &Args, rig: &Rig) -> Result<Samples> {
    let (mut samples, machine) = (Samples::default(), rig.manifest.machine);
    let (count, half) = (f64::from(args.sandboxes), machine.memory_mib / 4);
    let touch = format!(
        "python3 -c 'import os; heap = os.urandom(4096) * 256 * {half}; open(\"/var/tmp/cached\", \"wb\").write(heap)'"
    );
    rig.pool(Some(0)).await?;
    let emulator = idle_beside_bare(args, rig, &mut samples, &touch).await?;

    // From here on, whatever is not free is put down to the sandboxes.
    rustix::fs::sync();
    std::fs::write("/proc/sys/vm/drop_caches", "3")?;
    sleep(Duration::from_secs(1)).await;
    let free = host::free()?;
    let used = || anyhow::Ok(free - host::free()?);
    let density =
        |used: f64| count * f64::from(machine.memory_mib) / (used - count * emulator).max(1.0);
    let mut sandboxes = Vec::new();
    for _ in 0..args.sandboxes {
        sandboxes.push(rig.used_sandbox().await?);
    }
    let before = used()?;
    each(&sandboxes, |sandbox| run(sandbox, &touch)).await?;

    let (began, mut least) = (Instant::now(), (Instant::now(), used()?));
    while began.elapsed().as_secs() < args.idle
        && (began.elapsed() < STEADY_AFTER || least.0.elapsed() < STEADY_AFTER / 3)
    {
        sleep(Duration::from_secs(1)).await;
        if used()? < least.1 - count {
            least = (Instant::now(), used()?);
        }
    }
    let (after, touched) = (used()?, count * f64::from(2 * half));
    samples.figure("they idled for", began.elapsed().as_secs_f64(), "s", None);
    let returned = 100.0 * (1.0 - (after - before) / touched);
    samples.figure("touched memory that is back with the host", returned, "%", Some(AtLeast(85.0)));
    let name = "the host's real use for each, emulator and cache included";
    samples.figure(name, after / count, "MiB", None);
    let name = "granted memory over real use, less the bare emulator's";
    samples.figure(name, density(after), "x", Some(AtLeast(10.0)));

    let cycle = async |sandbox: &Sandbox| {
        sandbox.pause().await?;
        rig.client.connect(sandbox.id(), Some(3600)).await?;
        run(sandbox, COMMAND).await
    };
    each(&sandboxes, cycle).await?;
    sleep(Duration::from_secs(5)).await;
    samples.figure("after a pause and a resume: real use for each", used()? / count, "MiB", None);
    let whole = density(used()? + count * emulator);
    samples.figure("after a pause and a resume: granted over real use, whole", whole, "x", None);
    Ok(samples)
}

/// Gives the MiB that a bare VMM needs for itself once its guest has run `touch`.
async fn idle_beside_bare(
    args: &Args,
    rig: &Rig,
    samples: &mut Samples,
    touch: &str,
) -> Result<f64> {
    let (machine, time) = (rig.manifest.machine, Duration::from_secs(args.idle.min(30)));
    let mut bare = rig.baseline.used_guest().await?;
    let (mut sandboxes, mut pids) = (Vec::new(), Vec::new());
    for _ in 0..args.sandboxes.min(5) {
        let sandbox = rig.used_sandbox().await?;
        pids.push(rig.pid(&sandbox).await?);
        sandboxes.push(sandbox);
    }
    pids.push(bare.pid());
    sleep(time / 6).await;
    let times = || pids.iter().map(|&pid| host::processor_time(pid)).collect::<Result<Vec<_>>>();
    let before = times()?;
    sleep(time).await;
    let share = |(after, before): (Duration, Duration)| {
        100.0 * after.saturating_sub(before).as_secs_f64() / time.as_secs_f64()
    };
    let mut shares: Vec<_> = times()?.into_iter().zip(before).map(share).collect();
    let of_bare = shares.pop().unwrap_or_default();
    pids.pop();
    let private =
        pids.iter().map(|&pid| host::private_to_guest(pid, machine)).collect::<Result<_>>()?;
    let private = percentile(private, 50);
    samples.figure("private guest memory of an idle sandbox", private, "MiB", Some(AtMost(10.0)));
    samples.figure("processor use of a bare idle guest", of_bare, "% of a core", None);
    let ratio = percentile(shares, 50) / of_bare;
    samples.figure("processor use of an idle sandbox, over that", ratio, "x", Some(AtMost(1.5)));
    rig.delete_sandboxes().await?;

    bare.agent.run(touch).await?;
    let own = host::private(bare.pid())? - host::private_to_guest(bare.pid(), machine)?;
    samples.figure("the bare emulator's own memory", own, "MiB", None);
    bare.end().await;
    Ok(own)
}
