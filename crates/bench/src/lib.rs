//! `aenv bench`: operations through the HTTP API, beside the bare VMM doing the same.

mod baseline;
mod builds;
mod bursts;
mod captures;
mod cluster;
mod containers;
mod density;
mod direct;
mod disk;
mod footprint;
mod host;
mod latency;
mod loading;
mod measure;
mod plot;
mod report;
mod rig;
mod rollouts;

mod scale;
mod search;

use std::path::PathBuf;

use aenv_cli::Global;
use aenv_cli::local::LocalServer;
use aenv_server::{claim, runtime};
use anyhow::{Context, Result, anyhow};

use self::report::{Report, Samples};
use self::rig::Rig;

#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    suite: Option<Suite>,
    #[command(flatten)]
    latency: latency::Args,
    #[command(flatten)]
    subject: Subject,
}

#[derive(Debug, clap::Args)]
struct Subject {
    /// The template to start
    #[arg(long, default_value = "base", value_name = "NAME")]
    template: String,
    /// Draw the times and their phases in this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    runtime: runtime::Args,
}

#[derive(Debug, clap::Args)]
struct On<T: clap::Args> {
    #[command(flatten)]
    args: T,
    #[command(flatten)]
    subject: Subject,
}

#[derive(Debug, clap::Subcommand)]
enum Suite {
    /// Time tests, compiles, git and whole episodes, beside runc on the same files
    Rollouts(On<rollouts::Args>),
    /// Time snapshots of guests that have written much to their disk or their memory
    Captures(On<captures::Args>),
    /// Time forks into 16, bursts on new templates, and starts beside busy siblings
    Bursts(On<bursts::Args>),
    /// Measure idle sandboxes, and how much memory comes back; it drops the host's page cache
    Density(On<density::Args>),
    /// Create many sandboxes at once, and time starts beside many paused ones
    Scale(On<scale::Args>),
    /// Time a tree search by fork, and by replaying each path in a fresh sandbox
    Search(On<search::Args>),
    /// Measure starts with an empty cache: bytes fetched, and what prefetch saves
    Loading(loading::Args),
    /// Run fio on the disk daemon's exports, beside qemu-storage-daemon's
    Disk(disk::Args),
    /// Time builds, rebuilds and pulls
    Builds(builds::Args),
    /// Drive real gateways and PostgreSQL against simulated nodes
    Cluster(cluster::Args),
}

pub async fn run(args: &Args, global: &Global) -> Result<()> {
    claim::require_root("bench")?;
    match &args.suite {
        None => args.subject.run(latency::measure, &args.latency, global).await,
        Some(Suite::Rollouts(on)) => on.subject.run(rollouts::measure, &on.args, global).await,
        Some(Suite::Captures(on)) => on.subject.run(captures::measure, &on.args, global).await,
        Some(Suite::Bursts(on)) => on.subject.run(bursts::measure, &on.args, global).await,
        Some(Suite::Density(on)) => on.subject.run(density::measure, &on.args, global).await,
        Some(Suite::Scale(on)) => on.subject.run(scale::measure, &on.args, global).await,
        Some(Suite::Search(on)) => on.subject.run(search::measure, &on.args, global).await,
        Some(Suite::Loading(args)) => loading::run(args, global).await,
        Some(Suite::Disk(args)) => disk::run(args, global).await,
        Some(Suite::Cluster(args)) => cluster::run(args, global).await,
        Some(Suite::Builds(args)) => builds::run(args, global).await,
    }
}

impl Subject {
    async fn run<A>(
        &self,
        measure: impl AsyncFnOnce(&A, &Rig) -> Result<Samples>,
        args: &A,
        global: &Global,
    ) -> Result<()> {
        let server = LocalServer::find(global.data_dir.as_deref())
            .context("the baselines need the server's own machine")?;
        let stop = aenv_server::signals::stop()?;
        let rig = Rig::prepare(server, &self.template, &self.runtime).await?;
        let samples = tokio::select! {
            samples = measure(args, &rig) => samples,
            () = stop => Err(anyhow!("interrupted")),
        };
        let (machine, platform) = (rig.manifest.machine, rig.baseline.platform().clone());
        let finished = rig.finish().await;
        let report = Report::new(&self.template, machine, platform, samples?);
        report.print(global);
        if let Some(file) = &self.plot {
            std::fs::write(file, plot::svg(&report))
                .with_context(|| format!("cannot write {}", file.display()))?;
        }
        finished
    }
}
