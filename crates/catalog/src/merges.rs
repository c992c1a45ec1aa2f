//! Runs of layers that have been merged into one.

use aenv_types::{BlobId, Manifest};

use crate::database::{Result, Tx, encode, parse};
use crate::results::{lookup, remember};
use crate::{Catalog, Holder};

/// How many rounds of merging made a layer. `None` for a template's, which many chains share.
pub type Tier = Option<u32>;

fn key(run: &[BlobId]) -> String {
    format!("merged {}", encode(&run))
}

impl Catalog {
    pub async fn tiers(&self, layers: &[BlobId]) -> Result<Vec<Tier>> {
        let query = sqlx::query_scalar(
            "SELECT CASE WHEN blob IS NULL THEN 0 ELSE tier END
             FROM json_each($1) LEFT JOIN tiers ON blob = value ORDER BY key",
        );
        Ok(query.bind(encode(&layers)).fetch_all(&self.readers).await?)
    }

    pub async fn merged(&self, run: &[BlobId]) -> Result<Option<BlobId>> {
        lookup(&self.readers, &key(run)).await?.as_deref().map(parse).transpose()
    }

    /// `merged` then lives at least as long as the top of `run`, which the caller must be holding.
    pub async fn remember_merged(&self, run: &[BlobId], merged: &BlobId, tier: u32) -> Result<()> {
        let Some(top) = run.last() else { return Ok(()) };
        let mut tx = self.begin().await?;
        remember(&mut tx, &key(run), merged.as_str(), &Holder::blob(top.as_str())).await?;
        let insert = sqlx::query("INSERT INTO tiers (blob, tier) VALUES ($1, $2)");
        insert.bind(merged.as_str()).bind(tier).execute(&mut *tx).await?;
        Ok(tx.commit().await?)
    }
}

/// Keeps the layers of `manifest` out of all later merges.
pub(crate) async fn pin(tx: &mut Tx, manifest: &Manifest) -> Result<()> {
    let layers: Vec<_> = manifest.clone().stacks_mut().flat_map(std::mem::take).collect();
    let insert = sqlx::query(
        "INSERT INTO tiers (blob) SELECT value FROM json_each($1) WHERE TRUE
         ON CONFLICT (blob) DO UPDATE SET tier = NULL",
    );
    insert.bind(encode(&layers)).execute(&mut **tx).await?;
    Ok(())
}
