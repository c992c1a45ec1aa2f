//! A node's side of the peer protocol: what it asks of other nodes, and how it answers them.
//! On a single machine the same work is all done here.

mod acts;
mod drain;
mod forks;

use std::sync::Arc;
use std::time::Duration;

use aenv_builder::build::Builds;
use aenv_catalog::Catalog;
use aenv_cluster::{Fleet, Lease};
use aenv_node::{CommandError, Host, Keep, Sandboxes};
use aenv_snapshots::{Failure, Snapshots, Urgency};
use aenv_types::peers::Call;
use aenv_types::{Kind, Refusal, SandboxId, SnapshotId, causes};
use serde_json::json;

pub use self::acts::Actor;
use crate::Result;
use crate::all_sandboxes::AllSandboxes;

/// How old the list of nodes may be.
const FRESH: Duration = Duration::from_secs(1);
const CAPTURE_LIMIT: Duration = Duration::from_secs(600);

/// Does work on whichever node it belongs to.
#[derive(Clone, Debug)]
pub struct Cluster {
    pub(crate) catalog: Catalog,
    pub(crate) host: Arc<Host>,
    pub(crate) node: Sandboxes,
    pub(crate) all: AllSandboxes,
    pub(crate) builds: Arc<Builds>,
    /// Absent on a single machine.
    pub(crate) fleet: Option<Fleet>,
}

impl Cluster {
    /// Carries out another member's call, and gives the body of the answer.
    pub async fn answer(&self, call: Call, lease: &Lease) -> std::result::Result<Vec<u8>, Failure> {
        let Snapshots { stores, levels, uploader, reports, collector, loader, .. } =
            &self.host.snapshots;
        let answer = match call {
            Call::Uphold(witness) => json!(lease.upholds(&witness)),
            Call::Find(id) => json!(self.node.live(&id).and(Some(id))),
            Call::FindSigner { query, writes } => json!(self.all.signer(&query, writes)),
            Call::Attend { sandbox, wake } => json!(self.node.attend_to(&sandbox, wake)),
            Call::Give { sandbox, to } => json!(self.give(&sandbox, to).await),
            // The renewal tells the node that it is drained, and so closes it.
            Call::Drain => json!(match lease.renew().await {
                Ok(()) => self.drain().await,
                Err(error) => Err(Refusal::new(Kind::Down, causes(&error))),
            }),
            Call::Start(child) => json!(self.start_child(*child).await),
            Call::Act(sandbox, act) => json!(acts::act_here(&self.node, &sandbox, act).await),
            Call::Capture(sandbox) => json!(self.capture_here(&sandbox).await),
            Call::Read(blob, portion) => return Ok(stores.disks.serve(blob, portion).await?),
            Call::Raise(snapshot, level) => json!(levels.raise_own(&snapshot, level).await?),
            Call::Upload(blob) => json!(uploader.upload(&blob, Urgency::Awaited).await?),
            Call::Usage => json!(reports.own_usage().await?),
            Call::Collect => {
                self.release_blobs().await;
                json!(collector.collect_here().await?)
            }
            Call::Verify(blobs) => json!(reports.verify_here(blobs).await?),
            Call::Prefetch { snapshot, whole } => {
                let snapshot = self.catalog.snapshots.get(&snapshot).await?.ok_or(Failure::Gone)?;
                json!(loader.prefetch_here(&snapshot.manifest, whole).await?)
            }
        };
        Ok(answer.to_string().into())
    }

    /// Lets go of the blobs that only the build cache and ended guests hold, ahead of a collection.
    pub(crate) async fn release_blobs(&self) {
        self.builds.drop_cache().await;
        self.host.settled().await;
    }

    async fn capture_here(&self, id: &SandboxId) -> Result<SnapshotId> {
        Ok(self.node.snapshot(id, Keep::Everything).await?.manifest.id.clone())
    }

    pub(crate) async fn capture(&self, id: &SandboxId) -> Result<SnapshotId> {
        let Some(fleet) = &self.fleet else { return self.capture_here(id).await };
        fleet.read(FRESH).await?;
        let (_, owner) = self.catalog.owners.of(id).await?.ok_or(CommandError::NotFound)?;
        let node = owner.and_then(|owner| fleet.members().get(&owner).cloned());
        let node = node.ok_or_else(|| Refusal::new(Kind::Down, "its node is down"))?;
        let answer = fleet.ask(&node, &Call::Capture(id.clone()), CAPTURE_LIMIT).await;
        answer.unwrap_or_else(|error| Err(Refusal { may_have_acted: false, ..node.silent(&error) }))
    }
}
