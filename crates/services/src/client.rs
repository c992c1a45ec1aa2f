//! The server's handle on the daemon, which also replaces one that has died or hangs.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use aenv_types::disturbance::Disturbance;
use aenv_types::{Team, Time, causes};
use aenv_volumes::Starved;
use parking_lot::{Mutex, MutexGuard};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::process::{Launcher, Process};
use crate::protocol::{LinkId, Request, Settings, Wanted};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A daemon that misses this many looks in a row is replaced. Looks are counted, and not time, so
/// that a server which was itself stopped does not blame the daemon.
const MOST_MISSED_LOOKS: u32 = 15;
/// Long enough for that.
const CALL_LIMIT: Duration = Duration::from_secs(45);
const RETRY_AFTER: Duration = Duration::from_millis(50);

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

/// What the server keeps of a served link, in order to tell a new daemon.
#[derive(Debug)]
pub(crate) struct Known {
    /// Held while it is sent, so that the daemon gets each change in order.
    pub wanted: tokio::sync::Mutex<Wanted>,
    pub starved: watch::Sender<Option<Starved>>,
}

/// Dropping it leaves the daemon running.
#[derive(Clone, Debug)]
pub struct Services(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    process: Process,
    links: Mutex<HashMap<LinkId, Arc<Known>>>,
    is_inherited: bool,
    stopping: CancellationToken,
    tending: TaskTracker,
}

impl Services {
    /// Takes over the daemon that an earlier server left, or starts one. `started` is given the
    /// process id of each daemon that is started.
    pub async fn start(
        settings: Settings,
        launcher: Launcher,
        started: &(impl Fn(u32) + Sync),
    ) -> Result<Self, ServicesError> {
        let process = Process::new(settings, launcher).map_err(ServicesError::Start)?;
        let is_inherited = timeout(CALL_LIMIT / 4, process.is_current()).await == Ok(true);
        if !is_inherited {
            started(process.replace().await.map_err(ServicesError::Start)?);
        }
        let (links, stopping, tending) = Default::default();
        Ok(Self(Arc::new(Inner { process, links, is_inherited, stopping, tending })))
    }

    /// From now on a daemon that fails is replaced, and guests that this server has not taken over
    /// are released.
    pub fn tend(&self, started: impl Fn(u32) + Send + Sync + 'static) {
        let (services, Inner { stopping, tending, .. }) = (self.clone(), &*self.0);
        tending.spawn(stopping.clone().run_until_cancelled_owned(async move {
            let mut missed = 0;
            loop {
                sleep(LOOK_EVERY).await;
                missed = match timeout(LOOK_EVERY, services.look()).await {
                    Ok(Ok(())) => 0,
                    Ok(Err(_)) if services.0.process.has_ended() => MOST_MISSED_LOOKS,
                    _ => missed + 1,
                };
                if missed >= MOST_MISSED_LOOKS {
                    tracing::error!("the services daemon has died or hangs; starting another");
                    match services.0.process.replace().await {
                        Ok(pid) => started(pid),
                        Err(error) => tracing::error!("cannot start the services daemon: {error}"),
                    }
                    services.serve_all_again().await;
                    missed = 0;
                }
            }
        }));
    }

    async fn look(&self) -> Result<(), ServicesError> {
        let keep = Request::Keep(self.links().keys().copied().collect());
        for (link, starved) in self.0.process.call::<Vec<(LinkId, Starved)>>(&keep).await? {
            self.links().get(&link).map(|known| known.starved.send_replace(Some(starved)));
        }
        Ok(())
    }

    async fn serve_all_again(&self) {
        let all = Vec::from_iter(self.links().values().cloned());
        for known in all {
            let wanted = known.wanted.lock().await;
            let request = Request::Serve(wanted.clone().into());
            if let Ok(Err(error)) = timeout(CALL_LIMIT, self.0.process.call::<()>(&request)).await {
                tracing::error!("cannot serve a guest again: {}", causes(&error));
            }
        }
    }

    pub(crate) fn links(&self) -> MutexGuard<'_, HashMap<LinkId, Arc<Known>>> {
        self.0.links.lock()
    }

    /// Fails if there is no daemon, and waits for one that hangs.
    pub(crate) async fn call<T: DeserializeOwned>(
        &self,
        request: &Request,
    ) -> Result<T, ServicesError> {
        timeout(CALL_LIMIT, self.0.process.call(request))
            .await
            .map_err(|_| ServicesError::Silent)?
    }

    /// Waits for a daemon that has died to be replaced.
    pub(crate) async fn insist(&self, request: &Request) -> Result<(), ServicesError> {
        let insist = async {
            loop {
                match self.0.process.call(request).await {
                    Err(ServicesError::Unreachable(_)) => sleep(RETRY_AFTER).await,
                    answered => return answered,
                }
            }
        };
        timeout(CALL_LIMIT, insist).await.map_err(|_| ServicesError::Silent)?
    }

    /// Those of every guest that were last seen at `since` or later.
    pub async fn disturbances(
        &self,
        since: Time,
    ) -> Result<Vec<(LinkId, Disturbance)>, ServicesError> {
        self.call(&Request::Disturbances(since)).await
    }

    /// Has the resolver and the mirrors probed that a guest is waiting for, so that
    /// [`Self::disturbances`] knows of any that are down.
    pub async fn probe(&self, link: LinkId) -> Result<(), ServicesError> {
        self.call(&Request::Probe(link)).await
    }

    /// Lets the guests of `team` add this many bytes to its volumes from now on.
    pub async fn allow(&self, team: &Team, bytes: u64) -> Result<(), ServicesError> {
        self.call(&Request::Allow(team.clone(), bytes)).await
    }

    /// For a server that cannot start. It must not take down what the last one left running.
    pub async fn abandon(&self) {
        if !self.0.is_inherited {
            self.stop().await;
        }
    }

    /// Ends the daemon. It holds nothing that would be lost.
    pub async fn stop(&self) {
        let Inner { process, stopping, tending, .. } = &*self.0;
        stopping.cancel();
        tending.close();
        tending.wait().await;
        if timeout(CALL_LIMIT, process.kill()).await.is_err() {
            tracing::error!("cannot end the services daemon");
        }
    }
}
