//! The logins with which any node of a cluster can read a layer that is still in its registry.

use aenv_types::BlobId;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::database::{Database, Result, decode, encode, parse, sql};

/// The login for each blob that is a link to a registry.
#[derive(Clone, Debug)]
pub struct Logins {
    pub(crate) db: Database,
}

impl Logins {
    /// The caller must be holding `link`.
    pub async fn set(&self, link: &BlobId, login: &impl Serialize) -> Result<()> {
        let set = sql("INSERT INTO logins (blob, record) VALUES ($1, $2)
             ON CONFLICT (blob) DO UPDATE SET record = excluded.record");
        set.bind(link).bind(encode(login)).execute(self.db.writer()).await
    }

    /// Those of `blobs` that are uploaded links, with their logins.
    pub async fn of<T: DeserializeOwned>(&self, blobs: &[BlobId]) -> Result<Vec<(BlobId, T)>> {
        let query = sql("SELECT l.blob, l.record FROM logins l JOIN uploads u ON u.blob = l.blob
             WHERE l.blob = ANY($1)");
        let rows: Vec<(String, String)> = query.bind_list(blobs).rows(self.db.reader()).await?;
        rows.iter().map(|(blob, record)| Ok((parse(blob)?, decode(blob, record)?))).collect()
    }
}
