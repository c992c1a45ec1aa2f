//! A VMM's process: how it starts in its namespace, and how it ends.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, Signal};
use rustix::thread::LinkNameSpaceType;
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::sync::watch;

use crate::jail::Jail;
use crate::{CallError, Console, StartError};

/// Dropping it kills the process. Its jail is removed once it has gone.
#[derive(Debug)]
pub struct Process {
    pid: u32,
    handle: OwnedFd,
    console: Console,
    status: watch::Receiver<Option<ExitStatus>>,
    pub(crate) jail: Arc<Jail>,
}

impl Process {
    /// Runs `command` in `namespace`. `prepare` runs first, on the thread whose namespaces the
    /// process inherits.
    pub(crate) async fn spawn(
        mut command: Command,
        jail: Jail,
        namespace: BorrowedFd<'_>,
        prepare: impl FnOnce() -> io::Result<()> + Send + 'static,
    ) -> Result<Self, StartError> {
        let program = command.as_std().get_program().into();
        let (output, input) = io::pipe().map_err(StartError::Jail)?;
        command
            .current_dir(&jail.root)
            .env_clear()
            .stdout(input.try_clone().map_err(StartError::Jail)?)
            .stderr(input)
            // Out of reach of the terminal's Ctrl-C, which must pause sandboxes, not kill them.
            .process_group(0)
            .kill_on_drop(true);
        let namespace = namespace.try_clone_to_owned().map_err(StartError::Jail)?;
        let child = spawn_from_own_thread(command, namespace, prepare).await;
        child
            .and_then(|child| Self::watch(child, output.into(), jail))
            .map_err(|source| StartError::Spawn { program, source })
    }

    fn watch(mut child: Child, output: OwnedFd, jail: Jail) -> io::Result<Self> {
        let pid = child.id().ok_or(io::ErrorKind::NotFound)?;
        jail.record(pid)?;
        let raw_pid = Pid::from_raw(pid.cast_signed()).ok_or(io::ErrorKind::NotFound)?;
        let handle = rustix::process::pidfd_open(raw_pid, PidfdFlags::empty())?;
        let (console, fill) = Console::of(pipe::Receiver::from_owned_fd(output)?);
        let (report, status) = watch::channel(None);
        let jail = Arc::new(jail);
        let held = Arc::clone(&jail);
        tokio::spawn(async move {
            let (ended, ()) = tokio::join!(child.wait(), fill);
            drop(held);
            report.send_replace(ended.ok());
        });
        Ok(Self { pid, handle, console, status, jail })
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub(crate) fn handle(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }

    pub fn console(&self) -> &Console {
        &self.console
    }

    pub fn kill(&self) {
        // It fails only if the process has already gone.
        let _ = rustix::process::pidfd_send_signal(&self.handle, Signal::KILL);
    }

    /// Waits for the end, and describes it with the last of the output.
    pub async fn ended(&self) -> String {
        let status = self.status.clone().wait_for(Option::is_some).await.ok().and_then(|s| *s);
        let status = status.map_or("unknown status".to_owned(), |status| status.to_string());
        match self.console.last_lines(12).join(" | ") {
            output if output.is_empty() => status,
            output => format!("{status}; last output: {output}"),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.status.borrow().is_some()
    }

    /// Whether it has ended because its guest reset the machine, and not by a fault of its own.
    pub fn ended_cleanly(&self) -> bool {
        self.status.borrow().is_some_and(|status| status.success())
    }

    /// A VMM that cannot start says why on its console and hangs up, so prefer what it said.
    pub(crate) async fn explain(&self, error: CallError) -> StartError {
        if let CallError::Connection(_) = error
            && let Ok(end) = tokio::time::timeout(Duration::from_secs(5), self.ended()).await
        {
            return StartError::Ended(end);
        }
        error.into()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Entering namespaces on a thread that then ends needs no hook between fork and exec, so the
/// standard library uses `posix_spawn` and does not copy the server's page tables.
async fn spawn_from_own_thread(
    mut command: Command,
    namespace: OwnedFd,
    prepare: impl FnOnce() -> io::Result<()> + Send + 'static,
) -> io::Result<Child> {
    let runtime = tokio::runtime::Handle::current();
    let (sender, receiver) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().name("spawn-vmm".into()).spawn(move || {
        let _context = runtime.enter();
        let kind = Some(LinkNameSpaceType::Network);
        let child = rustix::thread::move_into_link_name_space(namespace.as_fd(), kind)
            .map_err(io::Error::from)
            .and_then(|()| prepare())
            .and_then(|()| command.spawn());
        // If nobody waits any more, the child is dropped, which kills it.
        let _ = sender.send(child);
    })?;
    receiver.await.map_err(io::Error::other)?
}
