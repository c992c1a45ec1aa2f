//! `aenv serve`.

use aenv_host::Kernel;
use anyhow::{Result, anyhow};
use tokio::signal::unix::{SignalKind, signal};

use super::engine::{Engine, Options};
use super::{claim, edge, runtime};
use crate::data_dir::DataDir;
use crate::local::Announcement;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    edge: edge::Args,
    #[command(flatten)]
    runtime: runtime::Args,
    #[command(flatten)]
    options: Options,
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
    claim::require_root("serve")?;
    super::start_log(tracing::Level::INFO)?;
    let listener = args.edge.bind()?;
    let bound = listener.local_addr()?;
    let kernel = Kernel::load(&data_dir.kernel())?;
    let stop = stop_signal()?;
    let engine = Engine::start(data_dir, &kernel, &args.runtime, &args.options).await?;

    let served = async {
        let tls = args.edge.tls(data_dir)?;
        let (url, domain) = (edge::local_url(bound), args.edge.sandbox_domain(bound));
        let public = if tls.is_some() { format!("https://api.{domain}") } else { url.clone() };
        let api = engine.api(claim::key(data_dir)?, domain, tls.is_some());
        engine.node.attend().await?;
        let _announcement = Announcement::make(data_dir, &url)?;
        tracing::info!("serving {public} with {}", engine.platform);
        tokio::select! {
            never = aenv_api::serve(listener, api, tls) => match never {},
            () = stop => Ok(()),
            () = engine.daemon.disks.closed() => Err(anyhow!("the disk daemon has died")),
        }
    };
    let served = served.await;
    tracing::info!("pausing every sandbox");
    let stopped = engine.stop().await;
    served.and(stopped)
}
