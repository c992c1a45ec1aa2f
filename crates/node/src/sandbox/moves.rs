//! Handing a sandbox to another node. It goes there asleep, with its capture stored.

use std::time::{Duration, Instant};

use aenv_catalog::{CatalogError, Level};
use aenv_types::{NodeId, SandboxId};
use futures_util::FutureExt;

use super::CommandError;
use super::task::{Result, Task};
use crate::sandbox::Sandboxes;

const LOOK_EVERY: Duration = Duration::from_millis(10);
const UPLOAD_LIMIT: Duration = Duration::from_secs(3600);

/// What a move does about open requests, which it would break. New ones wait meanwhile.
#[derive(Clone, Copy, Debug)]
pub struct Patience {
    pub wait: Duration,
    /// Whether the sandbox is moved all the same if requests are still open after `wait`.
    pub insists: bool,
}

impl Sandboxes {
    /// Moves a sandbox to the node `to`, and says whether it had a guest. A failure leaves it here.
    pub async fn give(&self, id: &SandboxId, to: NodeId, patience: Patience) -> Result<bool> {
        self.tasks.call(id, move |task| task.give(to, patience).boxed()).await
    }

    /// Keeps the deadline of a sandbox that has become this node's, and with `wake` restores it.
    pub fn attend_to(&self, id: &SandboxId, wake: bool) {
        drop(self.act_when_due(id));
        if wake {
            drop(self.tasks.call(id, |task| task.running().map(|it| it.map(drop)).boxed()));
        }
    }
}

impl Task {
    async fn give(&mut self, to: NodeId, patience: Patience) -> Result<bool> {
        let had_guest = self.period.is_some();
        self.sleep_to_move(patience).await?;
        let given = async {
            let snapshot = self.sandbox().await?.snapshot.clone();
            let level = self.host.snapshots.levels.reach(&snapshot, Level::Stored, UPLOAD_LIMIT);
            if level.await? != Some(Level::Stored) {
                return Err(CommandError::SnapshotGone);
            }
            self.save_notes().await;
            self.host.watch.save().await;
            let given = self.host.catalog().owners.give(&self.id, &to).await?;
            given.then_some(()).ok_or(CatalogError::Fenced(self.id.clone()).into())
        };
        if let Err(error) = given.await {
            if had_guest {
                self.running().await?;
            }
            return Err(error);
        }
        self.asleep.send_replace(None);
        Ok(had_guest)
    }

    async fn sleep_to_move(&mut self, patience: Patience) -> Result<()> {
        let began = Instant::now();
        while let Some(period) = &self.period {
            self.live.send_replace(None);
            let used = period.guest.route().activity.read();
            if used.open == 0 || patience.insists && began.elapsed() > patience.wait {
                self.force_sleep(used, "it is moving to another node").await?;
            } else if began.elapsed() > patience.wait {
                self.publish();
                return Err(CommandError::InUse);
            } else {
                tokio::time::sleep(LOOK_EVERY).await;
            }
        }
        Ok(())
    }
}
