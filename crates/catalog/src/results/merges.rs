//! Adjacent layers that have been merged into one.

use aenv_types::BlobId;

use super::{Results, lookup, remember};
use crate::database::{Result, encode, parse, sql};
use crate::holds::Holder;

/// How many rounds of merging made a layer. `None` for a template's, which many chains share.
pub type Tier = Option<u32>;

fn key(layers: &[BlobId]) -> String {
    format!("merged {}", encode(&layers))
}

impl Results {
    pub async fn tiers(&self, layers: &[BlobId]) -> Result<Vec<Tier>> {
        let query = sql("SELECT CASE WHEN blob IS NULL THEN 0 ELSE tier END
             FROM each($1) LEFT JOIN tiers ON blob = value ORDER BY key");
        let tiers = query.bind_list(layers).values::<Option<i64>>(self.db.reader()).await?;
        Ok(tiers.into_iter().map(|tier| tier?.try_into().ok()).collect())
    }

    pub async fn merged(&self, layers: &[BlobId]) -> Result<Option<BlobId>> {
        lookup(self.db.reader(), &key(layers)).await?.as_deref().map(parse).transpose()
    }

    /// Remembers that `merged` replaces the layers `old`. It then lives at least as long as the top
    /// one of those, which the caller must be holding.
    pub async fn remember_merged(&self, old: &[BlobId], merged: &BlobId, tier: u32) -> Result<()> {
        let Some(top) = old.last() else { return Ok(()) };
        let mut tx = self.db.begin().await?;
        remember(&mut tx, &key(old), merged.as_str(), &Holder::blob(top.as_str())).await?;
        let insert = sql("INSERT INTO tiers (blob, tier) VALUES ($1, $2)");
        insert.bind(merged).bind(tier).run(&mut tx).await?;
        tx.commit().await
    }
}
