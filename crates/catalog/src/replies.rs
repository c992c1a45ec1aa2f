//! The replies to requests that had an idempotency key, for when those are sent again.

use aenv_types::{Time, now};

use crate::Catalog;
use crate::database::{Result, sql};
use crate::ends::FORGOTTEN_AT_ONCE;

impl Catalog {
    pub async fn reply(&self, name: &str) -> Result<Option<String>> {
        sql("SELECT reply FROM replies WHERE name = $1").bind(name).value(self.reader()).await
    }

    pub async fn keep_reply(&self, name: &str, reply: &str) -> Result<()> {
        let insert = sql("INSERT INTO replies (name, at, reply) VALUES ($1, $2, $3)
             ON CONFLICT (name) DO NOTHING");
        let insert = insert.bind(name).bind(now().timestamp_micros()).bind(reply);
        insert.run(self.writer()).await.map(drop)
    }

    pub async fn forget_replies(&self, before: Time) -> Result<()> {
        let delete = sql("DELETE FROM replies WHERE name IN
             (SELECT name FROM replies WHERE at < $1 LIMIT $2 FOR UPDATE SKIP LOCKED)");
        let delete = delete.bind(before.timestamp_micros()).bind(FORGOTTEN_AT_ONCE);
        while delete.clone().run(self.writer()).await? > 0 {}
        Ok(())
    }
}
