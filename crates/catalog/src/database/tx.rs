//! Transactions.
//!
//! SQLite runs one at a time. PostgreSQL runs them side by side, and each statement sees what has
//! been committed by then, so one that acts on what it has read takes a lock first.

use std::sync::Arc;

use aenv_types::NodeId;
use sqlx::{Sqlite, Transaction};

use super::ballast::Loan;
use super::postgres::Lent;
use super::{Database, Engine, Result, sql};

/// It is rolled back unless it is committed.
#[derive(Debug)]
pub(crate) struct Tx {
    pub(super) open: Open,
    node: Option<Arc<NodeId>>,
    serial: bool,
    _room: Option<Loan>,
}

#[derive(Debug)]
pub(super) enum Open {
    Sqlite(Transaction<'static, Sqlite>),
    Postgres(Box<Lent>),
}

impl Database {
    pub(crate) async fn begin(&self) -> Result<Tx> {
        let (open, _room) = match &self.engine {
            Engine::Sqlite(file) => {
                let tx = file.writer.begin_with("BEGIN IMMEDIATE").await?;
                (Open::Sqlite(tx), Some(file.ballast.lend()))
            }
            Engine::Postgres(pool) => {
                let mut lent = pool.lend().await?;
                lent.begin().await?;
                (Open::Postgres(lent.into()), None)
            }
        };
        Ok(Tx { open, node: self.node.clone(), serial: !self.is_shared(), _room })
    }

    /// Begins one of those that run one at a time in the whole cluster: all that change templates
    /// or levels, or may collect. Starting a sandbox is never one of them.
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

    pub fn is_serial(&self) -> bool {
        self.serial
    }

    /// It must have locked no row that a serial transaction could be waiting for.
    pub async fn become_serial(&mut self) -> Result<()> {
        if !self.serial {
            self.lock("serial").await?;
            self.serial = true;
        }
        Ok(())
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.open, Open::Postgres(_))
    }

    /// What columns named `node` hold for the one that began it.
    pub fn here(&self) -> &str {
        self.node.as_deref().map_or("", NodeId::as_str)
    }

    /// An error means that nothing was changed. While that is unknown, this does not return.
    pub async fn commit(self) -> Result<()> {
        match self.open {
            Open::Sqlite(tx) => Ok(tx.commit().await?),
            Open::Postgres(lent) => lent.commit().await,
        }
    }
}
