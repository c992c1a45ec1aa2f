//! Keeping two callers from making the same thing at once, on this node or across a cluster.

use std::time::Duration;

use aenv_catalog::{Catalog, CatalogError};
use aenv_types::random_hex;
use futures_util::FutureExt;
use tokio::sync::OwnedMutexGuard;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::parts::Parts;
use crate::{Node, PrepareError};

/// A dead node's turns are free after this long.
const LASTS: Duration = Duration::from_secs(15);
const RENEWED_EVERY: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// It ends when it is dropped.
#[derive(Debug)]
pub struct Turn {
    _here: OwnedMutexGuard<()>,
    _everywhere: Option<DropGuard>,
}

impl Node {
    /// Waits until nobody in the cluster has the turn for `key`, and takes it.
    pub async fn turn(&self, key: &str) -> Result<Turn, PrepareError> {
        Ok(self.unless_stopping(self.parts.turn(key)).await??)
    }
}

impl Parts {
    pub(crate) async fn turn(&self, key: &str) -> Result<Turn, CatalogError> {
        let (mut here, mut pause) = (self.making.lock(key).await, FIRST_PAUSE);
        loop {
            here = match self.widen(key, here).await? {
                Ok(turn) => return Ok(turn),
                Err(here) => here,
            };
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// `None` if another has it.
    pub(crate) async fn turn_if_free(&self, key: &str) -> Result<Option<Turn>, CatalogError> {
        let Some(here) = self.making.lock(key).now_or_never() else { return Ok(None) };
        Ok(self.widen(key, here).await?.ok())
    }

    /// Gives `here` back if another node has the turn.
    async fn widen(
        &self,
        key: &str,
        here: OwnedMutexGuard<()>,
    ) -> Result<Result<Turn, OwnedMutexGuard<()>>, CatalogError> {
        if !self.keeper.depot.is_clustered() {
            return Ok(Ok(Turn { _here: here, _everywhere: None }));
        }
        let (catalog, token) = (self.config.catalog.clone(), random_hex::<12>());
        if !catalog.locks.take(key, &token, LASTS).await? {
            return Ok(Err(here));
        }
        let ended = CancellationToken::new();
        self.tasks.spawn(keep(catalog, key.to_owned(), token, ended.clone()));
        Ok(Ok(Turn { _here: here, _everywhere: Some(ended.drop_guard()) }))
    }
}

/// A turn that cannot be renewed or ended lapses by itself.
async fn keep(catalog: Catalog, key: String, token: String, ended: CancellationToken) {
    while ended.run_until_cancelled(tokio::time::sleep(RENEWED_EVERY)).await.is_some() {
        let _ = catalog.locks.take(&key, &token, LASTS).await;
    }
    let _ = catalog.locks.release(&key, &token).await;
}
