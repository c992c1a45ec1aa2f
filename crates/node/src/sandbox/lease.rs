//! What a node of a cluster does when it has been out of touch with the database.

use std::time::Instant;

use aenv_types::fleet::{Report, Standing};
use aenv_types::sandbox::{OnFault, Sandbox};

use super::CommandError;
use super::faults::Owed;
use super::task::Task;
use crate::parts::Parts;
use crate::{End, Node};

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

    /// Runs `work`, which may wait for the database for as long as that is away. If this node must
    /// stop serving the sandbox meanwhile, its VMM is killed.
    pub(super) async fn killing_at_lapse<T>(
        &self,
        vmm: Option<(&Sandbox, impl FnOnce())>,
        work: impl Future<Output = T>,
    ) -> T {
        let mut work = std::pin::pin!(work);
        if let Some((sandbox, kill)) = vmm {
            tokio::select! {
                biased;
                done = &mut work => return done,
                () = self.lapse_of(sandbox) => kill(),
            }
        }
        work.await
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
}

impl Task {
    /// The guest goes first, as the database cannot be told.
    pub(super) async fn lapse(&mut self) {
        let why = End::PlatformFault(CommandError::Lapsed.to_string());
        tracing::warn!(sandbox = %self.id, "{why}");
        self.owed = Some(Owed::Loss(why.clone()));
        self.end_run(why);
    }
}
