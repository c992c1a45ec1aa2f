//! The stored replies to requests that had an idempotency key.

use aenv_catalog::Catalog;
use aenv_cluster::KeyedLock;

use crate::Result;

#[derive(Debug)]
pub struct Replies {
    catalog: Catalog,
    under_way: KeyedLock,
}

impl Replies {
    pub(super) fn new(catalog: Catalog) -> Self {
        Self { catalog, under_way: KeyedLock::default() }
    }

    /// Waits until no other request of this name is under way in this process.
    pub async fn lock(&self, name: &str) -> impl Send + use<> {
        self.under_way.lock(name).await
    }

    pub async fn find(&self, name: &str) -> Result<Option<String>> {
        Ok(self.catalog.replies.get(name).await?)
    }

    pub async fn keep(&self, name: &str, reply: &str) -> Result<()> {
        Ok(self.catalog.replies.keep(name, reply).await?)
    }
}
