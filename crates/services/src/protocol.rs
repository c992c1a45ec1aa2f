//! What the server and the daemon say. Each connection carries one request and its reply, as JSON.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use aenv_net::ServiceConfig;
use aenv_types::network::Egress;
use aenv_types::{SandboxId, Team, Time, VolumeId};
use aenv_volumes::Location;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

/// Change it with any message. A server replaces a daemon of another version, which breaks the
/// connections that the daemon carries.
const VERSION: u32 = 1;

/// A daemon reads these from its standard input, and keeps them for life.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// The directory of the daemon's socket. Only root may enter it, since requests hold secrets.
    pub dir: PathBuf,
    pub network: ServiceConfig,
    pub volumes: Location,
}

impl Settings {
    /// A hash that is equal for two daemons of the same version and settings.
    pub(crate) fn digest(&self) -> String {
        hex::encode(Sha256::digest(encode(&(VERSION, self))))
    }
}

/// A name for the socket in `dir` that fits in `sun_path`, however long the directory's own is.
pub(crate) fn socket_in(dir: &File) -> PathBuf {
    format!("/proc/self/fd/{}/socket", dir.as_raw_fd()).into()
}

/// The inode number of a link's namespace. No other has it while either process holds that open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LinkId(pub(crate) u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeAccess {
    /// The team whose quota the guest's writes count against.
    pub team: Option<Team>,
    pub sandbox: SandboxId,
    pub volumes: Vec<VolumeId>,
    /// The time of a restored guest's capture, until it has dropped what it had cached.
    pub cached_as_of: Option<Time>,
}

/// All that one guest is to be given.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Wanted {
    pub link: LinkId,
    /// The namespace, as one of the server's descriptors under `/proc`.
    pub namespace: PathBuf,
    pub egress: Egress,
    pub volumes: Option<VolumeAccess>,
    /// A daemon has served this guest before. One that does not know it records the gap.
    pub was_served: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    /// Gives [`Settings::digest`]. Its form never changes.
    Digest,
    /// Starts a guest's services, or brings them up to date.
    Serve(Box<Wanted>),
    Release(LinkId),
    /// Gives the guest's refused names and connections.
    Refused(LinkId),
    /// Probes the resolver and the mirrors that the guest is waiting for.
    Probe(LinkId),
    /// Gives the disturbances of all guests since this time, each with its link.
    Disturbances(Time),
    /// Lets a team add this many bytes to its volumes.
    Allow(Team, u64),
    /// Lists the links that the server has, and gives the guests that have waited too long for
    /// room in their volumes. A guest that two of these in a row leave out is released.
    Keep(Vec<LinkId>),
}

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("every message has a JSON form")
}

pub(crate) async fn send(stream: &mut UnixStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(message).await?;
    stream.shutdown().await
}

pub(crate) async fn receive<T: DeserializeOwned>(stream: &mut UnixStream) -> io::Result<T> {
    let mut message = Vec::new();
    stream.read_to_end(&mut message).await?;
    Ok(serde_json::from_slice(&message)?)
}
