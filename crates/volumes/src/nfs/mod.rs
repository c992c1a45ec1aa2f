//! NFS version 3 (RFC 1813) for one guest.
//!
//! A guest's calls are answered one at a time, from two buffers of a fixed size, so it can hold
//! neither much memory nor many threads. Nothing that it relies on lives only in this process.

mod attributes;
mod caller;
mod directories;
mod files;
mod handle;
mod replies;
mod restore;
mod rpc;
#[cfg(test)]
mod tests;
mod waiting;
mod xdr;

use std::io;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use aenv_types::disturbance::Disturbance;
use aenv_types::{SandboxId, Time, VolumeId};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use self::caller::Caller;
use self::handle::Object;
pub(crate) use self::handle::{check_handles, inode_name, open_inode};
use self::replies::Replies;
use self::restore::Restore;
pub use self::waiting::Starved;
use self::waiting::Waiting;
use self::xdr::{Reader, Writer};
use crate::{Volume, VolumeError, Volumes};

/// The most that one call reads or writes.
const MOST_DATA: u32 = 512 << 10;
/// Linux uses one connection for all its mounts, and another while it mounts.
const MOST_CONNECTIONS: usize = 4;
/// The guest's kernel calls from a lower port, and a program that is merely misdirected does not.
/// Any user of a guest may bind one, so this does not keep those users apart.
const FIRST_OPEN_PORT: u16 = 1024;

/// A failure is told to the guest as the status nearest to its errno.
type Result<T, E = io::Error> = std::result::Result<T, E>;

/// One guest's NFS server, which serves until it is dropped.
#[derive(Debug)]
pub struct Server {
    restore: Arc<Restore>,
    waiting: Arc<Waiting>,
    _accepting: AbortOnDropHandle<()>,
}

impl Server {
    /// Says that the guest has dropped what it had cached before its restore.
    pub fn trust_cache(&self) {
        self.restore.finish();
    }

    /// Returns `Some` once the guest's writes have waited too long for room on the host's disk.
    pub fn starved(&self) -> Option<Starved> {
        self.waiting.starved()
    }

    pub fn disturbances(&self, since: Time) -> Vec<Disturbance> {
        self.waiting.disturbances(since)
    }
}

/// The volumes that one guest can reach, and the state that its connections share.
struct Service {
    volumes: Vec<Volume>,
    /// When it changes, a guest sends again what it has not had committed. The host's page cache
    /// outlives this process, so only a reboot changes it.
    write_verifier: [u8; 8],
    restore: Arc<Restore>,
    waiting: Arc<Waiting>,
    replies: Mutex<Replies>,
}

/// What a procedure works with. It writes what follows the status in a successful reply.
struct Call<'a> {
    service: &'a Service,
    caller: Caller,
    arguments: Reader<'a>,
    reply: &'a mut Writer,
}

impl<'a> Call<'a> {
    /// Opens the file handle that comes next in the arguments.
    fn object(&mut self) -> Result<Object<'a>> {
        self.service.open(self.arguments.bytes()?)
    }
}

impl Volumes {
    /// Serves the volumes `ids`, and no others, to whoever connects. Needs a runtime's context.
    ///
    /// For a restored guest, `cached_as_of` is the time of its capture. It can then write to a file
    /// that has changed since only after [`Server::trust_cache`].
    pub fn serve(
        &self,
        listener: TcpListener,
        sandbox: &SandboxId,
        ids: &[VolumeId],
        cached_as_of: Option<Time>,
    ) -> Result<Server, VolumeError> {
        let service = Arc::new(Service::new(self, sandbox, ids, cached_as_of)?);
        let (restore, waiting) = (service.restore.clone(), service.waiting.clone());
        let _accepting = AbortOnDropHandle::new(tokio::spawn(accept(listener, service)));
        Ok(Server { restore, waiting, _accepting })
    }
}

impl Service {
    fn new(
        all: &Volumes,
        sandbox: &SandboxId,
        ids: &[VolumeId],
        cached_as_of: Option<Time>,
    ) -> Result<Self, VolumeError> {
        let volumes = ids.iter().map(|id| all.volume(id)).collect::<Result<_, _>>()?;
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").map_err(VolumeError::Serve)?;
        let boot = Sha256::digest(boot);
        let replies = Replies::open(&all.replies(sandbox)).map_err(VolumeError::Serve)?;
        Ok(Self {
            volumes,
            write_verifier: std::array::from_fn(|at| boot[at]),
            restore: Restore::new(cached_as_of).into(),
            waiting: Arc::default(),
            replies: Mutex::new(replies),
        })
    }
}

async fn accept(listener: TcpListener, service: Arc<Service>) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if connections.len() < MOST_CONNECTIONS => match accepted {
                Ok((stream, peer)) if peer.port() < FIRST_OPEN_PORT => {
                    connections.spawn(serve_connection(stream, Arc::clone(&service)));
                }
                Ok(_) => {}
                // Out of descriptors, as a rule. Trying again at once would only spin.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            },
            Some(ended) = connections.join_next() => {
                if let Ok(Err(error)) = ended {
                    tracing::debug!(%error, "a guest's connection to its volumes ended");
                }
            }
        }
    }
}

/// Wakes the thread that is blocked on the stream.
struct HangUp(Arc<TcpStream>);

impl Drop for HangUp {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// Serves on a new thread and never one of a pool, because it takes on the guest's user ids.
async fn serve_connection(stream: tokio::net::TcpStream, service: Arc<Service>) -> Result<()> {
    let stream = Arc::new(stream.into_std()?);
    stream.set_nonblocking(false)?;
    let _hang_up = HangUp(Arc::clone(&stream));
    let (finished, outcome) = oneshot::channel();
    std::thread::Builder::new().name("nfs".into()).spawn(move || {
        let served = caller::clear_umask().and_then(|()| rpc::converse(&*stream, &service));
        let _ = finished.send(served);
    })?;
    outcome.await.map_err(io::Error::other)?
}
