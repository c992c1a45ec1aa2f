//! Levels, and the upkeep of the store.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_catalog::{Build, TemplateKind};
use aenv_node::Host;
use aenv_snapshots::Failure;
use aenv_types::storage::{Collected, Holding, Level, Safety, Usage, Verified};
use aenv_types::{Manifest, Refusal, SandboxId, SnapshotId};
use tokio::io::AsyncRead;

use crate::Result;
use crate::cluster::Cluster;
use crate::jobs::{Job, Jobs};
use crate::sandboxes::Sandboxes;
use crate::templates::Templates;
pub use aenv_snapshots::Archive;

const MOST_WAIT: Duration = Duration::from_secs(600);

/// Whose snapshot is meant.
#[derive(Clone, Copy, Debug)]
pub enum Subject<'a> {
    /// The latest capture of the sandbox with this id.
    Sandbox(&'a str),
    Template(&'a str),
}

subject! {
    /// How safe snapshots are, their export and import, and the upkeep of the store.
    pub struct Storage {
        jobs: Jobs,
        templates: Templates,
        sandboxes: Sandboxes,
        host: Arc<Host>,
        cluster: Cluster,
    }
}

impl Storage {
    pub fn check_level(&self, wanted: Level) -> Result<()> {
        if wanted == Level::Torn {
            return Err(Refusal::invalid("the levels to wait for are written, synced and stored"));
        }
        Ok(self.host.snapshots.levels.check_level(wanted)?)
    }

    /// With `wait`, it returns once that level is reached or that long has passed.
    pub async fn safety(
        &self,
        subject: Subject<'_>,
        wait: Option<(Level, Duration)>,
    ) -> Result<Safety> {
        if let Some((wanted, limit)) = wait {
            self.check_level(wanted)?;
            if limit > MOST_WAIT {
                let most = MOST_WAIT.as_secs();
                return Err(Refusal::invalid(format!("one request waits at most {most} s")));
            }
        }
        let (start, mut gone) = (Instant::now(), None);
        loop {
            let snapshot = self.snapshot_of(subject).await?;
            let level = match wait {
                None => self.catalog.snapshots.level(&snapshot).await?,
                Some((wanted, limit)) => {
                    let left = limit.saturating_sub(start.elapsed());
                    let reached = self.host.snapshots.levels.reach(&snapshot, wanted, left).await;
                    reached.map_err(cannot(format_args!("make snapshot {snapshot} {wanted}")))?
                }
            };
            match level {
                Some(level) => return Ok(Safety { snapshot, level }),
                None if gone.as_ref() == Some(&snapshot) => return Err(Failure::Gone.into()),
                // A later capture has taken its place.
                None => gone = Some(snapshot),
            }
        }
    }

    /// The manifest of a template or a snapshot. `action` is what a refusal says has failed.
    async fn manifest(&self, name: &str, action: &str) -> Result<Manifest> {
        Ok(self.templates.named(name, action).await?.snapshot.manifest)
    }

    async fn snapshot_of(&self, subject: Subject<'_>) -> Result<SnapshotId> {
        match subject {
            Subject::Template(name) => Ok(self.manifest(name, "find").await?.id),
            Subject::Sandbox(id) => {
                let sandbox = self.sandboxes.sandbox(id).await?;
                // The catalog has a capture a moment before a running sandbox shows it.
                let recorded = self.catalog.sandboxes.get(&sandbox.id).await?;
                Ok(recorded.map_or_else(|| sandbox.snapshot.clone(), |sandbox| sandbox.snapshot))
            }
        }
    }

    pub async fn sandbox_levels(&self, ids: &[SandboxId]) -> Result<BTreeMap<SandboxId, Level>> {
        Ok(self.catalog.snapshots.sandbox_levels(self.team(), ids).await?)
    }

    pub async fn usage(&self) -> Result<Usage> {
        self.host.snapshots.reports.usage().await.map_err(cannot("measure the store"))
    }

    /// What each of the team's templates, runs and trees stores, those that would free most first.
    pub async fn holdings(&self) -> Result<Vec<Holding>> {
        // Each call has the holds of all teams in memory, so only one runs at a time.
        static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let (_slot, _turn) = (self.jobs.begin(Job::Transfer)?, TURN.lock().await);
        let held = self.catalog.holdings(self.team()).await?;
        let blobs = BTreeSet::from_iter(held.iter().flat_map(|it| &it.all));
        let sizes = self.host.snapshots.stores.sizes(blobs.into_iter().cloned().collect()).await;
        let sizes = sizes.map_err(cannot("measure the store"))?;
        let sum = |blobs: Vec<_>| blobs.iter().filter_map(|blob| sizes.get(blob)).sum();
        let mut holdings = Vec::from_iter(held.into_iter().map(|it| Holding {
            kind: it.kind,
            name: it.name,
            bytes: sum(it.all),
            own_bytes: sum(it.own),
        }));
        holdings.sort_by_key(|it| std::cmp::Reverse(it.own_bytes));
        Ok(holdings)
    }

    pub async fn collect(&self, unknown: bool) -> Result<Collected> {
        self.cluster.release_blobs().await;
        self.host.snapshots.collector.collect(unknown).await.map_err(cannot("collect"))
    }

    /// With no names it checks every blob.
    pub async fn verify(&self, names: &[String]) -> Result<Verified> {
        let mut blobs = BTreeSet::new();
        for name in names {
            blobs.extend(self.manifest(name, "verify").await?.blobs().cloned());
        }
        let only = (!names.is_empty()).then(|| Vec::from_iter(blobs));
        self.host.snapshots.reports.verify(only).await.map_err(cannot("verify the store"))
    }

    pub async fn prefetch(&self, name: &str, whole: bool) -> Result<()> {
        let manifest = self.manifest(name, "prefetch").await?;
        let fetched = self.host.snapshots.loader.prefetch(&manifest, whole).await;
        fetched.map_err(cannot(format!("prefetch `{name}`")))
    }

    pub async fn export(&self, name: &str) -> Result<Archive> {
        let manifest = self.manifest(name, "export").await?;
        let _slot = self.jobs.begin(Job::Transfer)?;
        let archive = self.host.snapshots.archives.export(manifest).await;
        archive.map_err(cannot(format!("export `{name}`")))
    }

    pub async fn import(&self, name: Option<&str>, file: impl AsyncRead + Unpin) -> Result<Build> {
        let imported = async {
            let name = self.templates.check_snapshot_name(name).await?;
            let _slot = self.jobs.begin(Job::Transfer)?;
            let check_size = |machine| self.host.config.capacity.check(machine);
            let (manifest, _hold) = self.host.snapshots.archives.import(file, check_size).await?;
            let kind = TemplateKind::Snapshot;
            self.templates.publish(name.as_ref(), kind, "imported", &manifest.id, None).await
        };
        imported.await.map_err(|refusal| refusal.cannot("import a snapshot"))
    }
}

fn cannot<E: Into<Refusal>>(action: impl std::fmt::Display) -> impl FnOnce(E) -> Refusal {
    move |error| error.into().cannot(action)
}
