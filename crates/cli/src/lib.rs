//! The commands that use a server, and what all commands share: output, errors and the data directory.
#![forbid(unsafe_code)]

mod access;
mod archive;
mod attach;
mod auth;
mod build;
mod checkpoints;
pub mod data_dir;
mod discover;
mod docker;
mod ends;
mod env;
mod exec;
mod explain;
pub mod failure;
mod forward;
mod global;
mod history;
mod ids;
mod images;
mod lifecycle;
mod list;
pub mod local;
mod logs;
mod nodes;
mod pairs;
pub mod print;
mod pull;
mod reverse;
mod runs;
mod shell;
mod table;
mod templates;
mod top;
mod transfer;
mod tree;
pub mod units;
mod upkeep;
mod wait;

use std::process::ExitCode;

use anyhow::Result;

pub use self::discover::connect;
pub use self::explain::explain;
pub use self::global::{Global, Output};
pub use self::pull::pull;
pub use self::table::{Table, wants_table};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    #[command(flatten)]
    Images(images::Command),
    /// Make a template from a Dockerfile
    Build(Box<build::Args>),
    /// Start a sandbox and attach a shell to it
    Start(shell::StartArgs),
    /// Attach a new shell to a sandbox, resuming it if it is paused
    #[command(visible_alias = "cn")]
    Connect(shell::ConnectArgs),
    /// Run a program in a sandbox, and exit with its code
    Exec(exec::Args),
    /// List sandboxes, newest first
    #[command(visible_alias = "ls")]
    List(list::ListArgs),
    /// Show the memory, processor and disk that each running sandbox uses
    Top(top::Args),
    /// Describe a sandbox
    Inspect(ids::One),
    /// List how sandboxes have ended, newest first
    Ends(ends::Args),
    /// Show a sandbox's starts, captures, commands and failures
    Logs(logs::Args),
    /// Show a sandbox's commands with their output, its console and refused connections, also after its end
    History(history::Args),
    /// Save the memory and disk of sandboxes, and stop them
    Pause(lifecycle::PauseArgs),
    /// Let paused sandboxes go on
    Resume(lifecycle::ResumeArgs),
    /// Set how long from now a sandbox runs
    Timeout(lifecycle::TimeoutArgs),
    /// Start copies of a sandbox, memory included, and print their ids
    Fork(lifecycle::ForkArgs),
    /// Create, list, fork and delete checkpoints
    #[command(subcommand)]
    Checkpoint(checkpoints::Command),
    /// Return a sandbox to a checkpoint of its tree, memory included
    Rollback(checkpoints::RollbackArgs),
    /// Draw the checkpoints and forks that a sandbox or a checkpoint belongs to
    Tree(tree::Args),
    /// List the files that changed between two checkpoints
    Diff(checkpoints::DiffArgs),
    /// List, pause, lease and delete all sandboxes of a run
    #[command(subcommand)]
    Run(runs::Command),
    /// Delete sandboxes, running or paused
    #[command(visible_alias = "rm")]
    Delete(ids::Many),
    /// Create, list, delete, export and import snapshots
    #[command(subcommand)]
    Snapshot(templates::SnapshotCommand),
    /// List, delete and expire templates
    #[command(subcommand)]
    Template(templates::TemplateCommand),
    #[command(flatten)]
    Upkeep(upkeep::Command),
    #[command(flatten)]
    Access(access::Command),
    /// List and drain the nodes of a cluster
    #[command(subcommand)]
    Node(nodes::Command),
    /// Copy a file or a directory into a sandbox
    Upload(transfer::upload::Args),
    /// Copy a file or a directory out of a sandbox
    Download(transfer::download::Args),
    /// Copy files or directories from one sandbox into another, on the server
    Copy(transfer::copy::Args),
    /// Carry TCP connections from local ports to a sandbox's
    PortForward(forward::Args),
    /// Carry TCP connections from a port in a sandbox, or in all of a run, to an address here
    ReverseForward(reverse::Args),
    /// Serve Docker's Engine API on a socket, with a sandbox for each container
    Docker(docker::Args),
    /// Print the `export` lines that point E2B's SDKs at the server
    Env,
    /// Save a server's URL and key, or show which server the commands use
    Auth(auth::Args),
}

pub fn run(command: Command, global: &Global) -> Result<ExitCode> {
    let failed = match &command {
        Command::Start(args) if args.detach => 1,
        Command::History(args) if args.shell => attach::OWN_FAILURE,
        Command::Start(_) | Command::Connect(_) | Command::Exec(_) => attach::OWN_FAILURE,
        _ => 1,
    };
    let tasks = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = tasks.block_on(dispatch(command, global));
    // A write to a reader that has stopped reading must not hold up the exit.
    tasks.shutdown_background();
    Ok(ExitCode::from(match result {
        Ok(code) => code,
        Err(error) if error.is::<print::Closed>() => 0,
        Err(error) => {
            failure::report(&explain(error));
            failed
        }
    }))
}

/// Runs `command`, and returns the exit code.
async fn dispatch(command: Command, global: &Global) -> Result<u8> {
    let client = || connect(global);
    match command {
        Command::Start(args) => return shell::start(&client()?, args, global).await,
        Command::Connect(args) => return shell::connect(&client()?, &args).await,
        Command::Exec(args) => return exec::run(&client()?, args).await,
        Command::History(args) => return history::run(&client()?, args, global).await,
        Command::Images(command) => images::run(&client()?, command, global).await,
        Command::Build(args) => build::run(&client()?, *args, global).await,
        Command::List(args) => list::list(&client()?, args, global).await,
        Command::Top(args) => top::run(&client()?, args, global).await,
        Command::Inspect(args) => list::inspect(&client()?, &args, global).await,
        Command::Ends(args) => ends::run(&client()?, args, global).await,
        Command::Logs(args) => logs::run(&client()?, &args, global).await,
        Command::Pause(args) => lifecycle::pause(&client()?, &args).await,
        Command::Resume(args) => lifecycle::resume(&client()?, &args).await,
        Command::Timeout(args) => lifecycle::timeout(&client()?, &args).await,
        Command::Fork(args) => lifecycle::fork(&client()?, &args, global).await,
        Command::Checkpoint(command) => checkpoints::run(&client()?, command, global).await,
        Command::Rollback(args) => checkpoints::roll_back(&client()?, &args).await,
        Command::Tree(args) => tree::run(&client()?, &args, global).await,
        Command::Diff(args) => checkpoints::diff(&client()?, &args, global).await,
        Command::Run(command) => runs::run(&client()?, command, global).await,
        Command::Delete(args) => lifecycle::delete(&client()?, &args).await,
        Command::Snapshot(command) => templates::snapshot(&client()?, command, global).await,
        Command::Template(command) => templates::template(&client()?, command, global).await,
        Command::Upkeep(command) => upkeep::run(&client()?, command, global).await,
        Command::Access(command) => access::run(&client()?, command, global).await,
        Command::Node(command) => nodes::run(&client()?, command, global).await,
        Command::Upload(args) => transfer::upload::run(&client()?, &args).await,
        Command::Download(args) => transfer::download::run(&client()?, &args).await,
        Command::Copy(args) => transfer::copy::run(&client()?, args).await,
        Command::PortForward(args) => forward::run(&client()?, &args, global).await,
        Command::ReverseForward(args) => reverse::run(&client()?, args, global).await,
        Command::Docker(args) => docker::run(client()?, args, global).await,
        Command::Env => env::run(global).await,
        Command::Auth(args) => auth::run(&args, global).await,
    }
    .map(|()| 0)
}
