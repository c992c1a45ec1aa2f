//! `aenv serve` as a container's first process.
//!
//! Every process of a container ends with that one. So it runs the server as its child, reaps what
//! is orphaned, and starts the server again if that ends and leaves sandboxes to adopt.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions};
use tokio::signal::unix::{SignalKind, signal};

use crate::signals;

const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub fn is_needed() -> bool {
    process::getpid().is_init()
}

pub async fn run() -> Result<()> {
    let mut stop = std::pin::pin!(signals::stop()?);
    let mut restart = signal(SignalKind::user_defined2())?;
    let mut child_ended = signal(SignalKind::child())?;
    let (mut stopping, mut pause) = (false, SHORTEST_PAUSE);
    loop {
        let (server, began) = (spawn()?, Instant::now());
        let status = loop {
            tokio::select! {
                () = &mut stop, if !stopping => {
                    stopping = true;
                    process::kill_process(server, Signal::TERM)?;
                }
                _ = restart.recv() => process::kill_process(server, Signal::USR2)?,
                _ = child_ended.recv() => if let Some(status) = reap(server) {
                    break status;
                },
            }
        };
        // With nothing to save, restarting is for whoever runs the container, who also reports it.
        if stopping || !has_children() {
            ensure!(status.success(), "the server ended with {status}");
            return Ok(());
        }
        tracing::warn!("the server ended with {status}; starting it again");
        let failed_at_once = began.elapsed() < LONGEST_PAUSE;
        pause = if failed_at_once { LONGEST_PAUSE.min(pause * 2) } else { SHORTEST_PAUSE };
        tokio::select! {
            () = &mut stop => bail!("stopped while no server was running to save the sandboxes"),
            () = tokio::time::sleep(pause) => {}
        }
    }
}

fn spawn() -> Result<Pid> {
    let mut command = Command::new(std::env::current_exe()?);
    // In a group of its own, or Ctrl-C on a terminal would reach it twice.
    let child = command.args(std::env::args_os().skip(1)).process_group(0).spawn();
    Ok(Pid::from_child(&child.context("cannot start the server")?))
}

/// Reaps all that have ended, and gives the status of `server` if it is among them.
fn reap(server: Pid) -> Option<ExitStatus> {
    let mut found = None;
    while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
        if pid == server {
            found = Some(ExitStatus::from_raw(status.as_raw()));
        }
    }
    found
}

/// A process's orphans become ours before it can be reaped itself.
fn has_children() -> bool {
    let only_look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    process::waitid(WaitId::All, only_look).is_ok()
}
