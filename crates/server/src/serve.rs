//! `aenv serve`.

use std::fs;
use std::os::unix::process::CommandExt;

use aenv_cli::data_dir::{DataDir, SERVER_AUTHORITY};
use aenv_cli::local::Announcement;
use aenv_cluster::Lease;
use aenv_net::Authority;
use aenv_types::fleet::NodeState;
use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::task::AbortOnDropHandle;

use crate::cluster::Role;
use crate::cluster::node::{Enrolled, Joining};
use crate::engine::{Engine, Options};
use crate::{claim, cluster, edge, flags, runtime, setup, signals, supervisor};

#[derive(Debug, clap::Args)]
pub struct Args {
    // First, as the others take their values out of the matches.
    #[command(flatten)]
    pub given: flags::Given,
    #[command(flatten)]
    pub edge: edge::Args,
    #[command(flatten)]
    pub runtime: runtime::Args,
    #[command(flatten)]
    pub options: Options,
    #[command(flatten)]
    pub cluster: cluster::Args,
}

pub async fn run(args: &Args, data_dir: &DataDir) -> Result<()> {
    let role = args.cluster.role;
    args.given.check(role)?;
    args.options.log.start(tracing::Level::INFO)?;
    if role == Some(Role::Gateway) {
        return cluster::gateway::run(&args.edge, &args.cluster, data_dir).await;
    }
    claim::require_root("serve")?;
    claim::outlast_sandboxes();
    match role {
        _ if supervisor::is_needed() => supervisor::run().await,
        Some(_) => as_node(args, data_dir).await,
        None => alone(args, data_dir).await,
    }
}

async fn alone(args: &Args, data_dir: &DataDir) -> Result<()> {
    let listener = args.edge.bind()?;
    let bound = listener.local_addr()?;
    let kernel = setup::kernel(data_dir)?;
    let stop = signals::stop()?;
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

/// Serves as a node of a cluster, until it is stopped, upgraded or loses its lease.
async fn as_node(args: &Args, data_dir: &DataDir) -> Result<()> {
    let members = edge::listen(args.cluster.node.cluster_listen, "--cluster-listen")?;
    let probes = edge::listen(args.edge.listen, "--listen")?;
    let joining = Joining { args: &args.cluster, bound: members.local_addr()? };
    let kernel = setup::kernel(data_dir)?;
    let stop = signals::stop()?;
    let mut upgrade = signal(SignalKind::user_defined2())?;
    let engine =
        Engine::start(data_dir, &kernel, &args.runtime, &args.options, Some(joining)).await?;
    if engine.daemon.outdated {
        return start_afresh(engine).await;
    }
    let Enrolled { identity, lease } = engine.enrolled.clone().context("the node has no lease")?;

    let gate = engine.gate(None, Default::default());
    let (api, held) = (engine.api(gate, Default::default(), String::new(), false), lease.clone());
    // Both go on through the stop: other nodes fetch from this one until its last upload.
    let _serving = [
        tokio::spawn(async move { aenv_api::serve_node(members, &identity, api, held).await }),
        tokio::spawn(aenv_api::serve_probes(probes, engine.node.clone(), lease.clone())),
    ]
    .map(AbortOnDropHandle::new);
    let served = async {
        let node = engine.node.clone();
        engine.control.attend().await?;
        lease.open(move || node.report()).await?;
        tracing::info!("serving as a node with {}", engine.platform);
        let _ = aenv_cli::local::tell_systemd();
        tokio::select! {
            () = stop => drain(&engine, &lease).await,
            _ = upgrade.recv() => {
                tracing::info!("leaving every sandbox running for the next server");
                engine.node.leave().await;
                std::process::exit(0);
            }
            () = lease.lost() => {
                // Its builds have lost their holds too, so nothing of this instance can be trusted.
                tracing::error!("the cluster has taken this node for dead; it joins again");
                start_again()?;
            }
        }
        anyhow::Ok(())
    };
    let served = served.await;
    let stopped = engine.stop().await;
    served.and(stopped)
}

async fn drain(engine: &Engine, lease: &Lease) {
    tracing::info!("moving every sandbox to other nodes");
    let drained = async {
        lease.enter(NodeState::Leaving).await?;
        anyhow::Ok(engine.control.cluster.drain().await?.stayed.len())
    };
    match drained.await {
        Ok(0) => {}
        Ok(count) => tracing::info!("{count} sandboxes found no other node, and are paused here"),
        Err(error) => tracing::warn!("cannot move the sandboxes: {error:#}"),
    }
}

/// Restarts everything, as a disk daemon takes settings only at its start, and guests need one.
async fn start_afresh(engine: Engine) -> Result<()> {
    tracing::info!("the store's settings have changed: pausing every sandbox for a moment");
    engine.stop_or_exit(1).await?;
    start_again()
}

/// Becomes a new instance of the server, which takes over whatever this one has running.
fn start_again() -> Result<()> {
    let mut again = std::process::Command::new(super::daemon::program());
    let mut line = std::env::args_os();
    again.arg0(line.next().unwrap_or_default()).args(line);
    Err(again.exec()).context("cannot start the server again")
}
