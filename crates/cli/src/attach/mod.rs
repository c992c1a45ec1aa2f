//! Joins this process's streams, terminal and signals to a command in a sandbox.

mod signals;
mod stdio;
pub mod terminal;

use std::convert::Infallible;
use std::io::{self, ErrorKind, IsTerminal};
use std::pin::pin;
use std::time::Duration;

use aenv_client::{Command, End, Event, Process, ProcessHandle, Refusal, Sandbox};
use anyhow::{Context, Result};
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

use self::signals::{Signals, Target};
use self::terminal::Mode;
use super::print;

/// The exit code when it is aenv that failed, as `env`, `timeout` and `docker run` have it.
pub const OWN_FAILURE: u8 = 125;
const CTRL_D: u8 = 4;

/// Runs `command` to its end, and gives the code to exit with.
pub async fn run(sandbox: &Sandbox, mut command: Command, tty: bool) -> Result<u8> {
    let is_interactive = tty && io::stdin().is_terminal();
    command.stdin = !terminal::is_in_background();
    if tty {
        command.pty = Some(terminal::size());
        command.env.entry("TERM".into()).or_insert_with(terminal::kind);
    }
    let (mut signals, mut resized) = (Signals::catch()?, signal(SignalKind::window_change())?);
    let mut started = pin!(sandbox.start(&command));
    let mut process = tokio::select! {
        process = &mut started => process?,
        signal = signals.insistent() => return Ok(signals::exit_code(signal)),
    };
    let handle = process.handle();
    let target = Target { sandbox, process: &handle };

    let raw = is_interactive.then(Mode::raw).transpose()?;
    let resize = async {
        while tty && resized.recv().await.is_some() {
            let _ = handle.resize(terminal::size()).await;
        }
        std::future::pending().await
    };
    let outcome = tokio::select! {
        ended = copy_output(&mut process) => ended.map(Outcome::Ended),
        Err(error) = copy_input(&handle, tty), if command.stdin || tty => Err(error),
        (got, send) = signals.forward(target, tty) => Ok(Outcome::Left { got, send }),
        never = resize => never,
    };
    drop(raw);

    match outcome {
        Ok(Outcome::Ended(end)) => {
            // Such as that it ran out of memory, which its code does not say.
            end.error.iter().filter(|error| **error != end.status).for_each(print::note);
            Ok(end.shell_code().unwrap_or(OWN_FAILURE))
        }
        Ok(Outcome::Left { got, send }) => {
            target.abandon(send).await;
            Ok(signals::exit_code(got))
        }
        Err(error) if error.is::<print::Closed>() => {
            target.abandon(Signal::PIPE).await;
            Ok(signals::exit_code(Signal::PIPE))
        }
        // Its sandbox is not running, and one more call could wake it.
        Err(error) if refusal(&error).is_some() => Err(error),
        Err(error) => {
            // It must not wait for ever for the rest of its input.
            target.abandon(Signal::HUP).await;
            Err(error)
        }
    }
}

enum Outcome {
    Ended(End),
    /// This process is exiting on the signal `got`, and ends the command with `send`.
    Left {
        got: Signal,
        send: Signal,
    },
}

fn refusal(error: &anyhow::Error) -> Option<&Refusal> {
    error.downcast_ref::<aenv_client::Error>()?.refusal()
}

async fn copy_output(process: &mut Process) -> Result<End> {
    loop {
        let written = match process.next().await? {
            Event::Stdout(bytes) | Event::Pty(bytes) => stdio::write(io::stdout(), bytes).await,
            Event::Stderr(bytes) => stdio::write(io::stderr(), bytes).await,
            Event::End(end) => return Ok(end),
        };
        match written {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Err(print::Closed.into()),
            written => written.context("cannot write the command's output")?,
        }
    }
}

async fn copy_input(process: &ProcessHandle, tty: bool) -> Result<Infallible> {
    let copy = async {
        let mut input = stdio::read();
        while let Some(bytes) = input.recv().await {
            let bytes = bytes.context("cannot read standard input")?;
            if tty { process.pty_input(&bytes).await } else { process.input(&bytes).await }?;
        }
        // A terminal cannot be closed. One Ctrl-D ends only a line or one reader's input, and is
        // lost if the terminal's mode changes before it is read.
        if tty {
            loop {
                process.pty_input(&[CTRL_D]).await?;
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        }
        anyhow::Ok(process.close_stdin().await?)
    };
    // The command's output then tells how it went.
    let has_stopped_reading = |error: &anyhow::Error| {
        let code = refusal(error).and_then(|refusal| refusal.error_code.as_deref());
        matches!(code, Some("failed_precondition" | "not_found"))
    };
    match copy.await {
        Err(error) if !has_stopped_reading(&error) => Err(error),
        _ => std::future::pending().await,
    }
}
