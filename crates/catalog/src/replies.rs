//! The replies to requests that had an idempotency key, for when those are sent again.

use aenv_types::{Time, now};

use crate::database::{Database, FORGOTTEN_AT_ONCE, Result, sql};

/// The stored replies, by the names that the caller gives them.
#[derive(Clone, Debug)]
pub struct Replies {
    pub(crate) db: Database,
}

impl Replies {
    pub async fn get(&self, name: &str) -> Result<Option<String>> {
        sql("SELECT reply FROM replies WHERE name = $1").bind(name).value(self.db.reader()).await
    }

    pub async fn keep(&self, name: &str, reply: &str) -> Result<()> {
        let insert = sql("INSERT INTO replies (name, at, reply) VALUES ($1, $2, $3)
             ON CONFLICT (name) DO NOTHING");
        insert.bind(name).bind(now()).bind(reply).execute(self.db.writer()).await
    }

    pub async fn forget(&self, before: Time) -> Result<()> {
        let delete = sql("DELETE FROM replies WHERE name IN
             (SELECT name FROM replies WHERE at < $1 LIMIT $2 FOR UPDATE SKIP LOCKED)");
        delete.bind(before).bind(FORGOTTEN_AT_ONCE).run_in_batches(&self.db).await
    }
}
