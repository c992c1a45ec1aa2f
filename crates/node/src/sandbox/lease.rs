//! What a node of a cluster does when it has been out of touch with the database.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_catalog::CatalogError;
use aenv_types::causes;
use aenv_types::fleet::{Report, Standing};
use aenv_types::sandbox::{OnFault, Sandbox, State};
use futures_util::FutureExt;
use futures_util::future::join_all;

use super::CommandError;
use super::faults::Owed;
use super::task::{Result, Task};
use crate::parts::Parts;
use crate::{End, Node};

const LOOK_EVERY: Duration = Duration::from_secs(1);

impl Parts {
    fn standing(&self) -> Option<Standing> {
        self.config.standing.as_ref().map(|standing| *standing.borrow())
    }

    pub(super) fn has_lapsed(&self) -> bool {
        self.standing().is_some_and(|standing| standing.until <= Instant::now())
    }

    /// No other node ever runs a sandbox that has not asked to be restored, so it needs no lease.
    pub(super) fn may_serve(&self, sandbox: &Sandbox) -> bool {
        sandbox.settings.on_fault != OnFault::Restore || !self.has_lapsed()
    }

    /// Resolves once this node must not serve `sandbox`.
    pub(super) async fn lapse_of(&self, sandbox: &Sandbox) {
        while self.may_serve(sandbox) {
            match self.standing().filter(|_| sandbox.settings.on_fault == OnFault::Restore) {
                Some(standing) => tokio::time::sleep_until(standing.until.into()).await,
                None => std::future::pending().await,
            }
        }
    }
}

impl Node {
    /// Whether it is a node of a cluster that takes no new sandbox.
    pub fn is_closed(&self) -> bool {
        self.parts.standing().is_some_and(|standing| standing.is_closed)
    }

    pub fn report(&self) -> Report {
        let (capacity, count) =
            (&self.parts.config.capacity, |n| u32::try_from(n).unwrap_or(u32::MAX));
        Report {
            version: env!("CARGO_PKG_VERSION").into(),
            platform: self.parts.config.runtime.platform().clone(),
            cpus: count(capacity.cpus() as u64),
            memory_total: capacity.total,
            memory_free: capacity.free(),
            room: count(capacity.room()),
            running: count(self.all_live().len() as u64),
            cached: self.cached(),
        }
    }

    /// A change that met an outage was reported as failed, and may have been made all the same.
    pub(crate) fn make_up_for_outages(&self) {
        let node = self.clone();
        tokio::spawn(self.stopping.clone().run_until_cancelled_owned(async move {
            while node.parts.config.standing.is_some() {
                tokio::time::sleep(LOOK_EVERY).await;
                if node.parts.config.catalog.was_away()
                    && let Err(error) = node.agree_with_catalog().await
                {
                    tracing::debug!("cannot check the sandboxes' records: {}", causes(&error));
                }
            }
        }));
    }

    async fn agree_with_catalog(&self) -> Result<()> {
        let mut ids = self.parts.config.catalog.unpaused_sandboxes().await?;
        ids.extend(self.tasks.ids());
        ids.sort();
        ids.dedup();
        let agree = ids.iter().map(|id| self.tasks.call(id, |task| task.agree().boxed()));
        join_all(agree).await.into_iter().collect()
    }
}

impl Task {
    /// The guest goes first, as the database cannot be told.
    pub(super) async fn lapse(&mut self) {
        let why = End::PlatformFault(CommandError::Lapsed.to_string());
        tracing::warn!(sandbox = %self.id, "{why}");
        self.owed = Some(Owed::Loss(why.clone()));
        self.end_run(why);
    }

    async fn agree(&mut self) -> Result<()> {
        let catalog = &self.parts.config.catalog;
        let recorded = match catalog.own_sandbox(&self.id).await {
            Err(CatalogError::Fenced(_)) => None,
            recorded => recorded?,
        };
        match (&mut self.run, recorded) {
            (_, None) => {
                self.sleeper.send_replace(None);
                self.end_run(End::PlatformFault("its record has gone".into()));
            }
            (Some(run), Some(recorded)) if recorded != *run.sandbox => {
                let sandbox =
                    Sandbox { snapshot: recorded.snapshot, ..Sandbox::clone(&run.sandbox) };
                catalog.update_sandbox(&sandbox).await?;
                self.parts.keeper.sync(sandbox.snapshot.clone());
                run.sandbox = Arc::new(sandbox);
                self.publish();
            }
            (None, Some(Sandbox { state: State::Starting | State::Running, .. }))
                if self.owed.is_none() =>
            {
                self.write_off(End::PlatformFault("the database failed during its start".into()))
                    .await;
            }
            _ => {}
        }
        Ok(())
    }
}
