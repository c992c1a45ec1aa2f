//! What becomes of a sandbox whose guest cannot go on.

use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::{CatalogError, Level};
use aenv_types::disturbance::Kind;
use aenv_types::sandbox::{LogLevel, OnFault, Sandbox};
use aenv_types::{Manifest, causes};
use futures_util::FutureExt;
use tokio::sync::mpsc;

use super::CommandError;
use super::task::{Command, Pending, Result, Task};
use crate::End;

const RECORD_AGAIN_AFTER: Duration = Duration::from_secs(2);

impl Task {
    /// Ends the running period, if any, and the sandbox too unless it has asked to be restored.
    pub(super) async fn lose(&mut self, why: End) {
        if self.period.is_some() {
            self.declare_lost(why).await;
        }
    }

    /// Like [`Self::lose`], for a sandbox that is recorded as running but may have no guest.
    pub(super) async fn declare_lost(&mut self, why: End) {
        tracing::warn!(sandbox = %self.id, "{why}");
        self.live.send_replace(None);
        self.record_loss(why).await;
    }

    pub(super) async fn record_pending_loss(&mut self) {
        if self.host.has_lapsed() {
            return;
        }
        let loss = self.pending.take_if(|pending| matches!(pending, Pending::Loss(_)));
        if let Some(Pending::Loss(why)) = loss {
            self.record_loss(why).await;
        }
    }

    pub(super) async fn next_while_pending(
        &mut self,
        commands: &mut mpsc::UnboundedReceiver<Command>,
    ) -> Option<Command> {
        if self.pending.take_if(|pending| matches!(pending, Pending::Return)).is_some() {
            return Some(Box::new(|task| task.wake().map(drop).boxed()));
        }
        let nothing: Command = Box::new(|_| async {}.boxed());
        tokio::time::timeout(RECORD_AGAIN_AFTER, commands.recv()).await.unwrap_or(Some(nothing))
    }

    /// The manifest to resume from. If a loss of power has torn the last capture, a sandbox that
    /// asked to be restored after faults is moved back to the latest that is whole.
    pub(super) async fn whole_manifest(&self, sandbox: &mut Sandbox) -> Result<Manifest> {
        let may_return = sandbox.settings.on_fault == OnFault::Restore;
        let torn = match self.manifest(&sandbox.snapshot).await {
            Err(torn @ CommandError::Torn(_)) if may_return => torn,
            manifest => return manifest,
        };
        let (catalog, mut next) = (self.host.catalog(), Some(sandbox.snapshot.clone()));
        while let Some(id) = next
            && let Some(snapshot) = catalog.snapshots.get(&id).await?
        {
            let manifest = snapshot.manifest;
            if snapshot.level != Level::Torn {
                let blobs = Vec::from_iter(manifest.blobs().cloned());
                catalog.holds.hold_for_sandbox(&self.id, &blobs).await?;
                self.notes.log(LogLevel::Error, &format!("{torn}; it returns to snapshot {id}"));
                *sandbox =
                    Sandbox { snapshot: id, machine: manifest.machine, ..sandbox.returned() };
                return Ok(manifest);
            }
            next = manifest.parent;
        }
        Err(torn)
    }

    /// Records that the guest is lost. If the catalog cannot be written, that is retried later.
    pub(super) async fn record_loss(&mut self, why: End) {
        match self.end_or_roll_back(&why).await {
            Ok(()) | Err(CommandError::NotFound) => {}
            Err(CommandError::Catalog(CatalogError::Fenced { .. })) => {}
            Err(error) => {
                tracing::error!(sandbox = %self.id, "cannot record its end: {}", causes(&error));
                self.pending = Some(Pending::Loss(why.clone()));
            }
        }
        self.retire_period(why).await;
    }

    async fn end_or_roll_back(&mut self, why: &End) -> Result<()> {
        let End::PlatformFault(fault) = why else { return self.remove(why.clone()).await };
        let Some(sandbox) = self.sandbox().await?.rolled_back() else {
            return self.remove(why.clone()).await;
        };
        self.host.catalog().sandboxes.update(&sandbox).await?;
        self.host.metrics.count_disturbance(Kind::Returned);
        let message = format!("{fault}; it returns to snapshot {}", sandbox.snapshot);
        self.notes.log(LogLevel::Error, &message);
        self.host.config.volumes.forget(&self.id);
        self.asleep.send_replace(Some(Arc::new(sandbox)));
        self.pending = Some(Pending::Return);
        self.retire_period(End::PlatformFault(message)).await;
        Ok(())
    }
}
