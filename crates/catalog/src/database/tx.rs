//! Beginning and committing transactions.

use std::sync::Arc;

use aenv_types::NodeId;
use sqlx::{Sqlite, Transaction};

use super::ballast::Loan;
use super::postgres::Lent;
use super::{Database, Engine, Result};

/// A transaction, which is rolled back unless it is committed.
#[derive(Debug)]
pub(crate) struct Tx {
    pub(super) open: Open,
    node: Option<Arc<NodeId>>,
    pub is_serial: bool,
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
        Ok(Tx { open, node: self.node.clone(), is_serial: !self.is_shared(), _room })
    }
}

impl Tx {
    pub fn is_shared(&self) -> bool {
        matches!(self.open, Open::Postgres(_))
    }

    /// Gives [`Database::here`] of the node that began the transaction.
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
