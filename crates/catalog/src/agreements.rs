//! Values that one member of a cluster generates, and that all members then use.

use aenv_types::BlobId;

use crate::database::{Database, Result, parse, sql};
use crate::holds::{Holder, hold};

/// Named values, of which the first to be proposed holds for ever.
#[derive(Clone, Debug)]
pub struct Agreements {
    pub(crate) db: Database,
}

impl Agreements {
    /// The first value that anyone proposed under `name`.
    pub async fn agree(&self, name: &str, proposal: &str) -> Result<String> {
        let insert = sql("INSERT INTO agreements (name, value) VALUES ($1, $2)
             ON CONFLICT (name) DO UPDATE SET value = agreements.value RETURNING value");
        let agreed = insert.bind(name).bind(proposal).value(self.db.writer()).await?;
        Ok(agreed.ok_or(sqlx::Error::RowNotFound)?)
    }

    /// Like [`Self::agree`], and holds `proposal` for good if it is agreed.
    pub async fn agree_on_blob(&self, name: &str, proposal: &BlobId) -> Result<BlobId> {
        let mut tx = self.db.begin().await?;
        let insert =
            sql("INSERT INTO agreements (name, value) VALUES ($1, $2) ON CONFLICT DO NOTHING");
        if insert.bind(name).bind(proposal).run(&mut tx).await? == 1 {
            hold(&mut tx, &Holder::cluster(), &[proposal.as_str()]).await?;
        }
        tx.commit().await?;
        parse(&self.agree(name, proposal.as_str()).await?)
    }

    pub async fn get(&self, name: &str) -> Result<Option<String>> {
        sql("SELECT value FROM agreements WHERE name = $1").bind(name).value(self.db.reader()).await
    }
}
