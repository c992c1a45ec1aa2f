//! Opening the catalog, and the handle that leads to each of its subjects.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use aenv_types::{NodeId, now};

use crate::database::{self, Database, DatabaseUrl, sql};
use crate::error::{CatalogError, OpenError};
use crate::{
    Agreements, Attempts, Audit, Backups, Checkpoints, Contexts, Disturbances, Ends, Events, Holds,
    LastStates, Locks, Logins, Nodes, Owners, Quotas, Replies, Results, Runs, Sandboxes, Secrets,
    Snapshots, Teams, Templates, Uploads, Volumes,
};

/// An open catalog. Its subjects are its fields, as in `catalog.sandboxes.get(id)`.
#[derive(Clone, Debug)]
pub struct Catalog(Arc<Subjects>);

/// The parts of a [`Catalog`]. Code that needs only one can keep a clone of that one.
#[derive(Debug)]
pub struct Subjects {
    pub(crate) db: Database,
    pub agreements: Agreements,
    pub attempts: Attempts,
    pub audit: Audit,
    pub backups: Backups,
    pub checkpoints: Checkpoints,
    pub contexts: Contexts,
    pub disturbances: Disturbances,
    pub ends: Ends,
    pub events: Events,
    pub holds: Holds,
    pub last_states: LastStates,
    pub locks: Locks,
    pub logins: Logins,
    pub nodes: Nodes,
    pub owners: Owners,
    pub quotas: Quotas,
    pub replies: Replies,
    pub results: Results,
    pub runs: Runs,
    pub sandboxes: Sandboxes,
    pub secrets: Secrets,
    pub snapshots: Snapshots,
    pub teams: Teams,
    pub templates: Templates,
    pub uploads: Uploads,
    pub volumes: Volumes,
}

impl std::ops::Deref for Catalog {
    type Target = Subjects;

    fn deref(&self) -> &Subjects {
        &self.0
    }
}

impl Catalog {
    /// Opens the SQLite file at `path`, making or migrating it as needed.
    pub async fn open(path: &Path) -> Result<Self, OpenError> {
        Self::read(Database::open(path).await?).await
    }

    /// Opens a cluster's database, with at most so many connections to it.
    pub async fn connect(url: &DatabaseUrl, connections: usize) -> Result<Self, OpenError> {
        Self::read(Database::connect(url, connections).await?).await
    }

    /// Writes a consistent copy of the SQLite file `from`, which may be in use, to the empty file `to`.
    pub async fn copy(from: &Path, to: &Path) -> Result<(), OpenError> {
        let failed = |source| OpenError::Database { place: from.display().to_string(), source };
        database::copy(from, to).await.map_err(failed)
    }

    async fn read(db: Database) -> Result<Self, OpenError> {
        let teams = Teams::read(db.clone()).await.map_err(OpenError::Roster)?;
        Ok(Self::new(db, teams))
    }

    fn new(db: Database, teams: Teams) -> Self {
        let quotas = Quotas { db: db.clone(), teams: teams.clone() };
        Self(Arc::new(Subjects {
            agreements: Agreements { db: db.clone() },
            attempts: Attempts { db: db.clone(), quotas: quotas.clone() },
            audit: Audit { db: db.clone() },
            backups: Backups { db: db.clone() },
            checkpoints: Checkpoints { db: db.clone(), quotas: quotas.clone() },
            contexts: Contexts { db: db.clone() },
            disturbances: Disturbances { db: db.clone() },
            ends: Ends { db: db.clone() },
            events: Events { db: db.clone() },
            holds: Holds { db: db.clone() },
            last_states: LastStates { db: db.clone(), teams: teams.clone() },
            locks: Locks { db: db.clone() },
            logins: Logins { db: db.clone() },
            nodes: Nodes { db: db.clone() },
            owners: Owners { db: db.clone() },
            replies: Replies { db: db.clone() },
            results: Results { db: db.clone() },
            runs: Runs { db: db.clone() },
            sandboxes: Sandboxes { db: db.clone(), teams: teams.clone(), quotas: quotas.clone() },
            secrets: Secrets { db: db.clone(), quotas: quotas.clone() },
            snapshots: Snapshots { db: db.clone() },
            templates: Templates { db: db.clone(), quotas: quotas.clone() },
            uploads: Uploads { db: db.clone() },
            volumes: Volumes { db: db.clone(), quotas: quotas.clone() },
            quotas,
            teams,
            db,
        }))
    }

    /// The same catalog and connections as `node` uses them. That node owns the sandboxes, snapshots
    /// and work that it adds, and cannot change another node's sandbox.
    pub fn for_node(&self, node: NodeId) -> Self {
        Self::new(self.db.for_node(node), self.teams.clone())
    }

    /// The same catalog over one further connection, for what must not wait behind a burst.
    pub fn with_own_connection(&self) -> Self {
        Self::new(self.db.with_own_connection(), self.teams.clone())
    }

    /// The node that uses this handle. `None` on a single machine and on a gateway.
    pub fn node(&self) -> Option<&NodeId> {
        self.db.node()
    }

    /// Makes every commit so far survive a loss of power.
    pub async fn sync(&self) -> Result<(), CatalogError> {
        self.db.sync().await
    }

    /// Deletes the commit receipts of PostgreSQL connections that have been unused for thirty days.
    pub async fn forget_old_receipts(&self) -> Result<(), CatalogError> {
        let before = now() - Duration::from_hours(30 * 24);
        let forget = sql("DELETE FROM receipts WHERE at < $1").bind(before);
        forget.execute(self.db.writer()).await
    }

    pub async fn close(&self) {
        self.db.close().await;
    }
}
