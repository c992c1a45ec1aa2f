//! The services daemon, which answers the server's requests and holds each guest's services.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use aenv_net::{ServiceError, Services, Serving};
use aenv_types::disturbance::{Disturbance, Kind};
use aenv_types::network::VOLUME_PORT;
use aenv_types::{Time, causes, now};
use aenv_volumes::{VolumeError, Volumes};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::{UnixListener, UnixStream};

use crate::protocol::{self, LinkId, Request, Settings, VolumeAccess, Wanted};

/// How long to leave a client queued when there is no descriptor for it.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
pub enum DaemonError {
    #[error("cannot listen for the server")]
    Listen(#[source] io::Error),
    #[error("cannot open a guest's network namespace")]
    Namespace(#[source] io::Error),
    #[error(transparent)]
    Network(#[from] ServiceError),
    #[error(transparent)]
    Volumes(#[from] VolumeError),
}

struct Guest {
    network: Serving,
    volumes: Option<aenv_volumes::Server>,
    /// When this daemon took it over from an earlier one.
    resumed_at: Option<Time>,
    /// The last [`Request::Keep`] left it out.
    is_unclaimed: bool,
}

struct Daemon {
    digest: String,
    network: Services,
    volumes: Volumes,
    guests: Mutex<HashMap<LinkId, Guest>>,
}

/// Serves until the process is killed. It calls `ready` once the server can connect.
pub async fn run_daemon(settings: Settings, ready: impl FnOnce()) -> Result<(), DaemonError> {
    let dir = File::open(&settings.dir).map_err(DaemonError::Listen)?;
    // A server that was killed may have left a daemon that is still starting.
    dir.try_lock().map_err(|error| DaemonError::Listen(error.into()))?;
    let daemon = Arc::new(Daemon {
        digest: settings.digest(),
        network: Services::new(settings.network)?,
        volumes: Volumes::at(settings.volumes),
        guests: Mutex::default(),
    });
    let _ = fs::remove_file(protocol::socket_in(&dir));
    let listener = UnixListener::bind(protocol::socket_in(&dir)).map_err(DaemonError::Listen)?;
    ready();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(Arc::clone(&daemon).converse(stream))),
            Err(_) => tokio::time::sleep(ACCEPT_BACKOFF).await,
        }
    }
}

impl Daemon {
    async fn converse(self: Arc<Self>, mut stream: UnixStream) -> io::Result<()> {
        let answer = self.answer(protocol::receive(&mut stream).await?).await;
        let reply: Result<Value, String> = answer.map_err(|error| causes(&error));
        protocol::send(&mut stream, &protocol::encode(&reply)).await
    }

    async fn answer(&self, request: Request) -> Result<Value, DaemonError> {
        match request {
            Request::Digest => return Ok(json!(self.digest)),
            Request::Serve(wanted) => self.serve(*wanted)?,
            Request::Release(link) => drop(self.guests.lock().remove(&link)),
            Request::Refused(link) => {
                let refused = self.guests.lock().get(&link).map(|guest| guest.network.refused());
                return Ok(json!(refused.unwrap_or_default()));
            }
            Request::Probe(link) => {
                let probe = self.guests.lock().get(&link).map(|guest| guest.network.probe());
                futures_util::future::OptionFuture::from(probe).await;
            }
            Request::Disturbances(since) => {
                let of = |(link, guest): (&LinkId, &Guest)| {
                    Vec::from_iter(guest.disturbances(since).into_iter().map(|it| (*link, it)))
                };
                return Ok(json!(Vec::from_iter(self.guests.lock().iter().flat_map(of))));
            }
            Request::Allow(team, bytes) => self.volumes.allow(&team, bytes),
            Request::Keep(links) => {
                let (links, mut guests) = (HashSet::<_>::from_iter(links), self.guests.lock());
                guests.retain(|link, guest| {
                    let was_unclaimed = guest.is_unclaimed;
                    guest.is_unclaimed = !links.contains(link);
                    !(was_unclaimed && guest.is_unclaimed)
                });
                let starved = |(link, guest): (&LinkId, &Guest)| {
                    Some((*link, guest.volumes.as_ref()?.starved()?))
                };
                return Ok(json!(Vec::from_iter(guests.iter().filter_map(starved))));
            }
        }
        Ok(Value::Null)
    }

    fn serve(&self, wanted: Wanted) -> Result<(), DaemonError> {
        let mut guests = self.guests.lock();
        let guest = match guests.entry(wanted.link) {
            Entry::Occupied(known) => {
                known.get().network.set_egress(&wanted.egress).map_err(ServiceError::from)?;
                known.into_mut()
            }
            Entry::Vacant(new) => new.insert(Guest {
                network: self.network.serve(open_namespace(&wanted)?.into(), &wanted.egress)?,
                volumes: None,
                resumed_at: wanted.was_served.then(now),
                is_unclaimed: false,
            }),
        };
        match (wanted.volumes, &guest.volumes) {
            (Some(VolumeAccess { team, sandbox, volumes, cached_as_of }), None) => {
                let listener = guest.network.listen(VOLUME_PORT).map_err(VolumeError::Serve)?;
                let all =
                    team.map_or_else(|| self.volumes.clone(), |it| self.volumes.for_team(&it));
                guest.volumes = Some(all.serve(listener, &sandbox, &volumes, cached_as_of)?);
            }
            (Some(VolumeAccess { cached_as_of: None, .. }), Some(server)) => server.trust_cache(),
            _ => {}
        }
        Ok(())
    }
}

/// A request that was delayed may name a descriptor that is another file's by now.
fn open_namespace(wanted: &Wanted) -> Result<File, DaemonError> {
    let namespace = File::open(&wanted.namespace).map_err(DaemonError::Namespace)?;
    match namespace.metadata().map_err(DaemonError::Namespace)?.ino() == wanted.link.0 {
        true => Ok(namespace),
        false => Err(DaemonError::Namespace(io::ErrorKind::NotFound.into())),
    }
}

impl Guest {
    fn disturbances(&self, since: Time) -> Vec<Disturbance> {
        let gap = "the daemon that serves its DNS, proxy, mirrors and volumes was replaced";
        let resumed_at = self.resumed_at.filter(|at| *at >= since);
        let mut all = self.network.disturbances(since);
        all.extend(resumed_at.map(|at| Disturbance::at(at, Kind::Services, gap)));
        all.extend(self.volumes.iter().flat_map(|volumes| volumes.disturbances(since)));
        all
    }
}
