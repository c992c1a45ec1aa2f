//! Turns at work that only one node of a cluster should do at a time.
//!
//! They go by the nodes' own clocks and only save work: two that both have a turn do no harm.

use std::time::Duration;

use aenv_types::now;

use crate::Catalog;
use crate::database::{Result, indexable, sql};

impl Catalog {
    /// Takes the turn for `length` from now, unless it is another token's and has not lapsed.
    pub async fn take_turn(&self, key: &str, token: &str, length: Duration) -> Result<bool> {
        let take = sql("INSERT INTO turns (key, token, until) VALUES ($1, $2, $3)
             ON CONFLICT (key) DO UPDATE SET token = excluded.token, until = excluded.until
             WHERE turns.token = excluded.token OR turns.until < $4");
        let (time, take) = (now(), take.bind(indexable(key)).bind(token));
        let take = take.bind((time + length).timestamp_micros()).bind(time.timestamp_micros());
        Ok(take.run(self.writer()).await? == 1)
    }

    pub async fn end_turn(&self, key: &str, token: &str) -> Result<()> {
        let end = sql("DELETE FROM turns WHERE key = $1 AND token = $2");
        end.bind(indexable(key)).bind(token).run(self.writer()).await.map(drop)
    }

    pub async fn is_turn_taken(&self, key: &str) -> Result<bool> {
        let query = sql("SELECT 1 FROM turns WHERE key = $1 AND until >= $2");
        query.bind(indexable(key)).bind(now().timestamp_micros()).exists(self.reader()).await
    }

    /// Forgets the turns that lapsed without being ended.
    pub async fn forget_lapsed_turns(&self) -> Result<()> {
        let forget = sql("DELETE FROM turns WHERE until < $1").bind(now().timestamp_micros());
        forget.run(self.writer()).await.map(drop)
    }
}
