//! The `aenv` program: the server, and the commands that use one.

mod commands;
mod data_dir;
mod failure;
mod local;
mod server;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand, ValueEnum};

/// Self-hosted microVM sandboxes that pause, resume and fork.
#[derive(Debug, Parser)]
#[command(name = "aenv", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Global options")]
struct Global {
    /// Where the server keeps everything [default: /var/lib/aenv]
    #[arg(long, global = true, env = "AENV_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// How to print results [default: a table on a terminal, JSON in a pipe]
    #[arg(long, short, global = true, value_name = "FORMAT")]
    output: Option<Output>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Output {
    Table,
    Json,
}

#[derive(Debug, Subcommand)]
enum Command {
    #[command(flatten)]
    Client(commands::Command),
    #[command(flatten)]
    Server(server::Command),
}

fn main() -> ExitCode {
    let Cli { command, global } = Cli::parse();
    let result = match command {
        Command::Client(command) => commands::run(command, &global),
        Command::Server(command) => server::run(command, &global),
    };
    result.unwrap_or_else(|error| {
        failure::report(&error);
        ExitCode::FAILURE
    })
}
