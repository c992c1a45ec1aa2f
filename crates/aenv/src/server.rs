//! The commands that work on this machine itself.

use std::process::ExitCode;

use aenv_bench as bench;
use aenv_cli::data_dir::DataDir;
use aenv_cli::{Global, explain};
use aenv_server::{bundle, catalog, daemon, doctor, log, serve, services, setup};
use anyhow::Result;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Get the guest kernel and a VMM, and make the template `base`; safe to repeat
    Setup(setup::Args),
    /// Say what this machine has, which runtime it gets, and how to mend what is missing
    Doctor(doctor::Args),
    /// Run the server
    Serve(Box<serve::Args>),
    /// Back up or restore a single server's catalog
    #[command(subcommand)]
    Catalog(catalog::Command),
    /// Time starts, pauses and forks on the local server, beside the bare VMM
    Bench(bench::Args),
    #[command(hide = true)]
    DiskDaemon(log::Args),
    #[command(hide = true)]
    ServicesDaemon(log::Args),
    #[command(hide = true)]
    Bundle(bundle::Args),
}

pub fn run(command: Command, global: &Global) -> Result<ExitCode> {
    let data_dir = DataDir::new(global.data_dir.as_deref())?;
    let tasks = || tokio::runtime::Runtime::new();
    match command {
        Command::Setup(args) => tasks()?.block_on(setup::run(&args, &data_dir)).map_err(explain)?,
        Command::Doctor(args) => return tasks()?.block_on(doctor::run(&args, &data_dir, global)),
        Command::Serve(args) => tasks()?.block_on(serve::run(&args, &data_dir))?,
        Command::Catalog(command) => tasks()?.block_on(catalog::run(command, &data_dir))?,
        Command::Bench(args) => tasks()?.block_on(bench::run(&args, global)).map_err(explain)?,
        Command::Bundle(args) => tasks()?.block_on(bundle::run(&args))?,
        Command::DiskDaemon(log) => daemon::run(&log, &data_dir)?,
        Command::ServicesDaemon(log) => services::run(&log)?,
    }
    Ok(ExitCode::SUCCESS)
}
