//! Waiting until a snapshot is safe enough.

use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::Level;
use aenv_types::SnapshotId;
use aenv_types::peers::PeerCall;
use aenv_types::{Kind, Refusable};

use super::Failure;
use super::depot::Depot;
use super::fleet::LONG;
use super::uploads::Urgency;
use crate::Node;

#[derive(Debug, thiserror::Error)]
pub enum WaitError {
    #[error("the server has no shared store, so nothing becomes `stored`")]
    NoSharedStore,
    #[error("it is torn: the host went down before it was on the disk")]
    Torn,
    #[error("the server is stopping")]
    Stopping,
    #[error(transparent)]
    Failed(#[from] Failure),
}

impl Refusable for WaitError {
    fn kind(&self) -> Kind {
        match self {
            Self::NoSharedStore => Kind::Invalid,
            Self::Torn => Kind::Fault,
            Self::Stopping => Kind::Stopping,
            Self::Failed(error) => error.kind(),
        }
    }

    fn hint(&self) -> Option<String> {
        match self {
            Self::NoSharedStore => Some("give `aenv serve` a --store, or wait for `synced`".into()),
            Self::Failed(error) => error.hint(),
            Self::Torn | Self::Stopping => None,
        }
    }
}

impl Node {
    pub fn check_level(&self, wanted: Level) -> Result<(), WaitError> {
        if wanted == Level::Stored && self.parts.config.storage.shared.is_none() {
            return Err(WaitError::NoSharedStore);
        }
        Ok(())
    }

    /// Raises the snapshot to `wanted` ahead of others. Gives its level when that is done or
    /// `limit` has passed, or `None` if it has gone.
    pub async fn reach(
        &self,
        id: &SnapshotId,
        wanted: Level,
        limit: Duration,
    ) -> Result<Option<Level>, WaitError> {
        self.check_level(wanted)?;
        let depot = &self.parts.keeper.depot;
        // A task of its own, so that no upload is cut short because its caller has given up.
        let (raiser, raised) = (Arc::clone(depot), id.clone());
        let raising = async move { raiser.raise(&raised, wanted).await };
        let raising = tokio::spawn(self.stopping.clone().run_until_cancelled_owned(raising));
        if let Ok(raised) = tokio::time::timeout(limit, raising).await {
            raised.ok().flatten().ok_or(WaitError::Stopping)??;
        }
        let level = depot.catalog.snapshots.level(id).await.map_err(Failure::from)?;
        if level == Some(Level::Torn) {
            return Err(WaitError::Torn);
        }
        // The record of a level must be as safe as the level.
        depot.catalog.sync().await.map_err(Failure::from)?;
        Ok(level)
    }
}

impl Depot {
    /// Only the node that wrote a snapshot can raise it.
    pub async fn raise(&self, id: &SnapshotId, wanted: Level) -> Result<(), Failure> {
        let writer = match self.catalog.snapshots.whereabouts(id).await? {
            Some((level, Some(writer))) if level != Level::Torn && level < wanted => writer,
            Some((_, None)) => return self.raise_own(id, wanted).await,
            _ => return Ok(()),
        };
        let raised = self.ask(&writer, &PeerCall::Raise(id.clone(), wanted), LONG).await;
        // A node that is stopping uploads what it has, and answers nobody.
        if raised.is_err()
            && self.catalog.snapshots.level(id).await?.is_none_or(|level| level >= wanted)
        {
            return Ok(());
        }
        raised
    }

    pub async fn raise_own(&self, id: &SnapshotId, wanted: Level) -> Result<(), Failure> {
        if wanted >= Level::Synced
            && let Err(error) = self.sync(id).await
            && self.catalog.snapshots.level(id).await? == Some(Level::Written)
        {
            return Err(error);
        }
        if wanted == Level::Stored && self.catalog.snapshots.level(id).await? == Some(Level::Synced)
        {
            self.store_snapshot(id, Urgency::Awaited).await?;
        }
        Ok(())
    }
}
