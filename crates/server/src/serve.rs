//! `aenv serve`.

use std::fs;
use std::os::unix::process::CommandExt;

use aenv_cli::data_dir::{DataDir, SERVER_AUTHORITY};
use aenv_cli::local::Announcement;
use aenv_net::Authority;
use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

use crate::cluster::Role;
use crate::engine::{Engine, Options};
use crate::{claim, cluster, edge, runtime, setup, supervisor};

#[derive(Debug, clap::Args)]
pub struct Args {
    // First, as the others take their values out of the matches.
    #[command(flatten)]
    pub given: cluster::Given,
    #[command(flatten)]
    pub edge: edge::Args,
    #[command(flatten)]
    pub runtime: runtime::Args,
    #[command(flatten)]
    pub options: Options,
    #[command(flatten)]
    pub cluster: cluster::Args,
}

/// Resolves when the process is asked to end. From this call on, no such signal ends it.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}

pub async fn run(args: &Args, data_dir: &DataDir) -> Result<()> {
    let role = args.cluster.role;
    args.given.check(role)?;
    args.options.log.start(tracing::Level::INFO)?;
    if role == Some(Role::Gateway) {
        return cluster::gateway::run(args, data_dir).await;
    }
    claim::require_root("serve")?;
    match role {
        _ if supervisor::is_needed() => supervisor::run().await,
        Some(_) => cluster::node::run(args, data_dir).await,
        None => alone(args, data_dir).await,
    }
}

async fn alone(args: &Args, data_dir: &DataDir) -> Result<()> {
    let listener = args.edge.bind()?;
    let bound = listener.local_addr()?;
    let kernel = setup::kernel(data_dir)?;
    let stop = stop_signal()?;
    let mut upgrade = signal(SignalKind::user_defined2())?;
    let engine = Engine::start(data_dir, &kernel, &args.runtime, &args.options, None).await?;
    if engine.daemon.outdated {
        return start_afresh(engine).await;
    }

    let served = async {
        let _ = fs::remove_file(data_dir.certificate());
        let own = async || {
            let authority = Authority::load_or_create(&data_dir.authorities(), SERVER_AUTHORITY)?;
            fs::write(data_dir.certificate(), authority.certificate_pem())
                .context("cannot write ca.crt")?;
            Ok(authority)
        };
        let tls = args.edge.tls(own).await?;
        let (url, domain) = (edge::local_url(bound), args.edge.sandbox_domain(bound));
        let public = if tls.is_some() { format!("https://api.{domain}") } else { url.clone() };
        let access = &args.edge.access;
        let gate = engine.gate(Some(&access.first_key(data_dir)?), access.gate_limits());
        let api = engine.api(gate.clone(), access.edge_limits(), domain, tls.is_some());
        engine.control.attend().await?;
        let announcement = Announcement::make(data_dir, &url)?;
        tracing::info!("serving {public} with {}", engine.platform);
        let leaves = tokio::select! {
            never = aenv_api::serve(listener, api, tls) => match never {},
            () = stop => false,
            _ = upgrade.recv() => true,
        };
        drop(announcement);
        if leaves {
            tracing::info!("leaving every sandbox running for the next server");
            engine.node.leave().await;
        }
        gate.flush().await;
        if leaves {
            std::process::exit(0);
        }
        anyhow::Ok(())
    };
    let served = served.await;
    tracing::info!("pausing every sandbox");
    let stopped = engine.stop().await;
    served.and(stopped)
}

/// A disk daemon takes its settings only when it starts, and no guest runs without one.
pub async fn start_afresh(engine: Engine) -> Result<()> {
    tracing::info!("the store's settings have changed: pausing every sandbox for a moment");
    engine.stop_or_exit(1).await?;
    start_again()
}

/// Becomes a new run of the server, which takes over whatever this one has running.
pub fn start_again() -> Result<()> {
    let mut again = std::process::Command::new(super::daemon::program());
    let mut line = std::env::args_os();
    again.arg0(line.next().unwrap_or_default()).args(line);
    Err(again.exec()).context("cannot start the server again")
}
