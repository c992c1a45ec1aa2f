//! `aenv bench`: operations through the HTTP API, beside the bare VMM doing the same.

mod baseline;
mod builds;
mod disk;
mod loading;
mod operations;
mod report;

use std::time::Duration;

use aenv_catalog::Catalog;
use aenv_store::Store;
use aenv_types::{Manifest, SandboxId};
use anyhow::{Context, Result};
use indicatif::ProgressBar;
use serde_json::json;

use self::baseline::Baseline;
use self::report::{Report, Samples};
use super::{claim, runtime};
use crate::Global;
use crate::local::LocalServer;

/// The first command of every guest, bare or not. The SDKs run it as `bash -l -c true`.
const COMMAND: &str = "true";
/// Rounds that fill caches and are not counted, for the baselines and the server alike.
const WARM_UP_ROUNDS: u32 = 2;
/// Left before each timed step, so that it does not pay for tidying up after the one before.
const GAP: Duration = Duration::from_millis(150);

#[derive(Debug, clap::Subcommand)]
enum Suite {
    /// Measure starts with an empty cache: bytes fetched, and what prefetch saves
    Loading(loading::Args),
    /// Run fio on the disk daemon's exports, beside qemu-storage-daemon's
    Disk(disk::Args),
    /// Time builds, rebuilds and pulls
    Builds(builds::Args),
}

#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    suite: Option<Suite>,
    /// The template to start
    #[arg(long, default_value = "base", value_name = "NAME")]
    template: String,
    /// How many times to measure each thing
    #[arg(long, default_value_t = 50, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
    #[command(flatten)]
    runtime: runtime::Args,
}

pub async fn run(args: &Args, global: &Global) -> Result<()> {
    claim::require_root("bench")?;
    match &args.suite {
        Some(Suite::Loading(args)) => return loading::run(args, global).await,
        Some(Suite::Disk(args)) => return disk::run(args, global).await,
        Some(Suite::Builds(args)) => return builds::run(args, global).await,
        None => {}
    }
    let server = LocalServer::find(global.data_dir.as_deref())
        .context("the baselines need the server's own machine")?;
    let client = aenv_client::Client::new(&server.url, &server.key()?)?;
    let catalog = Catalog::open(&server.data_dir.catalog()).await?;
    let store = Store::open(&server.data_dir.store())?;

    // The snapshot that sandboxes really start from, which may be a variant of the template.
    let probe = client.create(&args.template, json!({})).await?;
    let manifest = latest_snapshot(&catalog, probe.id()).await;
    probe.kill().await?;
    let manifest = manifest?;
    let baseline = Baseline::prepare(&args.runtime, &server.data_dir, &store, &manifest).await?;

    let operations = operations::Operations {
        client: &client,
        catalog: &catalog,
        store: &store,
        template: &args.template,
    };
    let bar = ProgressBar::new((WARM_UP_ROUNDS + args.samples).into());
    let measured = async {
        let mut samples = Samples::default();
        for round in 0..WARM_UP_ROUNDS + args.samples {
            if round == WARM_UP_ROUNDS {
                samples = Samples::default();
            }
            // Taking turns gives both the same noise.
            baseline.round(&mut samples).await.context("a baseline failed")?;
            operations.round(&mut samples).await?;
            bar.inc(1);
        }
        Ok(samples)
    };
    let samples = tokio::select! {
        samples = measured => samples,
        () = super::serve::stop_signal()? => Err(anyhow::anyhow!("interrupted")),
    };
    bar.finish_and_clear();
    let platform = baseline.platform().clone();
    baseline.finish().await;
    Report::new(&args.template, manifest.machine, platform, &samples?).print(global);
    Ok(())
}

async fn latest_snapshot(catalog: &Catalog, sandbox: &str) -> Result<Manifest> {
    let sandbox =
        catalog.sandbox(&sandbox.parse::<SandboxId>()?).await?.context("the sandbox has gone")?;
    Ok(catalog.snapshot(&sandbox.snapshot).await?.context("its snapshot has gone")?.manifest)
}
