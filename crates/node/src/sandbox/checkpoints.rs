//! Checkpoints: captures that a sandbox's tree keeps, and returning a sandbox to one.

use std::sync::Arc;

use aenv_snapshots::LoadError;
use aenv_types::checkpoint::{Checkpoint, CheckpointInfo, NewCheckpoint};
use aenv_types::sandbox::{LogLevel, Pause, Sandbox, State};
use aenv_types::{CheckpointId, SandboxId, now};
use futures_util::FutureExt;

use super::task::{Result, Task};
use super::{CommandError, Keep};
use crate::sandbox::Sandboxes;
use crate::{End, RestoreError};

impl Sandboxes {
    /// Takes a checkpoint, unless the sandbox's team already has one with the id `wanted`.
    pub async fn checkpoint(
        &self,
        id: &SandboxId,
        wanted: Option<CheckpointId>,
        new: NewCheckpoint,
    ) -> Result<Checkpoint> {
        self.tasks.call(id, move |task| task.checkpoint(wanted, new).boxed()).await
    }

    pub async fn roll_back(&self, id: &SandboxId, to: Checkpoint) -> Result<Arc<Sandbox>> {
        self.tasks.call(id, move |task| task.roll_back(to).boxed()).await
    }
}

impl Task {
    async fn checkpoint(
        &mut self,
        wanted: Option<CheckpointId>,
        NewCheckpoint { name, labels }: NewCheckpoint,
    ) -> Result<Checkpoint> {
        if let Some(id) = &wanted
            && let Some(made) =
                self.host.catalog().checkpoints.get(&self.sandbox().await?.team, id).await?
        {
            return Ok(made);
        }
        let captured = self.snapshot(Keep::Everything).await?;
        let mut sandbox = Sandbox::clone(&*self.sandbox().await?);
        let id = wanted.unwrap_or_else(CheckpointId::random);
        let mut checkpoint = Checkpoint {
            info: CheckpointInfo {
                id: id.clone(),
                tree: sandbox.tree().clone(),
                parent: sandbox.lineage.checkpoint.clone(),
                sandbox: sandbox.id.clone(),
                name,
                labels,
                created_at: now(),
            },
            team: sandbox.team.clone(),
            snapshot: captured.manifest.id.clone(),
            template: sandbox.template.clone(),
            alias: sandbox.alias.clone(),
            settings: sandbox.settings.clone(),
        };
        sandbox.lineage.checkpoint = Some(id.clone());
        self.host.catalog().checkpoints.add(&mut checkpoint, &sandbox).await?;
        self.changed_to(Arc::new(sandbox));
        self.notes.log(LogLevel::Info, &format!("checkpoint {id}"));
        self.expect_restore();
        Ok(checkpoint)
    }

    /// The guest is given up only once the checkpoint is known to fit, and is recorded as the
    /// sandbox's state. The rollback has then happened: if the restore fails, the sandbox is left
    /// asleep, and the next request tries again.
    async fn roll_back(&mut self, to: Checkpoint) -> Result<Arc<Sandbox>> {
        let mut sandbox = Sandbox::clone(&*self.sandbox().await?);
        if *sandbox.tree() != to.info.tree {
            return Err(CommandError::OtherTree);
        }
        let manifest = match self.manifest(&to.snapshot).await {
            Err(CommandError::SnapshotGone) => return Err(CommandError::CheckpointGone),
            manifest => manifest?,
        };
        if manifest.machine != sandbox.machine {
            return Err(CommandError::OtherSize);
        }
        self.host.check_platform(manifest.memory.as_ref())?;
        let obtained = self.host.snapshots.loader.obtain(&manifest).await;
        obtained.map_err(|it| RestoreError::Storage(LoadError::Prefetch(it)))?;

        let memory = manifest.memory.is_some();
        let awake = Pause { at: now(), memory, by_shutdown: false, asleep: true };
        let pause = sandbox.pause().map_or(awake, |pause| Pause { memory, ..pause.clone() });
        (sandbox.state, sandbox.snapshot) = (State::Paused(pause), manifest.id);
        sandbox.lineage.checkpoint = Some(to.info.id.clone());
        // Whatever the old guest has suffered must be dated before the rollback.
        self.host.watch.look().await;
        sandbox.rolled_back_at = Some(now());
        let leftovers = self.host.snapshots.queue.hold();
        if !self.host.catalog().sandboxes.roll_back(&sandbox, &leftovers.holder).await? {
            return Err(CommandError::CheckpointGone);
        }
        self.retire_period(End::RolledBack).await;
        self.host.config.volumes.forget(&self.id);
        self.notes.log(LogLevel::Info, &format!("rolled back to checkpoint {}", to.info.id));
        let sandbox = self.changed_to(Arc::new(sandbox));
        if !sandbox.is_asleep() {
            return Ok(sandbox);
        }
        let resumed = self.resume(Sandbox::clone(&sandbox), false, None).await;
        self.expect_restore();
        Ok(resumed.unwrap_or(sandbox))
    }

    /// Has a VMM spawned ahead for the next rollback or fork.
    fn expect_restore(&self) {
        let kind = self.period.as_ref().and_then(|period| period.guest.spare_kind());
        kind.into_iter().for_each(|kind| self.host.pools.expect_resume(kind));
    }
}
