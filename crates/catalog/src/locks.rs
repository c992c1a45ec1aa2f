//! Locks on work that only one node of a cluster should do at a time.
//!
//! They go by the nodes' own clocks and only save work: two nodes that both have a lock do no harm.

use std::time::Duration;

use aenv_types::now;

use crate::database::{Database, Result, indexable, sql};

/// Named locks that lapse unless their holder renews them.
#[derive(Clone, Debug)]
pub struct Locks {
    pub(crate) db: Database,
}

impl Locks {
    /// Takes the lock for `length` from now, unless it is another token's and has not lapsed.
    pub async fn take(&self, key: &str, token: &str, length: Duration) -> Result<bool> {
        let take = sql("INSERT INTO turns (key, token, until) VALUES ($1, $2, $3)
             ON CONFLICT (key) DO UPDATE SET token = excluded.token, until = excluded.until
             WHERE turns.token = excluded.token OR turns.until < $4");
        let time = now();
        let take = take.bind(indexable(key)).bind(token).bind(time + length).bind(time);
        Ok(take.run(self.db.writer()).await? == 1)
    }

    pub async fn release(&self, key: &str, token: &str) -> Result<()> {
        let end = sql("DELETE FROM turns WHERE key = $1 AND token = $2");
        end.bind(indexable(key)).bind(token).execute(self.db.writer()).await
    }

    pub async fn is_taken(&self, key: &str) -> Result<bool> {
        let query = sql("SELECT 1 FROM turns WHERE key = $1 AND until >= $2");
        query.bind(indexable(key)).bind(now()).exists(self.db.reader()).await
    }

    /// Forgets the locks that lapsed without being released.
    pub async fn forget_lapsed(&self) -> Result<()> {
        sql("DELETE FROM turns WHERE until < $1").bind(now()).execute(self.db.writer()).await
    }
}
