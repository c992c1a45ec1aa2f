//! Runs, and the leases that end one whose trainer has died.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use aenv_catalog::{PageRequest, RunLease, SandboxFilter};
use aenv_snapshots::SyncQueue;
use aenv_types::peers::Act;
use aenv_types::runs::{RUN_KEY, RunSummary, Swept};
use aenv_types::sandbox::Sandbox;
use aenv_types::{Refusal, Team, causes};
use tokio::task::JoinSet;

use crate::cluster::{Actor, Cluster};
use crate::records::Records;
use crate::{Result, limits};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A sandbox that was starting or moving during one round is found by the next.
const MOST_ROUNDS: usize = 5;

fn filter(run: &str, running: Option<bool>) -> SandboxFilter {
    let metadata = vec![(RUN_KEY.into(), run.into())];
    SandboxFilter { running, metadata, ..SandboxFilter::default() }
}

impl Records {
    pub async fn runs(&self) -> Result<Vec<RunSummary>> {
        Ok(self.catalog.runs.list(self.team()).await?)
    }

    /// Gives a run's sandboxes, and the length of its lease in seconds.
    pub async fn run(&self, run: &str) -> Result<(Vec<Sandbox>, Option<i64>)> {
        limits::name(run)?;
        let page =
            self.catalog.sandboxes.list(self.team(), &filter(run, None), &PageRequest::ALL).await?;
        Ok((page.items, self.catalog.runs.lease_seconds(self.team(), run).await?))
    }
}

subject! {
    /// The runs of the caller's team. A run is all sandboxes that have one value as `run` in their metadata.
    pub struct Runs { cluster: Cluster, queue: SyncQueue }
}

impl Runs {
    pub async fn pause_run(&self, run: &str) -> Result<Swept> {
        limits::name(run)?;
        self.cluster.actor().sweep(self.team(), run, Act::Pause).await
    }

    /// If a sandbox cannot be deleted, the lease and the checkpoints stay too.
    pub async fn delete_run(&self, run: &str, checkpoints: bool) -> Result<Swept> {
        limits::name(run)?;
        let mut swept = self.cluster.actor().sweep(self.team(), run, Act::Kill).await?;
        if swept.failed.is_empty() {
            self.catalog.runs.release(self.team(), run).await.map_err(Refusal::midway)?;
            if checkpoints {
                let delete = |garbage| self.queue.delete(garbage);
                let removed =
                    self.catalog.checkpoints.remove_of_run(self.team(), run, delete).await;
                swept.checkpoints = Some(removed.map_err(Refusal::midway)?);
            }
        }
        Ok(swept)
    }

    /// Without `seconds`, the run has no lease any more.
    pub async fn lease_run(&self, run: &str, seconds: Option<u32>) -> Result<()> {
        limits::name(run)?;
        let Some(seconds) = seconds else {
            return Ok(self.catalog.runs.release(self.team(), run).await?);
        };
        limits::lease(seconds)?;
        Ok(self.catalog.runs.renew(self.team(), run, seconds).await?)
    }
}

impl Actor {
    async fn sweep(&self, team: &Team, run: &str, act: Act) -> Result<Swept> {
        let (filter, mut all) =
            (filter(run, (act == Act::Pause).then_some(true)), Swept::default());
        for _ in 0..MOST_ROUNDS {
            let left = self.catalog().sandboxes.list(team, &filter, &PageRequest::ALL).await;
            let left =
                left.map_err(|it| Refusal { may_have_acted: all.done > 0, ..it.into() })?.items;
            let swept = self.act_on_all(left.into_iter().map(|it| it.id).collect(), act).await;
            (all.done, all.failed) = (all.done + swept.done, swept.failed);
            if swept.done == 0 {
                break;
            }
        }
        Ok(all)
    }

    /// A trainer cannot renew a lease while the server is stopped or the database is down. So what
    /// counts against a lease is not time, but the looks that have found it unrenewed.
    pub async fn watch_leases(self) {
        let (mut watched, mut ending) = (HashMap::<RunLease, u32>::new(), JoinSet::new());
        let mut under_way = HashSet::new();
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            while let Some(ended) = ending.try_join_next() {
                ended.iter().for_each(|lease| drop(under_way.take(lease)));
            }
            let leases = self.catalog().runs.leases().await.unwrap_or_default();
            let count = |lease| {
                let looks = watched.get(&lease).map_or(0, |looks| looks + 1);
                (lease, looks)
            };
            watched = leases.into_iter().map(count).collect();
            for (lease, looks) in &watched {
                let unrenewed = LOOK_EVERY * *looks;
                if unrenewed.as_secs() >= lease.seconds && under_way.insert(lease.clone()) {
                    ending.spawn(self.clone().abandon(lease.clone()));
                }
            }
        }
    }

    /// Ends a run whose lease has lapsed. If a sandbox is left the lease stays, for another try.
    async fn abandon(self, lease: RunLease) -> RunLease {
        let RunLease { team, run, .. } = &lease;
        let ended = async {
            let swept = self.sweep(team, run, Act::Abandon).await?;
            if swept.failed.is_empty() {
                tracing::info!(%team, run, sandboxes = swept.done, "a run's lease has run out");
                self.catalog().runs.forget(&lease).await?;
            }
            Result::Ok(())
        };
        if let Err(error) = ended.await {
            tracing::warn!(%team, run, "cannot end a run: {}", causes(&error));
        }
        lease
    }
}
