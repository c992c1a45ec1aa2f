//! Sends the host what the guest has changed on a disk, for a capture without its memory.
#![forbid(unsafe_code)]

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::{processes, root, signal};
use crate::build::pack::Sources;
use crate::build::streams::written_by;
use crate::wire::{self, Fault, Request, Response, Result};

/// A process that waits in the kernel stops only when it comes out, and changes no file meanwhile.
const MOST_TIME_TO_STOP: Duration = Duration::from_secs(2);

/// The processes that were stopped for a capture, each before its children.
static FROZEN: Mutex<Vec<u32>> = Mutex::new(Vec::new());

pub async fn send(request: Request) -> Result<Response> {
    let disk = wire::query(&request, "disk").and_then(|disk| disk.parse().ok());
    let changed = root::changed(disk.ok_or_else(|| Fault::invalid("`disk` must be a number"))?);
    wire::blocking(|| {
        freeze();
        Ok(())
    })
    .await?;
    Ok(wire::typed("application/x-tar", written_by(|out| Sources::Changes(changed).write(out))))
}

fn freeze() {
    let (mut frozen, began) =
        (FROZEN.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
    loop {
        let mut running = processes();
        running.retain(|it| !"TtZX".contains(it.state));
        for process in &running {
            if !frozen.contains(&process.pid) {
                signal(process.pid, Signal::STOP);
                frozen.push(process.pid);
            }
        }
        if running.is_empty() || began.elapsed() > MOST_TIME_TO_STOP {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Children go on before their parents, so that no shell sees a job of its own stopped.
pub fn thaw() {
    let mut frozen = FROZEN.lock().unwrap_or_else(PoisonError::into_inner);
    frozen.drain(..).rev().for_each(|pid| signal(pid, Signal::CONT));
}
