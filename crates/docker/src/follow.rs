//! Reading a process's events across broken connections, pauses and restarts of the server.

use std::time::Instant;

use aenv_client::{Event, Process, Sandbox, StatusCode};
use aenv_types::Time;
use aenv_types::connect::Reading;
use aenv_types::disturbance::{Kind, Reported};
use aenv_types::e2b::Status;

use crate::error::{Error, PATIENCE, RETRY_AFTER, Result, patiently};

/// The exit code of a process that went with its container, as if by SIGKILL.
pub const KILLED: i32 = 137;

/// Why a process can be followed no further.
#[derive(Debug)]
pub enum Break {
    /// The sandbox has ended. The error is a 500 if the platform was at fault.
    Gone(Error),
    /// The agent does not know the process, because it was restarted or was asked too late.
    Forgotten,
    /// Output was lost, or the agent could not be reached for a long time.
    Failed(Error),
}

impl From<Break> for Error {
    fn from(broken: Break) -> Self {
        match broken {
            Break::Gone(error) | Break::Failed(error) => error,
            Break::Forgotten => Self::fault("the sandbox no longer has the process's output"),
        }
    }
}

#[derive(Debug)]
pub struct Follower {
    sandbox: Sandbox,
    process: Process,
    reading: Reading,
    /// Whether it may begin later than it asked to, as a log does whose start has been dropped.
    may_skip: bool,
    /// How many chunks there were at the beginning.
    backlog: usize,
}

impl Follower {
    /// Follows a process that has just been started.
    pub fn of(sandbox: &Sandbox, process: Process) -> Self {
        let backlog = process.position().chunk;
        Self {
            sandbox: sandbox.clone(),
            process,
            reading: Reading::From(backlog),
            may_skip: false,
            backlog,
        }
    }

    /// `Reading::From(usize::MAX)` gives only what is written from now on.
    pub async fn open(sandbox: &Sandbox, pid: u32, reading: Reading) -> Result<Self, Break> {
        let mut follower = Self::of(sandbox, connect(sandbox, pid, reading).await?);
        follower.reading = match reading {
            Reading::From(chunk) => Reading::From(chunk.min(follower.backlog)),
            Reading::EndOnly => reading,
        };
        Ok(follower)
    }

    /// Follows all that is left of a container's log.
    pub async fn of_log(sandbox: &Sandbox, pid: u32) -> Result<Self, Break> {
        Ok(Self { may_skip: true, ..Self::open(sandbox, pid, Reading::From(0)).await? })
    }

    /// Whether it has given all that was written before it began.
    pub fn has_caught_up(&self) -> bool {
        matches!(self.reading, Reading::From(next) if next >= self.backlog)
    }

    /// The time of the latest event, by the guest's clock.
    pub fn time(&self) -> Time {
        self.process.position().time
    }

    pub async fn next(&mut self) -> Result<Event, Break> {
        let event = loop {
            match self.process.next().await {
                Ok(event) => break event,
                Err(_) => {
                    // A guest can end every stream at once, and must not make this spin.
                    tokio::time::sleep(RETRY_AFTER / 10).await;
                    self.process = connect(&self.sandbox, self.process.pid(), self.reading).await?;
                }
            }
        };
        if let Reading::From(next) = &mut self.reading {
            let chunk = self.process.position().chunk;
            if chunk != *next && !self.may_skip {
                return Err(Break::Failed(Error::fault(
                    "output was lost while the sandbox could not be reached",
                )));
            }
            (*next, self.may_skip) = (chunk.saturating_add(1), false);
        }
        Ok(event)
    }
}

async fn connect(sandbox: &Sandbox, pid: u32, reading: Reading) -> Result<Process, Break> {
    let mut failing_since = Instant::now();
    loop {
        let error = match sandbox.read_process(pid, reading).await {
            Ok(process) => return Ok(process),
            Err(error) if error.error_code() == Some("not_found") => return Err(Break::Forgotten),
            Err(error) => error,
        };
        match sandbox.info().await {
            Err(gone) if gone.status() == Some(StatusCode::NOT_FOUND) => {
                return Err(Break::Gone(gone.into()));
            }
            Ok(detail) if detail.listed.state == Status::Paused => failing_since = Instant::now(),
            _ if failing_since.elapsed() > PATIENCE => {
                return Err(Break::Failed(Error::fault(error.message())));
            }
            _ => {}
        }
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

/// Fails if the platform has disturbed the sandbox since `began`, so that a failure may not be the
/// program's own. A server that was away counts only if the process was `forgotten` meanwhile.
pub async fn check_undisturbed(sandbox: &Sandbox, began: Time, forgotten: bool) -> Result<()> {
    let counts = |it: &Reported| {
        (it.lasting || it.disturbance.until >= began)
            && (forgotten || it.disturbance.kind != Kind::ServerAway)
    };
    match patiently(|| sandbox.disturbances()).await?.into_iter().find(counts) {
        Some(found) => {
            Err(Error::fault(format!("the sandbox was disturbed: {}", found.disturbance.detail)))
        }
        None => Ok(()),
    }
}
