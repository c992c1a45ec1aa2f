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
use super::queue::Command;
use super::task::{Result, Task};
use crate::End;

const RECORD_AGAIN_AFTER: Duration = Duration::from_secs(2);

/// What a task has yet to do about a run that was lost.
#[derive(Debug)]
pub(super) enum Pending {
    /// To record it, which failed: the disk was full, or the database away.
    Loss(End),
    /// To restore the last capture. If that fails, the next request tries again.
    Return,
}

impl Task {
    /// Ends the run, if there is one, and with it the sandbox unless it has asked to be restored.
    pub(super) async fn lose(&mut self, why: End) {
        if self.run.is_some() {
            self.write_off(why).await;
        }
    }

    /// The same for a sandbox that is recorded as having a guest, whether it has one or not.
    pub(super) async fn write_off(&mut self, why: End) {
        tracing::warn!(sandbox = %self.id, "{why}");
        self.view.send_replace(None);
        self.record_loss(why).await;
    }

    pub(super) async fn record_pending_loss(&mut self) {
        if self.host.has_lapsed() {
            return;
        }
        if let Some(Pending::Loss(why)) =
            self.pending.take_if(|pending| matches!(pending, Pending::Loss(_)))
        {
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
        let torn = match self.manifest(&sandbox.snapshot).await {
            Err(torn @ CommandError::Torn(_)) if sandbox.settings.on_fault == OnFault::Restore => {
                torn
            }
            manifest => return manifest,
        };
        let (catalog, mut next) = (&self.host.config.catalog, Some(sandbox.snapshot.clone()));
        while let Some(id) = next
            && let Some(snapshot) = catalog.snapshots.get(&id).await?
        {
            let manifest = snapshot.manifest;
            if snapshot.level != Level::Torn {
                catalog
                    .holds
                    .hold_for_sandbox(&self.id, &Vec::from_iter(manifest.blobs().cloned()))
                    .await?;
                self.notes.log(LogLevel::Error, &format!("{torn}; it returns to snapshot {id}"));
                *sandbox =
                    Sandbox { snapshot: id, machine: manifest.machine, ..sandbox.returned() };
                return Ok(manifest);
            }
            next = manifest.parent;
        }
        Err(torn)
    }

    /// If the catalog cannot be written now, it is tried again until it can.
    pub(super) async fn record_loss(&mut self, why: End) {
        match self.end_or_roll_back(&why).await {
            Ok(()) | Err(CommandError::NotFound) => {}
            Err(CommandError::Catalog(CatalogError::Fenced { .. })) => {}
            Err(error) => {
                tracing::error!(sandbox = %self.id, "cannot record its end: {}", causes(&error));
                self.pending = Some(Pending::Loss(why.clone()));
            }
        }
        self.retire_run(why).await;
    }

    async fn end_or_roll_back(&mut self, why: &End) -> Result<()> {
        let End::PlatformFault(fault) = why else { return self.remove(why.clone()).await };
        let Some(sandbox) = self.sandbox().await?.rolled_back() else {
            return self.remove(why.clone()).await;
        };
        self.host.config.catalog.sandboxes.update(&sandbox).await?;
        self.host.metrics.count_disturbance(Kind::Returned);
        let message = format!("{fault}; it returns to snapshot {}", sandbox.snapshot);
        self.notes.log(LogLevel::Error, &message);
        self.host.config.volumes.forget(&self.id);
        self.sleeper.send_replace(Some(Arc::new(sandbox)));
        self.pending = Some(Pending::Return);
        self.retire_run(End::PlatformFault(message)).await;
        Ok(())
    }
}
