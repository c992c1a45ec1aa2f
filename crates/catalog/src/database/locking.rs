//! The locks that order transactions.
//!
//! SQLite runs one at a time. PostgreSQL runs them side by side, and each statement sees what has
//! been committed by then, so one that acts on what it has read takes a lock first.

use super::{Database, Result, Tx, sql};

impl Database {
    /// Begins a serial transaction, of which one runs at a time in the whole cluster. All that
    /// change templates or levels, or may collect garbage, are serial. A sandbox's start never is.
    pub(crate) async fn begin_serial(&self) -> Result<Tx> {
        let mut tx = self.begin().await?;
        tx.become_serial().await?;
        Ok(tx)
    }
}

impl Tx {
    /// Waits until no other transaction has locked `name`, and keeps it to the end.
    pub async fn lock(&mut self, name: &str) -> Result<()> {
        if self.is_shared() {
            let lock = sql("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))");
            lock.bind(name).run(self).await?;
        }
        Ok(())
    }

    /// The transaction must have locked no row that a serial one could be waiting for.
    pub async fn become_serial(&mut self) -> Result<()> {
        if !self.is_serial {
            self.lock("serial").await?;
            self.is_serial = true;
        }
        Ok(())
    }
}
