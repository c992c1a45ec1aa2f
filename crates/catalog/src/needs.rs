//! Which blobs are needed, and by whom, in words for users.

use aenv_types::BlobId;

use crate::Catalog;
use crate::database::Result;
use crate::uploads::parse_all;

/// A base layer may be under a million templates.
const MOST_NAMED: u32 = 100;

impl Catalog {
    /// The blobs that anything holds, in the order of their ids.
    pub async fn held_blobs(&self, after: Option<&BlobId>, limit: u32) -> Result<Vec<BlobId>> {
        let query = sqlx::query_scalar(
            "SELECT DISTINCT item FROM holds WHERE item > $1 AND item LIKE '%-%'
             ORDER BY item LIMIT $2",
        );
        let query = query.bind(after.map_or("", BlobId::as_str)).bind(limit);
        parse_all(&query.fetch_all(&self.readers).await?)
    }

    /// Some of the sandboxes, templates and snapshots that hold `blob`, at whatever remove.
    pub async fn needed_by(&self, blob: &BlobId) -> Result<Vec<String>> {
        let query = sqlx::query_scalar(
            "WITH RECURSIVE up (kind, id) AS (
                 SELECT 'blob', $1 UNION
                 SELECT substr(holder, 1, instr(holder, ':') - 1), substr(holder, instr(holder, ':') + 1)
                 FROM up CROSS JOIN holds ON item = up.id LIMIT 100 * $2)
             SELECT 'sandbox ' || id FROM up WHERE kind = 'sandbox'
             UNION
             SELECT CASE t.kind WHEN 'snapshot' THEN 'snapshot ' ELSE 'template ' END
                    || COALESCE(t.name, t.id) || ':' || g.tag
             FROM up CROSS JOIN tags g ON g.build = up.id CROSS JOIN templates t ON t.id = g.template
             WHERE up.kind = 'build' ORDER BY 1 LIMIT $2",
        );
        Ok(query.bind(blob.as_str()).bind(MOST_NAMED).fetch_all(&self.readers).await?)
    }
}
