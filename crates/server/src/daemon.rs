//! The disk daemon as a process of its own, which outlives a server and is replaced if it dies.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use aenv_cli::data_dir::DataDir;
use aenv_cli::failure::{hinted, maybe_hinted};
use aenv_disks::{DaemonError, Disks, DisksError, Replacer};
use aenv_types::{MIB, causes};
use aenv_vmm::Jails;
use anyhow::{Context, Result, bail};
use tokio::io::AsyncReadExt;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::log::Args as Logging;
use crate::storage;

/// How long to wait for a daemon that is starting, ending, or held up by a shared store.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);
const EXIT_LIMIT: Duration = Duration::from_secs(5);
const LOOK_EVERY: Duration = Duration::from_millis(5);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// A longer log is emptied when a daemon starts.
const MOST_LOG_BYTES: u64 = MIB;

/// The daemon's own `main`.
pub fn run(log: &Logging, data_dir: &DataDir) -> Result<()> {
    rustix::process::setsid().context("cannot leave the server's session")?;
    log.start(tracing::Level::INFO)?;
    let config = storage::daemon_config(data_dir)?;
    aenv_disks::run_daemon(&config, announce_ready).map_err(|error| {
        let hint = if let DaemonError::Store(error) = &error { error.hint() } else { None };
        maybe_hinted(causes(&error), hint)
    })
}

/// Tells the server that started this daemon. If that has died, the next one finds the socket.
pub fn announce_ready() {
    let _ = std::io::Write::write_all(&mut std::io::stdout(), b"ready\n");
}

/// The server's handle on the disk daemon. Dropping it leaves the daemon running.
#[derive(Debug)]
pub struct Daemon {
    pub disks: Disks,
    /// An earlier server started it, so guests may be using it.
    pub inherited: bool,
    /// An earlier instance gave the daemon other settings than this one has.
    pub outdated: bool,
    watching: DropGuard,
    watcher: JoinHandle<()>,
}

impl Daemon {
    /// Takes over the one that an earlier server left, or starts one. `jails` gives it its
    /// control group.
    pub async fn start(
        data_dir: &DataDir,
        logging: &Logging,
        jails: Option<Jails>,
    ) -> Result<Self> {
        let (config, mut inherited) = (storage::daemon_config(data_dir)?, true);
        let take_over = async {
            loop {
                let connected = async {
                    let (disks, replacer) = Disks::connect_replaceable(&data_dir.run()).await?;
                    Ok((disks.take_over(&config).await?, disks, replacer))
                };
                match connected.await {
                    Ok(connected) => return Ok(connected),
                    Err(error @ DisksError::Version { .. }) => {
                        let hint = "run the aenv that started it, and stop that with SIGTERM";
                        return Err(hinted(error.to_string(), hint));
                    }
                    Err(_) => inherited &= !spawn(data_dir, logging).await?,
                }
            }
        };
        let silent = || format!("the disk daemon does not answer; see {}", log(data_dir).display());
        let (current, disks, replacer) =
            timeout(ANSWER_LIMIT, take_over).await.with_context(silent)??;
        give_cgroup(&disks, jails.clone()).await;
        if inherited && current && config.shared.is_some() {
            disks.pass_variables().await.context("cannot give the disk daemon the store's keys")?;
        }

        let stopping = CancellationToken::new();
        let (dir, stop) = (data_dir.clone(), stopping.clone());
        let watch = watch(dir, logging.clone(), disks.clone(), replacer, jails, stop);
        let (watching, watcher) = (stopping.drop_guard(), tokio::spawn(watch));
        let daemon = Self { disks, inherited, outdated: inherited && !current, watching, watcher };
        if !daemon.outdated
            && let Err(error) = storage::remember_store(data_dir)
        {
            return daemon.abandon().await.and(Err(error));
        }
        Ok(daemon)
    }

    /// Cleans up after a failed start: stops the daemon, unless an earlier instance left it.
    pub async fn abandon(self) -> Result<()> {
        if self.inherited { Ok(()) } else { self.stop().await }
    }

    pub async fn stop(self) -> Result<()> {
        drop(self.watching);
        self.watcher.await?;
        let (pid, ended) = (self.disks.pid(), self.disks.shutdown().await);
        if timeout(EXIT_LIMIT, self.disks.closed()).await.is_err() {
            ended.context("cannot end the disk daemon")?;
        }
        // It may not be our child, and its control group can go only after it.
        let began = Instant::now();
        while pid.is_some_and(runs) && began.elapsed() < EXIT_LIMIT {
            sleep(LOOK_EVERY).await;
        }
        Ok(())
    }
}

/// Whether any thread of the process is left. The first may be dead while others are still ending.
fn runs(pid: u32) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.any(|thread| {
        let stat = fs::read_to_string(thread.path().join("stat")).unwrap_or_default();
        stat.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with('Z'))
    })
}

/// Starts a daemon whenever the last has died. The guests that it served notice by themselves.
async fn watch(
    data_dir: DataDir,
    logging: Logging,
    disks: Disks,
    replacer: Replacer,
    jails: Option<Jails>,
    stopping: CancellationToken,
) {
    while stopping.run_until_cancelled(disks.closed()).await.is_some() {
        tracing::error!("the disk daemon has died; see {}", log(&data_dir).display());
        let replace = async {
            while !stopping.is_cancelled() && replacer.reconnect().await.is_err() {
                if spawn(&data_dir, &logging).await? {
                    replacer.reconnect().await?;
                    break;
                }
            }
            anyhow::Ok(())
        };
        match replace.await {
            Ok(()) => give_cgroup(&disks, jails.clone()).await,
            Err(error) => {
                tracing::error!("{error:#}");
                stopping.run_until_cancelled(sleep(REST_AFTER_FAILURE)).await;
            }
        }
    }
}

async fn give_cgroup(disks: &Disks, jails: Option<Jails>) {
    let Some((pid, jails)) = disks.pid().zip(jails) else { return };
    if let Ok(Err(error)) = tokio::task::spawn_blocking(move || jails.shelter(pid)).await {
        tracing::warn!("cannot give the disk daemon a control group: {error}");
    }
}

fn log(data_dir: &DataDir) -> PathBuf {
    data_dir.run().join("disks.log")
}

/// This very program, even if an upgrade has put another in its place.
pub fn program() -> PathBuf {
    std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or("/proc/self/exe".into())
}

/// The command that runs this program as the daemon `name`, which logs to `log`.
pub fn command(
    name: &str,
    data_dir: &DataDir,
    logging: &Logging,
    log: &Path,
) -> std::io::Result<std::process::Command> {
    let output = File::options().create(true).append(true).open(log)?;
    if output.metadata()?.len() > MOST_LOG_BYTES {
        output.set_len(0)?;
    }
    let mut command = std::process::Command::new(program());
    command.arg0("aenv").arg(name).arg("--data-dir").arg(data_dir.path()).args(logging.flags());
    command.current_dir("/").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(output);
    Ok(command)
}

/// Starts a daemon. Returns false if there is another, which is still starting or has yet to end.
async fn spawn(data_dir: &DataDir, logging: &Logging) -> Result<bool> {
    let log = log(data_dir);
    let command = command("disk-daemon", data_dir, logging, &log)?;
    let earlier = usize::try_from(fs::metadata(&log)?.len())?;
    let process = tokio::process::Command::from(command).spawn();
    let mut process = process.context("cannot start the disk daemon")?;
    let ready = process.stdout.as_mut().context("the disk daemon has no output")?.read_u8().await;
    if ready.is_ok() {
        tokio::spawn(async move { process.wait().await });
        return Ok(true);
    }
    process.wait().await?;
    let why = last_error(&log, earlier)?;
    if !why.contains(&DaemonError::AlreadyRunning(data_dir.run()).to_string()) {
        bail!("the disk daemon did not start: {why}");
    }
    sleep(10 * LOOK_EVERY).await;
    Ok(false)
}

fn last_error(log: &Path, from: usize) -> Result<String> {
    let log = fs::read(log)?;
    let log = String::from_utf8_lossy(log.get(from..).unwrap_or_default());
    let why =
        log.rsplit_once("\nerror: ").map_or(log.trim_start_matches("error: "), |(_, why)| why);
    Ok(why.trim().to_owned())
}
