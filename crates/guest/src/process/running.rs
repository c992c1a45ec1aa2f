//! One process, from its start until the last holder of its pipes has let go.
#![forbid(unsafe_code)]

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::time::Duration;

use aenv_types::connect::signal_status;
use rustix::process::{self as sys, Pid, Signal, WaitId, WaitIdOptions, WaitIdStatus};
use tokio::signal::unix::{Signal as Exits, SignalKind, signal};
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep_until, timeout};

use super::container::{self, Role};
use super::launch::{self, Launch};
use super::messages::{End, Start};
use super::output::Output;
use super::script::Script;
use super::spawn::{SpawnError, spawn};
use super::stdio::{self, Input, Sources};
use super::table::Table;
use crate::build::end_processes;
use crate::context::Caller;
use crate::wire::{self, Code, Fault, Result};

/// What a process's children may still add to its output after it has exited, as the `tee` in
/// `cmd > >(tee log)` does. A daemon delays the end event by no more than this.
const GRACE: Duration = Duration::from_millis(500);
const GRACE_BYTES: usize = 2 << 20;
/// How long a kill waits to see the process gone. One stuck in the kernel can take longer.
const KILL_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Process {
    pub pid: u32,
    pub tag: Option<String>,
    pub input: Input,
    pub output: Rc<Output>,
    deadline: Option<Instant>,
    /// Absent once the process is reaped, after which its number may be another's.
    child: Cell<Option<Pid>>,
    /// Whether a client or the deadline has sent a signal.
    signalled: Cell<bool>,
    reaped: Notify,
    role: Role,
    /// Present while a placeholder has died and its container runs on. It takes a client's signal.
    stand_in: Cell<Option<oneshot::Sender<Signal>>>,
    is_over: Cell<bool>,
}

impl Process {
    pub fn start(
        table: &Rc<Table>,
        caller: &Caller<'_>,
        request: Start,
        deadline: Option<Instant>,
    ) -> Result<Rc<Self>> {
        let Start { process: config, pty, tag, stdin, container } = request;
        let (role, output) = container::admit(table, caller.context, &config, container.as_ref())?;
        let launch = launch::plan(caller, &config, pty.is_some(), container)?;
        let failed =
            |error| Fault::new(Code::Internal, format!("cannot set up the process: {error}"));
        let (ends, input, sources) = match pty {
            Some(pty) => stdio::terminal(&caller.user, pty.size),
            None => stdio::pipes(&caller.user, stdin.unwrap_or(true)),
        }
        .map_err(failed)?;
        // gVisor has no descriptors of processes, so their ends are known by this signal.
        let exits = signal(SignalKind::child()).map_err(failed)?;
        let child =
            spawn(&launch, &caller.user, &ends).map_err(|error| explain(&error, &launch))?;
        let process = Rc::new(Self {
            pid: child.as_raw_pid().cast_unsigned(),
            tag: role.tag().or(tag),
            input,
            output: output.into(),
            deadline,
            child: Cell::new(Some(child)),
            signalled: Cell::new(false),
            reaped: Notify::new(),
            role,
            stand_in: Cell::new(None),
            is_over: Cell::new(false),
        });
        if role != Role::Ordinary {
            table.main.replace(Some(process.clone()));
        }
        table.add(process.clone(), config);
        let watch = process.clone().watch(table.clone(), exits, sources, launch.script);
        tokio::task::spawn_local(watch);
        Ok(process)
    }

    /// Reaches this process alone, as in envd: what it has put in the background goes on.
    pub async fn signal(&self, signal: Signal) -> Result<()> {
        let reaped = self.reaped.notified();
        if self.send(signal).map_err(|error| Fault::internal(&error))? && signal == Signal::KILL {
            let _ = timeout(KILL_TIMEOUT, reaped).await;
        }
        Ok(())
    }

    /// Kills it and what it has started, but for those that have left its process group.
    pub fn kill_group(&self) {
        let group = Pid::from_raw(self.pid.cast_signed());
        if let (Ok(true), Some(group)) = (self.send(Signal::KILL), group) {
            let _ = sys::kill_process_group(group, Signal::KILL);
        }
    }

    pub fn is_alive(&self) -> bool {
        !self.is_over.get()
    }

    /// Says whether the process was still there.
    fn send(&self, signal: Signal) -> io::Result<bool> {
        let Some(child) = self.child.get() else {
            return Ok(self.stand_in.take().is_some_and(|it| it.send(signal).is_ok()));
        };
        self.signalled.set(true);
        sys::kill_process(child, signal)?;
        Ok(true)
    }

    async fn watch(
        self: Rc<Self>,
        table: Rc<Table>,
        exits: Exits,
        mut sources: Sources,
        script: Option<Script>,
    ) {
        let status = self.run(exits, &mut sources).await;
        drop((self.child.take(), script));
        self.input.release();
        let mut end = describe(&status);
        let died_of = end.signal;
        let stopped = self.signalled.get() && died_of.is_some();
        if !stopped && (died_of == Some(libc::SIGKILL) || end.exit_code == 128 + libc::SIGKILL) {
            end.error = table.oom.blame(self.pid, end.exited).or(end.error);
        }
        if !stopped && self.role.survives(&end) {
            let (stand_in, signal) = oneshot::channel();
            self.stand_in.set(Some(stand_in));
            end = signal.await.map_or(end, |signal| ended_by(signal.as_raw()));
        }
        self.is_over.set(true);
        self.reaped.notify_waiters();
        table.retire(&self);
        if self.role != Role::Ordinary {
            // A process that is stuck in the kernel must not keep the container's end from its client.
            let _ = wire::blocking(end_processes).await;
        }

        if !stopped {
            self.linger(&mut sources).await;
        }
        sources.flush(|stream, bytes| self.output.push(stream, bytes));
        self.output.finish(end);

        // The rest of a pipeline that was stopped learns of it by its pipe closing, as in envd.
        // Any other writer is a daemon, which a closed pipe would kill.
        let group = Pid::from_raw(self.pid.cast_signed()).filter(|_| stopped);
        drop(self);
        if group.is_none_or(|group| sys::test_kill_process_group(group).is_err()) {
            sources.discard().await;
        }
    }

    /// Moves output until the process exits.
    async fn run(&self, mut exits: Exits, sources: &mut Sources) -> io::Result<WaitIdStatus> {
        let pump = async {
            while sources.is_open() {
                self.output.room().await;
                sources.read(|stream, bytes| self.output.push(stream, bytes)).await;
            }
            std::future::pending().await
        };
        let enforce = async {
            if let Some(deadline) = self.deadline {
                sleep_until(deadline).await;
                self.send(Signal::KILL)?;
            }
            std::future::pending().await
        };
        let exit = async {
            let child = WaitId::Pid(self.child.get().ok_or(ErrorKind::NotFound)?);
            loop {
                exits.recv().await;
                if let Some(status) =
                    sys::waitid(child.clone(), WaitIdOptions::EXITED | WaitIdOptions::NOHANG)?
                {
                    return Ok(status);
                }
            }
        };
        // The pump is last, because a process that writes without pause uses up the task's turn.
        tokio::select! {
            biased;
            status = exit => status,
            failed = enforce => failed,
            never = pump => never,
        }
    }

    /// Moves output until the pipes close or the grace is over. Waiting for a reader uses none.
    async fn linger(&self, sources: &mut Sources) {
        let (mut time, mut moved) = (GRACE, 0);
        while sources.is_open() && moved < GRACE_BYTES && !time.is_zero() {
            self.output.room().await;
            let began = Instant::now();
            let read = sources.read(|stream, bytes| self.output.push(stream, bytes));
            moved += timeout(time, read).await.unwrap_or(0);
            time = time.saturating_sub(began.elapsed());
        }
    }
}

fn explain(error: &SpawnError, launch: &Launch) -> Fault {
    let (program, cwd) = (launch.program.to_string_lossy(), launch.directory.to_string_lossy());
    Fault::invalid(match error {
        SpawnError::Directory(cause) if cause.kind() == ErrorKind::NotFound => {
            format!("cwd '{cwd}' does not exist")
        }
        SpawnError::Directory(cause) => format!("cannot enter cwd '{cwd}': {cause}"),
        SpawnError::Exec(cause) if cause.kind() == ErrorKind::NotFound => {
            format!("cannot run '{program}': it, or the interpreter it names, does not exist")
        }
        SpawnError::Exec(cause) if cause.kind() != ErrorKind::OutOfMemory => {
            format!("cannot run '{program}': {cause}")
        }
        _ => return Fault::internal(error),
    })
}

/// Describes how a process ended in the words of Go, which envd uses.
fn describe(status: &io::Result<WaitIdStatus>) -> End {
    let (code, status) = match status.as_ref().map(|it| (it.exit_status(), it.terminating_signal()))
    {
        Ok((Some(code), _)) => (Some(code), format!("exit status {code}")),
        Ok((None, signal)) => return ended_by(signal.unwrap_or_default()),
        Err(error) => (None, format!("cannot wait for the process: {error}")),
    };
    let error = (code != Some(0)).then(|| status.clone());
    End { signal: None, exit_code: code.unwrap_or(-1), exited: code.is_some(), status, error }
}

fn ended_by(signal: i32) -> End {
    let status = signal_status(signal);
    End { signal: Some(signal), exit_code: -1, exited: false, error: Some(status.clone()), status }
}
