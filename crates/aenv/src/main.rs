//! The `aenv` program: the server, and the commands that use one.
#![cfg_attr(
    not(feature = "server"),
    allow(dead_code, unused_imports, reason = "the server uses them, and its build checks that")
)]

mod commands;
mod data_dir;
mod failure;
mod local;
#[cfg(feature = "server")]
mod server;
mod settings;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};

#[cfg(not(feature = "server"))]
const SERVER_COMMANDS: [&str; 5] = ["setup", "doctor", "serve", "catalog", "bench"];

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
    #[cfg(feature = "server")]
    #[command(flatten)]
    Server(server::Command),
}

fn command() -> clap::Command {
    settings::extend(Cli::command())
}

fn run() -> anyhow::Result<ExitCode> {
    #[cfg(not(feature = "server"))]
    if std::env::args_os().nth(1).is_some_and(|name| SERVER_COMMANDS.iter().any(|own| name == *own))
    {
        let hint = "a server runs on x86-64 Linux, and `aenv auth URL` points this build at one";
        return Err(failure::hinted("this build of aenv has only the client commands", hint));
    }
    let parser = command();
    let line = settings::complete(&parser, std::env::args_os().collect())?;
    match Cli::from_arg_matches(&parser.get_matches_from(line))? {
        Cli { command: Command::Client(command), global } => commands::run(command, &global),
        #[cfg(feature = "server")]
        Cli { command: Command::Server(command), global } => server::run(command, &global),
    }
}

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        failure::report(&error);
        ExitCode::FAILURE
    })
}
