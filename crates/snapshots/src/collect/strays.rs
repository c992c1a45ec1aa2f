//! Finding a node's stray blobs. In a cluster, another node may release a blob's last hold, and may
//! die before it has deleted the blob.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::Garbage;
use aenv_types::causes;

use crate::collect::Collector;
use crate::error::Result;

const LOOK_EVERY: Duration = Duration::from_secs(10);
/// One look in this many also reviews the cache and the list of peers.
const THOROUGH: u32 = 6;

impl Collector {
    pub(crate) async fn look_for_strays_forever(self: Arc<Self>) {
        for look in (0..THOROUGH).cycle() {
            let looked = async {
                if look == 0 {
                    self.peers.live(LOOK_EVERY).await?;
                    self.review_cache().await?;
                }
                self.delete_released().await
            };
            if let Err(error) = looked.await {
                tracing::warn!("cannot look for blobs that nothing needs: {}", causes(&error));
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    /// Deletes the local files whose last holder another node has released.
    pub(crate) async fn delete_released(&self) -> Result<()> {
        let recorded = self.deleter.recorded.lock().clone();
        let mut held = HashSet::from_iter(self.stores.locally(|store| store.list()).await?);
        let Garbage(mut released) = self.stores.catalog.holds.unheld(held.iter().cloned()).await?;
        released.retain(|blob| held.remove(blob) && recorded.contains(blob));
        self.deleter.delete(Garbage(released)).await?;
        let mut known = self.deleter.recorded.lock();
        known.retain(|blob| !recorded.contains(blob));
        known.extend::<HashSet<_>>(held);
        Ok(())
    }

    /// Drops what has been deleted from the cache, and takes up logins that have been renewed.
    pub(crate) async fn review_cache(&self) -> Result<()> {
        let cached = self.stores.disks.cached().await?;
        if cached.is_empty() {
            return Ok(());
        }
        let Garbage(mut deleted) = self.stores.catalog.holds.unheld(cached.iter().cloned()).await?;
        deleted.retain(|blob| !self.stores.store.contains(blob));
        if !deleted.is_empty() {
            self.deleter.forget_spans(&deleted);
            self.stores.disks.forget(&deleted).await?;
            self.stores.disks.evict(&deleted).await?;
        }
        self.stores.learn_logins(&cached).await
    }
}
