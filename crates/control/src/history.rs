//! Looking back at what a sandbox did, and starting another from its last state.

use std::sync::Arc;

use aenv_cluster::Child;
use aenv_types::checkpoint::Lineage;
use aenv_types::history::{Ending, LastState, Report};
use aenv_types::sandbox::{OnTimeout, Sandbox, Settings};

use crate::{Control, Kind, Refusal, Result, limits};

/// In the metadata of a sandbox that was started from a last state.
const ORIGIN_LABEL: &str = "last-state-of";

impl Control {
    pub async fn sandbox_history(&self, id: &str) -> Result<Report> {
        Ok(Report { disturbances: self.disturbances(id, None).await?, ..self.report(id).await? })
    }

    /// Its history without its disturbances.
    pub(crate) async fn report(&self, id: &str) -> Result<Report> {
        match self.journal(id, false).await {
            Err(Refusal { kind: Kind::Ended(..), .. }) => {}
            journal => return Ok(journal?.into_report()),
        }
        let ended = self.end_of(id).await?;
        let last_state = self.catalog.last_states.get(self.team(), &ended.sandbox).await?;
        Ok(Report {
            end: Some(Ending {
                at: ended.ended_at,
                cause: ended.cause,
                fault: ended.blame(),
                detail: ended.detail,
            }),
            last_state_until: last_state.map(|last| last.until),
            ..self.catalog.ends.history(&ended.sandbox).await?.unwrap_or_default()
        })
    }

    /// It has no volumes and none of the old labels, so that it disturbs no run.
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
        let started = self.plane.start_children(&child, 1).await.remove(0);
        started.map_err(|refusal| refusal.cannot(format_args!("start the last state of {id}")))
    }
}
