//! Locks that keep two callers from doing the same work at once, on one node or across a cluster.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use aenv_catalog::{Catalog, CatalogError};
use aenv_types::random_hex;
use futures_util::FutureExt;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

/// A dead node's locks are free after this long.
const LASTS: Duration = Duration::from_secs(15);
const RENEWED_EVERY: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A lock for each key within this process. Each exists only while somebody wants it.
#[derive(Debug, Default)]
pub struct KeyedLock(parking_lot::Mutex<HashMap<String, Weak<AsyncMutex<()>>>>);

impl KeyedLock {
    pub async fn lock(&self, key: &str) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.0.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(key).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(key.to_owned(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}

/// A lock from [`Locks`], which is released when this is dropped.
#[derive(Debug)]
pub struct WorkLock {
    _here: OwnedMutexGuard<()>,
    _everywhere: Option<DropGuard>,
}

/// A lock for each key, which on a node of a cluster holds against all other nodes too.
#[derive(Debug)]
pub struct Locks {
    catalog: Catalog,
    local: KeyedLock,
    tasks: TaskTracker,
}

impl Locks {
    /// The tasks that renew and release locks are spawned on `tasks`.
    pub fn new(catalog: Catalog, tasks: TaskTracker) -> Self {
        Self { catalog, local: KeyedLock::default(), tasks }
    }

    /// Takes a lock that holds within this node alone.
    pub async fn lock_here(&self, key: &str) -> OwnedMutexGuard<()> {
        self.local.lock(key).await
    }

    /// Waits until nobody in the cluster has the lock for `key`, and takes it.
    pub async fn lock(&self, key: &str) -> Result<WorkLock, CatalogError> {
        let (mut here, mut pause) = (self.local.lock(key).await, FIRST_PAUSE);
        loop {
            here = match self.widen(key, here).await? {
                Ok(lock) => return Ok(lock),
                Err(here) => here,
            };
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Returns `None` if somebody else has the lock.
    pub async fn try_lock(&self, key: &str) -> Result<Option<WorkLock>, CatalogError> {
        let Some(here) = self.local.lock(key).now_or_never() else { return Ok(None) };
        Ok(self.widen(key, here).await?.ok())
    }

    /// Extends the local lock `here` to the cluster, or gives it back if another node has the lock.
    async fn widen(
        &self,
        key: &str,
        here: OwnedMutexGuard<()>,
    ) -> Result<Result<WorkLock, OwnedMutexGuard<()>>, CatalogError> {
        if self.catalog.node().is_none() {
            return Ok(Ok(WorkLock { _here: here, _everywhere: None }));
        }
        let (catalog, token) = (self.catalog.clone(), random_hex::<12>());
        if !catalog.locks.take(key, &token, LASTS).await? {
            return Ok(Err(here));
        }
        let ended = CancellationToken::new();
        self.tasks.spawn(keep(catalog, key.to_owned(), token, ended.clone()));
        Ok(Ok(WorkLock { _here: here, _everywhere: Some(ended.drop_guard()) }))
    }
}

/// Renews a lock until `ended`, and releases it. After a failure the lock lapses by itself.
async fn keep(catalog: Catalog, key: String, token: String, ended: CancellationToken) {
    while ended.run_until_cancelled(tokio::time::sleep(RENEWED_EVERY)).await.is_some() {
        let _ = catalog.locks.take(&key, &token, LASTS).await;
    }
    let _ = catalog.locks.release(&key, &token).await;
}
