//! The daemon as a process: calling it, and starting or ending one.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::protocol::{self, Request, Settings};

const POLL_EVERY: Duration = Duration::from_millis(5);

pub(crate) type Result<T, E = ServicesError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum ServicesError {
    #[error("cannot start the services daemon")]
    Start(#[source] io::Error),
    #[error("cannot reach the services daemon")]
    Unreachable(#[from] io::Error),
    #[error("the services daemon does not answer")]
    Silent,
    /// The daemon's own error, with its causes.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Firewall(#[from] aenv_net::EgressError),
}

/// Makes the command that runs [`run_daemon`](crate::run_daemon). The daemon is to read its
/// settings from its standard input, and to write a byte to its standard output once it is ready.
pub type Launcher = Box<dyn Fn() -> io::Result<Command> + Send + Sync>;

pub(crate) struct Process {
    settings: Settings,
    dir: File,
    launcher: Launcher,
}

impl std::fmt::Debug for Process {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Process").finish_non_exhaustive()
    }
}

impl Process {
    pub fn new(settings: Settings, launcher: Launcher) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(&settings.dir)?;
        Ok(Self { dir: File::open(&settings.dir)?, settings, launcher })
    }

    async fn connect(&self) -> io::Result<UnixStream> {
        UnixStream::connect(protocol::socket_in(&self.dir)).await
    }

    /// Sends `request`, and waits for the reply without a timeout.
    pub async fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let mut stream = self.connect().await?;
        protocol::send(&mut stream, &protocol::encode(request)).await?;
        let reply: Result<T, String> = protocol::receive(&mut stream).await?;
        reply.map_err(ServicesError::Refused)
    }

    /// Whether a daemon of this version and with these settings answers.
    pub async fn is_current(&self) -> bool {
        let digest = self.call::<String>(&Request::Digest).await;
        digest.is_ok_and(|digest| digest == self.settings.digest())
    }

    /// A daemon holds the lock on its directory for as long as it lives.
    pub fn has_ended(&self) -> bool {
        self.dir.try_lock().is_ok_and(|()| self.dir.unlock().is_ok())
    }

    /// Kills the daemon, if there is one, and waits until it has let go of its sockets.
    pub async fn kill(&self) {
        while !self.has_ended() {
            let peer = self.connect().await.and_then(|stream| stream.peer_cred());
            if let Some(pid) = peer.ok().and_then(|peer| Pid::from_raw(peer.pid()?)) {
                let _ = pidfd_open(pid, PidfdFlags::empty())
                    .and_then(|process| pidfd_send_signal(process, Signal::KILL));
            }
            tokio::time::sleep(POLL_EVERY).await;
        }
    }

    /// Starts a daemon in place of any other, and returns its process id.
    pub async fn replace(&self) -> io::Result<u32> {
        self.kill().await;
        let mut command = tokio::process::Command::from((self.launcher)()?);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (pid, pipes) = (child.id(), child.stdin.take().zip(child.stdout.take()));
        tokio::spawn(async move { child.wait().await });
        let failed = || io::Error::other("it ended as it started; its log says why");
        let (pid, (mut input, mut output)) = pid.zip(pipes).ok_or_else(failed)?;
        input.write_all(&protocol::encode(&self.settings)).await?;
        drop(input);
        output.read_u8().await.map_err(|_| failed())?;
        Ok(pid)
    }
}
