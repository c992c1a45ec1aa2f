//! The services daemon as a process of its own, which outlives a server.

use aenv_cli::data_dir::DataDir;
use aenv_services::{Services, Settings};
use aenv_vmm::Jails;
use anyhow::{Context, Result};

use crate::daemon;
use crate::log::Args as Logging;

/// The daemon's own `main`.
pub fn run(log: &Logging) -> Result<()> {
    rustix::process::setsid().context("cannot leave the server's session")?;
    log.start(tracing::Level::INFO)?;
    let settings = serde_json::from_reader(std::io::stdin().lock())?;
    let serve = aenv_services::run_daemon(settings, daemon::announce_ready);
    Ok(tokio::runtime::Runtime::new()?.block_on(serve)?)
}

/// Takes over the daemon that an earlier server left, or starts one.
pub async fn start(
    data_dir: &DataDir,
    logging: &Logging,
    jails: &Jails,
    settings: Settings,
) -> Result<Services> {
    let (data_dir, logging) = (data_dir.clone(), logging.clone());
    let log = data_dir.run().join("services.log");
    let context = format!("see {}", log.display());
    let launcher = move || daemon::command("services-daemon", &data_dir, &logging, &log);
    Services::start(settings, Box::new(launcher), &shelter(jails)).await.context(context)
}

/// Gives each new daemon a control group, so that a service manager which ends the server's spares it.
pub fn shelter(jails: &Jails) -> impl Fn(u32) + Send + Sync + use<> {
    let jails = jails.clone();
    move |pid| {
        if let Err(error) = jails.shelter(pid) {
            tracing::warn!("cannot give the services daemon a control group: {error}");
        }
    }
}
