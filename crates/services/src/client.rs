//! The server's handle on the daemon, which also replaces one that has died or hangs.

use std::collections::HashMap;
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

use crate::process::{Launcher, Process, Result, ServicesError};
use crate::protocol::{LinkId, Request, Settings, Wanted};

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// A daemon that misses this many checks in a row is replaced. Checks are counted, and not time,
/// so that a server which was itself stopped does not blame the daemon.
const MOST_MISSED_CHECKS: u32 = 15;
/// A call may wait this long, which is enough for a daemon that hangs to be replaced.
const CALL_LIMIT: Duration = Duration::from_secs(45);
const RETRY_AFTER: Duration = Duration::from_millis(50);

/// What the server keeps of a served link, in order to tell a new daemon.
#[derive(Debug)]
pub(crate) struct LinkState {
    /// Held while it is sent, so that the daemon gets each change in order.
    pub wanted: tokio::sync::Mutex<Wanted>,
    pub starved: watch::Sender<Option<Starved>>,
}

/// The server's handle on the services daemon. Dropping it leaves the daemon running.
#[derive(Clone, Debug)]
pub struct Services(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    process: Process,
    links: Mutex<HashMap<LinkId, Arc<LinkState>>>,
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
    ) -> Result<Self> {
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
                sleep(CHECK_EVERY).await;
                missed = match timeout(CHECK_EVERY, services.check()).await {
                    Ok(Ok(())) => 0,
                    Ok(Err(_)) if services.0.process.has_ended() => MOST_MISSED_CHECKS,
                    _ => missed + 1,
                };
                if missed >= MOST_MISSED_CHECKS {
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

    async fn check(&self) -> Result<()> {
        let keep = Request::Keep(self.links().keys().copied().collect());
        for (link, starved) in self.0.process.call::<Vec<(LinkId, Starved)>>(&keep).await? {
            self.links().get(&link).map(|state| state.starved.send_replace(Some(starved)));
        }
        Ok(())
    }

    async fn serve_all_again(&self) {
        let all = Vec::from_iter(self.links().values().cloned());
        for state in all {
            let wanted = state.wanted.lock().await;
            let request = Request::Serve(wanted.clone().into());
            if let Ok(Err(error)) = timeout(CALL_LIMIT, self.0.process.call::<()>(&request)).await {
                tracing::error!("cannot serve a guest again: {}", causes(&error));
            }
        }
    }

    pub(crate) fn links(&self) -> MutexGuard<'_, HashMap<LinkId, Arc<LinkState>>> {
        self.0.links.lock()
    }

    /// Sends `request` once. Fails if there is no daemon, and waits for one that hangs.
    pub(crate) async fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let call = self.0.process.call(request);
        timeout(CALL_LIMIT, call).await.map_err(|_| ServicesError::Silent)?
    }

    /// Sends `request` again and again until a daemon that has died is replaced.
    pub(crate) async fn call_retrying(&self, request: &Request) -> Result<()> {
        let retrying = async {
            loop {
                match self.0.process.call(request).await {
                    Err(ServicesError::Unreachable(_)) => sleep(RETRY_AFTER).await,
                    answered => return answered,
                }
            }
        };
        timeout(CALL_LIMIT, retrying).await.map_err(|_| ServicesError::Silent)?
    }

    /// Lists the disturbances of all guests that were last seen at `since` or later.
    pub async fn disturbances(&self, since: Time) -> Result<Vec<(LinkId, Disturbance)>> {
        self.call(&Request::Disturbances(since)).await
    }

    /// Has the resolver and the mirrors probed that a guest is waiting for, so that
    /// [`Self::disturbances`] knows of any that are down.
    pub async fn probe(&self, link: LinkId) -> Result<()> {
        self.call(&Request::Probe(link)).await
    }

    /// Lets the guests of `team` add this many bytes to its volumes from now on.
    pub async fn allow(&self, team: &Team, bytes: u64) -> Result<()> {
        self.call(&Request::Allow(team.clone(), bytes)).await
    }

    /// Ends the daemon for a server that cannot start, unless an earlier server left it running.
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
