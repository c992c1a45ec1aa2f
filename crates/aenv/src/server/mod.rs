//! The commands that work on this machine itself.

mod bench;
mod claim;
mod daemon;
mod doctor;
mod edge;
mod engine;
mod export;
mod registries;
mod runtime;
mod serve;
mod setup;
mod storage;

use std::process::ExitCode;

use anyhow::Result;

use crate::Global;
use crate::commands::explain;
use crate::data_dir::DataDir;

/// The guest's PID 1 and agent.
const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/aenv-guest"));

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Get the guest kernel and a VMM, and make the template `base`; safe to repeat
    Setup(setup::Args),
    /// Say what this machine has, which runtime it gets, and how to mend what is missing
    Doctor(runtime::Args),
    /// Run the server
    Serve(Box<serve::Args>),
    /// Time starts, pauses and forks on the local server, beside the bare VMM
    Bench(bench::Args),
    #[command(hide = true)]
    DiskDaemon,
}

pub fn run(command: Command, global: &Global) -> Result<ExitCode> {
    let data_dir = DataDir::new(global.data_dir.as_deref())?;
    let tasks = || tokio::runtime::Runtime::new();
    match command {
        Command::Setup(args) => tasks()?.block_on(setup::run(&args, &data_dir)).map_err(explain)?,
        Command::Doctor(args) => return tasks()?.block_on(doctor::run(&args, &data_dir, global)),
        Command::Serve(args) => tasks()?.block_on(serve::run(&args, &data_dir))?,
        Command::Bench(args) => tasks()?.block_on(bench::run(&args, global)).map_err(explain)?,
        Command::DiskDaemon => daemon::run(&data_dir)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Sends the log to standard error. `AENV_LOG` sets the level.
fn start_log(usual: tracing::Level) -> Result<()> {
    use tracing_subscriber::filter::Targets;
    use tracing_subscriber::prelude::*;

    let level = match std::env::var("AENV_LOG") {
        Ok(level) => level
            .parse()
            .map_err(|_| anyhow::anyhow!("AENV_LOG must be error, warn, info, debug or trace"))?,
        Err(_) => usual,
    };
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let targets = Targets::new().with_default(tracing::Level::ERROR).with_target("aenv", level);
    Ok(tracing_subscriber::registry().with(lines).with(targets).try_init()?)
}
