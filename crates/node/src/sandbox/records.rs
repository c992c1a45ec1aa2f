//! What a sandbox leaves behind: its history, its last state, and events for its team.

use std::collections::HashSet;
use std::time::Duration;

use aenv_catalog::{BuildFilter, FinalRecords, PageRequest};
use aenv_snapshots::WaitError;
use aenv_types::event::{Event, EventKind};
use aenv_types::history::LastState;
use aenv_types::sandbox::{Journal, LogLevel, Sandbox, State};
use aenv_types::{MIB, Manifest, Team, causes, now};

use super::Keep;
use super::task::{Result, Task};
use crate::End;
use crate::host::Config;
use crate::metrics::Phases;

impl Task {
    /// The part of the journal that the catalog lacks, with what the present guest has shown.
    pub(super) async fn unsaved_journal(&self) -> Journal {
        let mut journal = self.notes.journal().clone();
        if let Some(period) = &self.period {
            journal.history.append(period.guest.observed().await);
        }
        journal
    }

    /// Like [`Self::end_period`], but first keeps the guest's history, as the sandbox goes on.
    pub(super) async fn retire_period(&mut self, why: End) {
        if let Some(period) = &self.period {
            let (observed, ()) = tokio::join!(period.guest.observed(), period.guest.watched.look());
            self.notes.journal().history.append(observed);
        }
        self.end_period(why);
    }

    pub(super) async fn announce(&self, kind: EventKind, sandbox: &Sandbox) {
        let catalog = self.host.catalog();
        if catalog.teams.webhook(&sandbox.team).is_some()
            && let Err(error) = catalog.events.add(&Event::new(kind, sandbox)).await
        {
            self.report("cannot queue an event for its webhook", &error.into());
        }
    }

    /// Gathers what is kept of a sandbox that ends. The guest may be left stopped.
    pub(super) async fn final_records(&mut self, why: &End) -> FinalRecords {
        let mut last_state = None;
        if matches!(why, End::Killed | End::TimedOut | End::Abandoned) {
            // A failure here must not keep the sandbox from ending.
            let kept = Box::pin(self.last_state()).await;
            last_state = kept
                .inspect_err(|it| self.report("cannot keep its last state", it))
                .unwrap_or(None);
        }
        let (journal, ()) = tokio::join!(self.unsaved_journal(), self.host.watch.look());
        let disturbances = self.sandbox().await.map(|it| self.host.watch.unsaved(&it));
        FinalRecords { journal, last_state, disturbances: disturbances.unwrap_or_default() }
    }

    async fn last_state(&mut self) -> Result<Option<LastState>> {
        let roster = self.host.catalog().teams.roster();
        if roster.teams.values().all(|team| team.settings.last_states.is_none()) {
            return Ok(None);
        }
        let Ok(sandbox) = self.sandbox().await else { return Ok(None) };
        let limits = roster.settings(&sandbox.team).and_then(|settings| settings.last_states);
        let Some(limits) = limits.filter(|_| sandbox.state != State::Starting) else {
            return Ok(None);
        };
        let manifest = match self.period {
            Some(_) => {
                self.host.snapshots.stores.check_room()?;
                self.capture(Keep::Everything, State::Running, None, &mut Phases::begin()).await?
            }
            None => self.manifest(&sandbox.snapshot).await?,
        };
        let bytes = self.own_bytes(&sandbox, &manifest).await?;
        if bytes > u64::from(limits.mib) * MIB {
            let (own, most) = (bytes / MIB, limits.mib);
            let message = format!("its last state has {own} MiB, and its team keeps {most}");
            self.notes.log(LogLevel::Error, &message);
            return Ok(None);
        }
        Ok(Some(LastState {
            sandbox: sandbox.id.clone(),
            team: sandbox.team.clone(),
            snapshot: manifest.id,
            template: sandbox.template.clone(),
            alias: sandbox.alias.clone(),
            settings: sandbox.settings.clone(),
            until: now() + Duration::from_secs(limits.seconds.into()),
            bytes,
        }))
    }

    /// The size of the blobs that its template does not have.
    async fn own_bytes(&self, sandbox: &Sandbox, manifest: &Manifest) -> Result<u64> {
        let Config { catalog, system, .. } = &self.host.config;
        let template = Some(sandbox.template.as_str());
        let filter = BuildFilter { template, uncounted: true, ..BuildFilter::default() };
        let builds =
            catalog.templates.builds(&sandbox.team, &filter, &PageRequest::ALL).await?.items;
        let mut common = HashSet::from([&system.modules]);
        common.extend(builds.iter().flat_map(|build| build.snapshot.manifest.blobs()));
        let own = Vec::from_iter(manifest.blobs().filter(|blob| !common.contains(blob)).cloned());
        Ok(self.host.snapshots.stores.sizes(own).await.map_err(WaitError::from)?.values().sum())
    }

    /// Makes room for the last state that was just recorded.
    pub(super) async fn trim_last_states(&self, team: &Team) {
        match self.host.catalog().last_states.trim(team).await {
            Ok(garbage) => self.host.snapshots.queue.delete(garbage),
            Err(error) => tracing::warn!(%team, "cannot drop old last states: {}", causes(&error)),
        }
    }
}
