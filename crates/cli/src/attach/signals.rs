//! Passing signals on to a command, and a signal as an exit code.

use std::io;
use std::time::Duration;

use aenv_client::{Command, ProcessHandle, Sandbox};
use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};

/// How long leaving waits for a sandbox that may not be answering.
const PATIENCE: Duration = Duration::from_secs(5);

pub fn exit_code(signal: Signal) -> u8 {
    u8::try_from(128 + signal.as_raw()).unwrap_or(super::OWN_FAILURE)
}

#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub sandbox: &'a Sandbox,
    pub process: &'a ProcessHandle,
}

impl Target<'_> {
    /// Signals the whole process group, as a terminal does. In an image without a shell, only
    /// the process itself is ended.
    async fn send(self, signal: Signal) {
        let script = format!("kill -{} -{}", signal.as_raw(), self.process.pid());
        let kill = Command { user: Some("0".into()), ..Command::new("/bin/bash", ["-c", &script]) };
        let sent = async { self.sandbox.start(&kill).await?.wait().await };
        if !sent.await.is_ok_and(|output| output.code == 0) {
            let sent = if signal == Signal::KILL {
                aenv_client::Signal::KILL
            } else {
                aenv_client::Signal::TERM
            };
            let _ = self.process.signal(sent).await;
        }
    }

    pub async fn abandon(self, signal: Signal) {
        let _ = tokio::time::timeout(PATIENCE, self.send(signal)).await;
    }
}

/// Catches SIGINT, SIGTERM, SIGHUP and SIGQUIT, so that they do not end this process.
pub struct Signals {
    streams: [unix::Signal; 4],
    first: Option<Signal>,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let streams = [
            unix::signal(SignalKind::interrupt())?,
            unix::signal(SignalKind::terminate())?,
            unix::signal(SignalKind::hangup())?,
            unix::signal(SignalKind::quit())?,
        ];
        Ok(Self { streams, first: None })
    }

    async fn next(&mut self) -> Signal {
        let [interrupt, terminate, hangup, quit] = &mut self.streams;
        tokio::select! {
            _ = interrupt.recv() => Signal::INT,
            _ = terminate.recv() => Signal::TERM,
            _ = hangup.recv() => Signal::HUP,
            _ = quit.recv() => Signal::QUIT,
        }
    }

    async fn first(&mut self) -> Signal {
        let first = match self.first {
            Some(first) => first,
            None => self.next().await,
        };
        *self.first.insert(first)
    }

    /// Waits for a second signal, and keeps the first for [`Self::forward`].
    pub async fn insistent(&mut self) -> Signal {
        self.first().await;
        self.next().await
    }

    /// Passes the first signal on. Returns when it is time to leave, as at a second one, with
    /// the signal that says so and the one to end the command with.
    pub async fn forward(&mut self, target: Target<'_>, tty: bool) -> (Signal, Signal) {
        let first = self.first().await;
        // An interactive shell ignores SIGTERM, and ends when its terminal goes away.
        if first == Signal::HUP || (tty && first == Signal::TERM) {
            return (first, Signal::HUP);
        }
        let send = async {
            target.send(first).await;
            std::future::pending().await
        };
        tokio::select! {
            second = self.next() => (second, Signal::KILL),
            never = send => never,
        }
    }
}
