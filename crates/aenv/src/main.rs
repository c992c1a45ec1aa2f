//! The `aenv` program: the server, and the commands that use one.
#[cfg(all(test, feature = "server"))]
mod reference;
#[cfg(feature = "server")]
mod server;
mod settings;

use std::process::ExitCode;

use aenv_cli::{Global, failure, print};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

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

#[derive(Debug, Subcommand)]
enum Command {
    #[command(flatten)]
    Client(aenv_cli::Command),
    /// Print a shell's completion script
    Completions {
        /// The shell that is to read it
        shell: clap_complete::Shell,
    },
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
    // It runs without privileges, so it must not look for the settings.
    #[cfg(feature = "server")]
    if std::env::args_os().nth(1).is_some_and(|name| name == aenv_server::WRITE_CHANGES) {
        return Ok(aenv_server::write_changes().map(|()| ExitCode::SUCCESS)?);
    }
    let parser = command();
    let line = settings::complete(&parser, std::env::args_os().collect())?;
    match Cli::from_arg_matches(&parser.get_matches_from(line))? {
        Cli { command: Command::Client(command), global } => aenv_cli::run(command, &global),
        Cli { command: Command::Completions { shell }, .. } => {
            // Into memory, as the generator panics on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command(), "aenv", &mut script);
            match print::bytes(&script) {
                Err(error) if !error.is::<print::Closed>() => Err(error),
                _ => Ok(ExitCode::SUCCESS),
            }
        }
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
