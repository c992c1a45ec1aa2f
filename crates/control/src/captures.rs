//! Forks and snapshots: the two uses of a capture that leave no checkpoint.

use std::sync::Arc;

use aenv_catalog::{Build, TemplateKind};
use aenv_node::{Inspector, Keep};
use aenv_types::SandboxId;
use aenv_types::checkpoint::Lineage;
use aenv_types::peers::Child;
use aenv_types::sandbox::{Sandbox, Settings};

use crate::cluster::Cluster;
use crate::sandboxes::Sandboxes;
use crate::templates::Templates;
use crate::{Result, limits};

subject! {
    /// Forks and snapshots the caller's sandboxes.
    pub struct Captures {
        templates: Templates,
        sandboxes: Sandboxes,
        node: aenv_node::Sandboxes,
        inspector: Inspector,
        cluster: Cluster,
    }
}

impl Captures {
    pub async fn snapshot(&self, id: &str, name: Option<&str>, keep: Keep) -> Result<Build> {
        let take = async |id: SandboxId| {
            let name = self.templates.check_snapshot_name(name).await?;
            let captured = self.node.snapshot(&id, keep).await?;
            // A paused sandbox's newest files may be in its saved memory alone.
            let settled = match (keep, &captured.manifest.memory) {
                (Keep::Disk, Some(_)) => {
                    Some(self.inspector.settled_disk(self.team(), &captured.manifest.id).await?)
                }
                _ => None,
            };
            let manifest = settled.as_ref().map_or(&*captured.manifest, |(disk, _hold)| disk);
            let (name, kind) = (name.as_ref(), TemplateKind::Snapshot);
            self.templates.publish(name, kind, id.as_str(), &manifest.id, None).await
        };
        self.sandboxes.on(id, "snapshot", take).await
    }

    /// Captures once, and gives the outcome of each child.
    pub async fn fork(
        &self,
        id: &str,
        count: u32,
        timeout_seconds: u32,
        key: Option<String>,
    ) -> Result<Vec<Result<Arc<Sandbox>>>> {
        limits::forks(count, limits::MOST_FORKS)?;
        limits::timeout(timeout_seconds)?;
        let capture = async |id| self.node.snapshot(&id, Keep::Everything).await;
        let captured = self.sandboxes.on(id, "fork", capture).await?;
        let parent = &captured.sandbox;
        let child = Child {
            team: parent.team.clone(),
            template: parent.template.clone(),
            alias: parent.alias.clone(),
            manifest: (*captured.manifest).clone(),
            settings: Settings { timeout_seconds, ..parent.settings.clone() },
            lineage: Lineage {
                tree: Some(parent.tree().clone()),
                checkpoint: parent.lineage.checkpoint.clone(),
                forked_from: Some(parent.id.clone()),
            },
            key: key.map(|key| format!("fork {id} {key}")),
        };
        let children = self.cluster.start_many(&child, count).await.into_iter();
        let action = format!("fork sandbox {id}");
        Ok(children.map(|child| child.map_err(|refusal| refusal.cannot(&action))).collect())
    }
}
