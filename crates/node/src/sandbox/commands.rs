//! What callers can ask of a node's sandboxes. Each goes through the sandbox's queue.

use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::CatalogError;
use aenv_types::disturbance::Disturbance;
use aenv_types::sandbox::{Journal, Outbound, Sandbox, State};
use aenv_types::{SandboxId, Team};
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::sync::oneshot;

use super::queue::Tasks;
use super::starts::Created;
use super::task::Result;
use super::{Captured, CommandError, Connected, Keep, Live, NewSandbox, Resume};
use crate::guest::Use;
use crate::host::Host;
use crate::{End, RestoreError};

/// How often to look at another node's start that has the same idempotency key.
const LOOK_ELSEWHERE_EVERY: Duration = Duration::from_millis(50);

/// The sandboxes of one node.
#[derive(Clone, Debug)]
pub struct Sandboxes {
    pub(crate) host: Arc<Host>,
    pub(crate) tasks: Tasks,
}

impl Sandboxes {
    /// Starts a sandbox, or gives the one that was started under the same idempotency key.
    pub async fn create(&self, new: NewSandbox) -> Result<Arc<Sandbox>> {
        if self.is_closed() {
            return Err(CommandError::Drained);
        }
        loop {
            let new = new.clone();
            let created = self.tasks.call(&SandboxId::random(), |task| task.create(new).boxed());
            let earlier = match created.await? {
                Created::New(sandbox) => return Ok(sandbox),
                Created::Repeats(earlier) => earlier,
            };
            // This waits behind the earlier start, and if that fails the key is free again.
            match self.tasks.call(&earlier, |task| task.sandbox().boxed()).await {
                Err(CommandError::NotFound) => {}
                Err(CommandError::Catalog(CatalogError::Fenced(_))) => {
                    match self.host.catalog().sandboxes.get(&earlier).await? {
                        Some(it) if it.state != State::Starting => return Ok(Arc::new(it)),
                        _ => tokio::time::sleep(LOOK_ELSEWHERE_EVERY).await,
                    }
                }
                result => return result,
            }
        }
    }

    /// Resumes a sandbox if it is paused, and lets it run for at least the timeout.
    pub async fn connect(&self, id: &SandboxId, resume: Resume) -> Result<Connected> {
        self.tasks.call(id, move |task| task.connect(resume).boxed()).await
    }

    /// Pauses a sandbox. With `healthy`, a guest whose agent does not answer is left running.
    pub async fn pause(&self, id: &SandboxId, keep: Keep, healthy: bool) -> Result<()> {
        let paused = self.tasks.call(id, move |task| {
            Box::pin(async move {
                if healthy && !task.sandbox().await?.is_asleep() {
                    let guest = &task.running().await?.guest;
                    guest.check_health().await.map_err(CommandError::Unhealthy)?;
                }
                task.pause(keep).await
            })
        });
        paused.await
    }

    pub async fn snapshot(&self, id: &SandboxId, keep: Keep) -> Result<Captured> {
        self.tasks.call(id, move |task| task.snapshot(keep).boxed()).await
    }

    pub async fn end(&self, id: &SandboxId, why: End) -> Result<()> {
        self.tasks.call(id, |task| task.remove(why).boxed()).await
    }

    pub async fn set_timeout(&self, id: &SandboxId, seconds: u32) -> Result<()> {
        self.tasks.call(id, move |task| task.set_timeout(seconds).boxed()).await
    }

    pub async fn set_retention(&self, id: &SandboxId, seconds: Option<u32>) -> Result<()> {
        let edit = move |sandbox: &mut Sandbox| sandbox.settings.retention_seconds = seconds;
        self.tasks.call(id, move |task| task.change(edit).boxed()).await.map(drop)
    }

    pub async fn set_note(&self, id: &SandboxId, note: Option<String>) -> Result<()> {
        let edit = move |sandbox: &mut Sandbox| sandbox.settings.note = note;
        self.tasks.call(id, move |task| task.change(edit).boxed()).await.map(drop)
    }

    pub async fn set_outbound(&self, id: &SandboxId, outbound: Outbound) -> Result<()> {
        self.tasks.call(id, |task| task.set_outbound(outbound).boxed()).await
    }

    /// Has the team's sandboxes go by its secrets and its network policy as they are now.
    pub async fn enforce_outbound(&self, team: &Team) -> Result<()> {
        let ids = self.tasks.ids_of(team);
        let asked =
            ids.iter().map(|id| self.tasks.call(id, |task| task.enforce_outbound().boxed()));
        join_all(asked).await.into_iter().collect()
    }

    /// Returns a sandbox's journal. With `usage`, a running sandbox is sampled from now on.
    pub async fn journal(&self, id: &SandboxId, usage: bool) -> Result<Journal> {
        if let Some(live) = self.live(id).filter(|_| usage) {
            live.watch_usage().await;
        }
        self.tasks
            .call(id, |task| async { task.sandbox().await.and(task.journal().await) }.boxed())
            .await
    }

    /// Lists a sandbox's disturbances, oldest first. It bypasses the queue, which may be stalled.
    pub async fn disturbances(&self, sandbox: &Sandbox) -> Result<Vec<Disturbance>> {
        let guest = self.live(&sandbox.id).map(|live| live.watched);
        Ok(self.host.watch.disturbances(sandbox, guest.as_deref()).await?)
    }

    /// The way into a sandbox that is running now.
    pub fn live(&self, id: &SandboxId) -> Option<Live> {
        self.tasks.live(id)
    }

    /// The sandboxes that are running or asleep.
    pub fn unpaused(&self) -> Vec<Arc<Sandbox>> {
        self.tasks.unpaused()
    }

    /// The way into a sandbox that is running, or that traffic may resume.
    pub async fn wake(&self, id: &SandboxId) -> Result<Live> {
        let live = match self.live(id).and_then(Live::for_request) {
            Some(live) => live,
            None => self.tasks.call(id, |task| task.wake().boxed()).await?,
        };
        if self.host.may_serve(&live.sandbox) { Ok(live) } else { Err(CommandError::Lapsed) }
    }

    /// Puts a sandbox to sleep and returns true, unless it is still busy with earlier commands
    /// after `patience`. Those may be waiting for a guest that does not answer.
    pub(crate) async fn put_to_sleep_soon(
        &self,
        id: &SandboxId,
        seen: Use,
        why: &'static str,
        patience: Duration,
    ) -> bool {
        let (begin, begun) = oneshot::channel();
        let slept = self.tasks.call(id, move |task| {
            Box::pin(async move {
                if begin.send(()).is_ok() { task.force_sleep(seen, why).await } else { Ok(()) }
            })
        });
        matches!(tokio::time::timeout(patience, begun).await, Ok(Ok(()))) && slept.await.is_ok()
    }

    /// Puts an idle sandbox to sleep. The command is queued even if the future is dropped.
    pub(crate) fn put_to_sleep(
        &self,
        id: &SandboxId,
        seen: Use,
    ) -> impl Future<Output = Result<()>> + use<> {
        self.tasks.call(id, move |task| task.sleep(seen, "it was idle").boxed()).boxed()
    }

    pub(crate) async fn page_out(&self, id: &SandboxId) -> Result<()> {
        let paged = self.tasks.call(id, |task| {
            Box::pin(async {
                let Some(period) = &task.period else { return Ok(()) };
                Ok(period.guest.files.page_out().await.map_err(RestoreError::Files)?)
            })
        });
        paged.await
    }

    /// Acts on a sandbox's deadline. The command is queued even if the future is dropped.
    pub(crate) fn act_when_due(&self, id: &SandboxId) -> impl Future<Output = Result<()>> + use<> {
        self.tasks.call(id, |task| task.act_when_due().boxed()).boxed()
    }

    /// Whether this is a node of a cluster that takes no new sandbox.
    pub fn is_closed(&self) -> bool {
        self.host.standing().is_some_and(|standing| standing.is_closed)
    }
}
