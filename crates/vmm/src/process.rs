//! A VMM's process, whether this server started it or an earlier one did.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aenv_types::{Machine, Platform};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use tokio::io::unix::AsyncFd;
use tokio::net::unix::pipe;
use tokio::sync::watch;

use crate::ending::Evidence;
use crate::jail::{CONSOLE, Jail, NOTE, RECORD, Record};
use crate::{AdoptError, CallError, Cause, Console, Ending, JailId, Meter, StartError, qemu};

const PID: &str = "pid";
const STARTED: &str = "started";
/// The output ends with the process, unless that had ended before we began to read.
const LAST_OUTPUT_LIMIT: Duration = Duration::from_millis(500);

/// A VMM's process. Dropping it kills the process. Its jail is removed once it has gone.
#[derive(Debug)]
pub struct Process {
    pid: u32,
    pub(crate) handle: Arc<OwnedFd>,
    console: Console,
    ending: watch::Receiver<Option<Ending>>,
    /// The size that its limits were set for at its start.
    pub(crate) machine: Machine,
    pub(crate) jail: Arc<Jail>,
    /// A copy of our connection to QEMU's monitor, whose last event says who asked for the end.
    pub(crate) monitor: Arc<OnceLock<OwnedFd>>,
    pub(crate) meter: Meter,
}

impl Process {
    pub(crate) fn watch(
        pid: u32,
        handle: OwnedFd,
        jail: Jail,
        machine: Machine,
    ) -> io::Result<Self> {
        jail.set_occupied(true);
        let output = pipe::OpenOptions::new().open_receiver(jail.dir.join(CONSOLE));
        let output = output.inspect_err(|_| kill(&handle))?;
        let (console, fill) = Console::of(output);
        let (report, ending) = watch::channel(None);
        let (handle, jail, monitor) = (Arc::new(handle), Arc::new(jail), Arc::default());
        let watched = (Arc::clone(&handle), Arc::clone(&jail), Arc::clone(&monitor));
        let (printed, fill) = (console.clone(), tokio::spawn(fill));
        tokio::spawn(async move {
            let (handle, jail, monitor): (_, _, Arc<OnceLock<_>>) = watched;
            let mut evidence = wait(&handle, &printed).await;
            let fill = tokio_util::task::AbortOnDropHandle::new(fill);
            let _ = tokio::time::timeout(LAST_OUTPUT_LIMIT, fill).await;
            evidence.by_guest = monitor.get().and_then(qemu::guest_asked_to_end);
            evidence.is_kernel = jail.holds_kernel;
            let clear = tokio::task::spawn_blocking(move || {
                let for_memory = jail.cgroup().map(|it| (it.had_oom_kill(), it.has_been_full()));
                jail.remove_cgroup();
                jail.set_occupied(false);
                for_memory
            });
            (evidence.killed_for_memory, evidence.was_full) =
                clear.await.ok().flatten().unwrap_or_default();
            report.send_replace(Some(Ending::of(&evidence, &printed)));
        });
        Ok(Self { pid, handle, console, ending, machine, jail, monitor, meter: Meter::of(pid) })
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub fn meter(&self) -> &Meter {
        &self.meter
    }

    pub fn jail_id(&self) -> &JailId {
        &self.jail.id
    }

    /// Keeps `note` for a later server, out of the VMM's reach, in place of the one before.
    pub fn note(&self, note: &[u8]) -> io::Result<()> {
        self.jail.keep(NOTE, note)
    }

    /// Writes the [`Record`] by which a later server adopts the VMM.
    pub(crate) fn record(
        &self,
        platform: Platform,
        memory_address: Option<u64>,
        changes: Option<PathBuf>,
    ) -> io::Result<()> {
        let (machine, root) = (self.machine, self.jail.root.clone());
        let record = Record { platform, machine, root, memory_address, changes };
        self.jail.keep(RECORD, &serde_json::to_vec(&record)?)
    }

    pub fn network_namespace(&self) -> io::Result<OwnedFd> {
        let namespace = File::open(format!("/proc/{}/ns/net", self.pid))?;
        // Asked afterwards, this proves that the number was still the VMM's.
        is_running(&self.handle).then(|| namespace.into()).ok_or(io::ErrorKind::NotFound.into())
    }

    /// Sets its limits for a guest of another size than it was spawned for.
    pub(crate) fn fit(&self, machine: Machine) -> io::Result<()> {
        let cgroups = self.jail.context.cgroups.as_ref().filter(|_| machine != self.machine);
        cgroups.map_or(Ok(()), |it| it.limit(&it.group(self.jail.id.as_str()), machine, false))
    }

    pub fn console(&self) -> &Console {
        &self.console
    }

    pub fn kill(&self) {
        kill(&self.handle);
    }

    /// Returns a closure that stops the process with a signal, or with `false` lets it go on.
    pub fn holder(&self) -> impl Fn(bool) + Send + Sync + use<> {
        let handle = Arc::clone(&self.handle);
        move |held| {
            let signal = if held { Signal::STOP } else { Signal::CONT };
            // It fails only if the process has gone.
            let _ = rustix::process::pidfd_send_signal(&handle, signal);
        }
    }

    /// Returns a closure that kills the process, and does not borrow it.
    pub fn killer(&self) -> impl FnOnce() + Send + use<> {
        let handle = Arc::clone(&self.handle);
        move || kill(&handle)
    }

    /// Waits for the process to end, and says why it did.
    pub async fn ended(&self) -> Ending {
        let mut ending = self.ending.clone();
        let ending = ending.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        ending.unwrap_or_else(|| Ending { cause: Cause::VmmDied, detail: "unknown status".into() })
    }

    pub fn has_ended(&self) -> bool {
        self.ending.borrow().is_some()
    }

    /// A VMM that cannot go on says why on its console and hangs up, so prefer what it said.
    async fn ending_behind(&self, error: &CallError) -> Option<Ending> {
        let CallError::Connection(_) = error else { return None };
        tokio::time::timeout(Duration::from_secs(5), self.ended()).await.ok()
    }

    pub(crate) async fn explain<T>(&self, called: Result<T, CallError>) -> Result<T, StartError> {
        let error = match called {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        let ending = self.ending_behind(&error).await;
        Err(ending.map_or(error.into(), |end| StartError::Ended(end.detail)))
    }

    pub(crate) async fn or_ended<T>(&self, asked: Result<T, CallError>) -> Result<T, AdoptError> {
        let error = match asked {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        Err(self.ending_behind(&error).await.map_or(error.into(), AdoptError::Ended))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if !self.jail.context.spares(&self.jail.id) {
            self.kill();
        }
    }
}

/// Notes the process by its number and its time of birth, as the number may come round again.
pub(crate) fn note_process(jail: &Jail, pid: u32) -> io::Result<()> {
    jail.keep(STARTED, started(pid).unwrap_or_default().as_bytes())?;
    jail.keep(PID, pid.to_string().as_bytes())
}

fn started(pid: u32) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(") ")?.1.split(' ').nth(19)?.to_owned())
}

pub(crate) fn find_process(dir: &Path) -> Option<(u32, OwnedFd)> {
    let Ok(pid) = fs::read_to_string(dir.join(PID)) else { return find_by_console(dir) };
    let pid = pid.parse().ok()?;
    let handle = open(pid).ok()?;
    (started(pid)? == fs::read_to_string(dir.join(STARTED)).ok()?).then_some((pid, handle))
}

/// Finds a VMM by its console, for a server that died between starting a VMM and noting it.
fn find_by_console(dir: &Path) -> Option<(u32, OwnedFd)> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let console = identity(&dir.join(CONSOLE))?;
    fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
        let pid = process.file_name().to_str()?.parse().ok()?;
        let (handle, output) = (open(pid).ok()?, process.path().join("fd/2"));
        // The name first: another program's output may be on a filesystem that hangs.
        let is_ours = fs::read_link(&output).ok()?.ends_with(CONSOLE);
        (is_ours && identity(&output)? == console).then_some((pid, handle))
    })
}

pub(crate) fn open(pid: u32) -> io::Result<OwnedFd> {
    let pid = Pid::from_raw(pid.cast_signed()).ok_or(io::ErrorKind::NotFound)?;
    Ok(rustix::process::pidfd_open(pid, PidfdFlags::empty())?)
}

pub(crate) fn is_running(handle: &OwnedFd) -> bool {
    let mut ended = [PollFd::new(handle, PollFlags::IN)];
    rustix::event::poll(&mut ended, Some(&Timespec::default())) != Ok(1)
}

pub(crate) fn kill(handle: &OwnedFd) {
    // It fails only if the process has already gone.
    let _ = rustix::process::pidfd_send_signal(handle, Signal::KILL);
}

async fn wait(handle: &OwnedFd, console: &Console) -> Evidence {
    let mut exit = std::pin::pin!(exit_of(handle));
    tokio::select! {
        biased;
        status = &mut exit => Evidence { status, ..Evidence::default() },
        true = console.halts() => {
            kill(handle);
            Evidence { status: exit.await, halted: true, ..Evidence::default() }
        }
    }
}

/// Waits for a process to end, and reaps it if it is our child.
pub(crate) async fn exit_of(handle: &OwnedFd) -> Option<ExitStatus> {
    // SAFETY: the descriptor is borrowed, so it stays open and the same for as long as this lives.
    let watched = unsafe { AsyncFd::register(handle.as_fd()) };
    if watched.is_err() || watched.ok()?.readable().await.is_err() {
        // A VMM that cannot be watched must not run on while it is taken for dead.
        kill(handle);
    }
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
    let status = rustix::process::waitid(WaitId::PidFd(handle.as_fd()), options).ok()??;
    let raw = status.exit_status().map(|code| code << 8).or(status.terminating_signal())?;
    Some(ExitStatus::from_raw(raw))
}
