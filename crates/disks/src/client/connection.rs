//! Connections to the daemon, each carrying one call at a time.

use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::{DisksError, Result};
use crate::protocol::{Greeting, Reply, Request, VERSION, encode};
use crate::run_dir::RunDir;
use crate::storage::Answer;

/// Each idle connection keeps a thread of the daemon.
const MAX_IDLE: usize = 32;

#[derive(Debug)]
pub(super) struct Connection(BufReader<UnixStream>);

impl Connection {
    async fn open(dir: &RunDir, run_dir: &Path) -> Result<Self> {
        let failed = |source| DisksError::Connect { run_dir: run_dir.to_owned(), source };
        let stream = UnixStream::connect(dir.socket()).await.map_err(failed)?;
        let mut connection = Self(BufReader::new(stream));
        match connection.receive().await.map_err(failed)? {
            Greeting { version: VERSION } => Ok(connection),
            Greeting { version } => Err(DisksError::Version { daemon: version, client: VERSION }),
        }
    }

    /// Makes one call. The outer error breaks the connection, and the inner one is the daemon's.
    pub(super) async fn call(&mut self, request: &Request) -> Result<Result<Reply>> {
        self.0.write_all(&encode(request)).await.map_err(DisksError::Lost)?;
        let mut reply = self.receive().await.map_err(DisksError::Lost)?;
        if let Reply::Storage(Answer::Bytes { length, bytes }) = &mut reply {
            bytes.resize(*length, 0);
            self.0.read_exact(bytes).await.map_err(DisksError::Lost)?;
        }
        Ok(match reply {
            Reply::Failed(message) => Err(DisksError::Failed(message)),
            Reply::Faulted { fault, blob, message } => {
                Err(DisksError::Store { fault, blob, message })
            }
            reply => Ok(reply),
        })
    }

    async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = Vec::new();
        if self.0.read_until(b'\n', &mut line).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(serde_json::from_slice(&line)?)
    }
}

#[derive(Debug)]
pub(super) struct Pool {
    run_dir: PathBuf,
    dir: RunDir,
    idle: Mutex<Vec<Connection>>,
    /// Carries no calls, so it is readable only once the daemon has gone.
    lifeline: UnixStream,
}

impl Pool {
    pub(super) async fn connect(run_dir: &Path) -> Result<Self> {
        let dir = RunDir::open(run_dir)
            .map_err(|source| DisksError::Connect { run_dir: run_dir.to_owned(), source })?;
        let lifeline = Connection::open(&dir, run_dir).await?.0.into_inner();
        Ok(Self { run_dir: run_dir.to_owned(), dir, idle: Mutex::default(), lifeline })
    }

    pub(super) fn file(&self, name: &str) -> PathBuf {
        self.dir.mount_point().join(name)
    }

    /// Makes one call. Cancelling it closes its connection, so no other call gets the reply.
    pub(super) async fn call(&self, request: &Request) -> Result<Reply> {
        let mut connection = self.take().await?;
        let reply = connection.call(request).await?;
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE {
            idle.push(connection);
        }
        reply
    }

    pub(super) async fn take(&self) -> Result<Connection> {
        let idle = self.idle.lock().pop();
        match idle {
            Some(connection) => Ok(connection),
            None => Connection::open(&self.dir, &self.run_dir).await,
        }
    }

    pub(super) fn pid(&self) -> Option<u32> {
        self.lifeline.peer_cred().ok()?.pid()?.try_into().ok().filter(|pid| *pid != 0)
    }

    /// Whether tokio has seen the daemon go. This costs no system call while the daemon lives.
    pub(super) fn is_closed(&self) -> bool {
        !self.lifeline.try_read(&mut [0]).is_err_and(|e| e.kind() == io::ErrorKind::WouldBlock)
    }

    pub(super) async fn closed(&self) {
        while self.lifeline.readable().await.is_ok() && !self.is_closed() {}
    }
}
