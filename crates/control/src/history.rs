//! Looking back at what a sandbox did, and starting another from its last state.

use std::sync::Arc;

use aenv_types::checkpoint::Lineage;
use aenv_types::disturbance::{Disturbance, Reported};
use aenv_types::history::{Ending, LastState, Report};
use aenv_types::peers::Child;
use aenv_types::sandbox::{OnTimeout, Sandbox, Settings};
use aenv_types::{Kind, Refusal, Time};

use crate::cluster::Cluster;
use crate::sandboxes::Sandboxes;
use crate::{Result, limits};

/// In the metadata of a sandbox that was started from a last state.
const ORIGIN_LABEL: &str = "last-state-of";

subject! {
    /// The histories of the caller's sandboxes, running or ended.
    pub struct History { sandboxes: Sandboxes, node: aenv_node::Sandboxes, cluster: Cluster }
}

impl History {
    pub async fn sandbox_history(&self, id: &str) -> Result<Report> {
        Ok(Report { disturbances: self.disturbances(id, None).await?, ..self.report(id).await? })
    }

    /// A sandbox's history without its disturbances.
    pub(crate) async fn report(&self, id: &str) -> Result<Report> {
        match self.sandboxes.journal(id, false).await {
            Err(Refusal { kind: Kind::Ended(..), .. }) => {}
            journal => return Ok(journal?.into_report()),
        }
        let ended = self.end_of(id).await?;
        let last_state = self.catalog.last_states.get(self.team(), &ended.sandbox).await?;
        let (at, cause, fault) = (ended.ended_at, ended.cause, ended.blame());
        Ok(Report {
            end: Some(Ending { at, cause, fault, detail: ended.detail }),
            last_state_until: last_state.map(|last| last.until),
            ..self.catalog.ends.history(&ended.sandbox).await?.unwrap_or_default()
        })
    }

    /// Starts a sandbox from a last state, without its volumes and labels, so that it joins no run.
    pub async fn start_last_state(
        &self,
        id: &str,
        timeout_seconds: u32,
        key: Option<String>,
    ) -> Result<Arc<Sandbox>> {
        limits::timeout(timeout_seconds)?;
        let none = || {
            Refusal::new(Kind::NotFound, format!("no last state of the sandbox {id:.40} is kept"))
                .hint("an admin has a team keep them with `aenv team set --keep-last-states`")
        };
        let last =
            self.catalog.last_states.get(self.team(), &id.parse().map_err(|_| none())?).await?;
        let LastState { team, template, alias, settings, snapshot, .. } = last.ok_or_else(none)?;
        let settings = Settings {
            metadata: [(ORIGIN_LABEL.to_owned(), id.to_owned())].into(),
            timeout_seconds,
            on_timeout: OnTimeout::Kill,
            mounts: Vec::new(),
            ..settings
        };
        let manifest = self.whole_manifest(&snapshot).await?.ok_or_else(none)?;
        let (lineage, key) = (Lineage::default(), key.map(|key| format!("last state {id} {key}")));
        let child = Child { team, template, alias, manifest, settings, lineage, key };
        let started = self.cluster.start_many(&child, 1).await.remove(0);
        started.map_err(|refusal| refusal.cannot(format_args!("start the last state of {id}")))
    }

    /// Oldest first, also for a sandbox that has ended. With the key of a `command`, it gives only
    /// those that the command may have felt, which is all of them if its start is not on record.
    pub async fn disturbances(&self, id: &str, command: Option<&str>) -> Result<Vec<Reported>> {
        let mut all = match self.sandboxes.sandbox(id).await {
            Ok(sandbox) => {
                reported(self.node.disturbances(&sandbox).await?, sandbox.rolled_back_at)
            }
            Err(Refusal { kind: Kind::Ended(..), .. }) => {
                let ended = self.end_of(id).await?;
                let all = self.catalog.disturbances.list(&ended.sandbox).await?;
                reported(all, ended.rolled_back_at)
            }
            Err(refusal) => return Err(refusal),
        };
        if let Some(key) = command.filter(|_| !all.is_empty())
            && let Some(start) = self.report(id).await?.history.starts_of(key).pop()
        {
            all.retain(|it| it.lasting || it.disturbance.until >= start);
        }
        Ok(all)
    }
}

fn reported(all: Vec<Disturbance>, rolled_back_at: Option<Time>) -> Vec<Reported> {
    let report =
        |it: Disturbance| Reported { lasting: it.is_lasting(rolled_back_at), disturbance: it };
    all.into_iter().map(report).collect()
}
