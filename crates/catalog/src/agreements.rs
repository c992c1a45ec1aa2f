//! Values that one member of a cluster makes up, and all use.

use crate::Catalog;
use crate::database::{Result, sql};

impl Catalog {
    /// The first value that anyone proposed under `name`.
    pub async fn agree(&self, name: &str, proposal: &str) -> Result<String> {
        let insert = sql("INSERT INTO agreements (name, value) VALUES ($1, $2)
             ON CONFLICT (name) DO UPDATE SET value = agreements.value RETURNING value");
        let agreed = insert.bind(name).bind(proposal).value(self.writer()).await?;
        Ok(agreed.ok_or(sqlx::Error::RowNotFound)?)
    }
}
