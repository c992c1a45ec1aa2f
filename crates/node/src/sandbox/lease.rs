//! What a node of a cluster does when it has been out of touch with the database.

use std::time::Instant;

use aenv_types::fleet::Standing;
use aenv_types::sandbox::{OnFault, Sandbox};

use super::CommandError;
use super::task::{Pending, Task};
use crate::End;
use crate::host::Host;

impl Host {
    pub(super) fn standing(&self) -> Option<Standing> {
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

impl Task {
    /// Ends the guest because the node's lease has lapsed. The loss is recorded later.
    pub(super) async fn lapse(&mut self) {
        let why = End::PlatformFault(CommandError::Lapsed.to_string());
        tracing::warn!(sandbox = %self.id, "{why}");
        self.pending = Some(Pending::Loss(why.clone()));
        self.end_period(why);
    }
}
