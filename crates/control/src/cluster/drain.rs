//! Moving a node's sandboxes to the others.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_cluster::{Demand, Fleet};
use aenv_node::{CommandError, Patience};
use aenv_types::fleet::Drained;
use aenv_types::peers::Call;
use aenv_types::sandbox::Sandbox;
use aenv_types::{Kind, NodeId, Platform, Refusal, SandboxId};
use futures_util::{StreamExt, stream};

use super::{Cluster, FRESH};
use crate::Result;

const AT_ONCE: usize = 16;
const ATTEND_LIMIT: Duration = Duration::from_secs(5);
/// Sandboxes that are in use go last, and the second round also finds any that were starting.
const ROUNDS: [Patience; 2] = [
    Patience { wait: Duration::from_secs(5), insists: false },
    Patience { wait: Duration::from_secs(10), insists: true },
];

impl Cluster {
    /// Moves this node's sandboxes to others. The node must already be closed to new ones.
    pub async fn drain(&self) -> Result<Drained> {
        let (mut moved, mut stayed) = (0, BTreeMap::new());
        let Some(fleet) = &self.fleet else { return Ok(Drained::default()) };
        for patience in ROUNDS {
            stayed.clear();
            let sandboxes =
                self.catalog.owners.sandboxes_of(self.catalog.node(), None, u32::MAX).await?;
            let leave = |sandbox: Sandbox| async move {
                (self.move_away(fleet, &sandbox, patience).await, sandbox.id)
            };
            let mut outcomes = stream::iter(sandboxes).map(leave).buffer_unordered(AT_ONCE);
            while let Some((outcome, id)) = outcomes.next().await {
                match outcome {
                    Ok(()) => moved += 1,
                    Err(Refusal { kind: Kind::NotFound | Kind::Elsewhere, .. }) => {}
                    Err(refusal) => drop(stayed.insert(id, refusal.message)),
                }
            }
        }
        Ok(Drained { moved, stayed: stayed.into_iter().collect() })
    }

    async fn move_away(&self, fleet: &Fleet, sandbox: &Sandbox, patience: Patience) -> Result<()> {
        fleet.read(FRESH).await?;
        // It may have been captured since, by the same runtime and in the same size.
        let current =
            self.catalog.sandboxes.get(&sandbox.id).await?.ok_or(CommandError::NotFound)?;
        let snapshot = self.catalog.snapshots.get(&current.snapshot).await?;
        let mut demand = snapshot.map(|it| Demand::of(&it.manifest, true)).unwrap_or_default();
        (demand.cpus, demand.memory_mib) = (current.machine.cpus, current.machine.memory_mib);
        if let Some(live) = self.node.live(&sandbox.id) {
            demand.platform = Some(Platform::clone(&live.platform));
        }
        let to = fleet.place(&demand, 1, self.catalog.node());
        let to = to.ok_or_else(|| Refusal::new(Kind::Full, "no other node can run it"))?;
        let wake = self.node.give(&sandbox.id, to.entry.id.clone(), patience).await?;
        // If this is lost, the sandbox's next request or its deadline does the same.
        let call = Call::Attend { sandbox: sandbox.id.clone(), wake };
        let _ = fleet.ask::<()>(&to, &call, ATTEND_LIMIT).await;
        Ok(())
    }

    /// Hands a paused sandbox to the node `to`, where it is to resume.
    pub(super) async fn give(&self, id: &SandboxId, to: NodeId) -> Result<()> {
        if self.node.live(id).is_some() {
            return Ok(());
        }
        let patience = Patience { wait: Duration::ZERO, insists: false };
        Ok(self.node.give(id, to, patience).await.map(drop)?)
    }
}
