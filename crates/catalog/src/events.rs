//! The events that wait for a team's webhook.

use aenv_types::event::Event;
use aenv_types::{Team, Time, now};

use crate::database::{Database, On, Result, encode, sql};

#[derive(Debug)]
pub struct Due {
    pub id: String,
    /// How many tries to send the event have failed.
    pub tries: u32,
    /// The event as JSON, exactly as it is sent.
    pub body: String,
}

pub(crate) async fn add(on: impl Into<On<'_>>, event: &Event) -> Result<()> {
    let insert = sql(
        "INSERT INTO events (id, team, at, due_at, tries, record) VALUES ($1, $2, $3, $3, 0, $4)",
    );
    let insert = insert.bind(&event.id).bind(&event.team).bind(event.timestamp);
    insert.bind(encode(event)).execute(on).await
}

/// The queue of events for all webhooks.
#[derive(Clone, Debug)]
pub struct Events {
    pub(crate) db: Database,
}

impl Events {
    pub async fn add(&self, event: &Event) -> Result<()> {
        add(self.db.writer(), event).await
    }

    pub async fn due(&self, team: &Team, limit: u32) -> Result<Vec<Due>> {
        let query = sql("SELECT id, tries, record FROM events WHERE team = $1 AND due_at <= $2
             ORDER BY due_at LIMIT $3");
        let query = query.bind(team).bind(now()).bind(limit);
        let rows: Vec<(String, i64, String)> = query.rows(self.db.reader()).await?;
        let due = |(id, tries, body)| Due { id, tries: u32::try_from(tries).unwrap_or(0), body };
        Ok(rows.into_iter().map(due).collect())
    }

    pub async fn postpone(&self, id: &str, until: Time) -> Result<()> {
        let update = sql("UPDATE events SET due_at = $2, tries = tries + 1 WHERE id = $1").bind(id);
        update.bind(until).execute(self.db.writer()).await
    }

    pub async fn remove(&self, ids: &[&str]) -> Result<()> {
        sql("DELETE FROM events WHERE id = ANY($1)").bind_list(ids).execute(self.db.writer()).await
    }

    /// Deletes events older than `before` or beyond each team's newest `most`, and counts them.
    pub async fn forget(&self, before: Time, most: u32) -> Result<u64> {
        let delete = sql("DELETE FROM events WHERE id IN (SELECT id FROM (SELECT id, at,
                 ROW_NUMBER() OVER (PARTITION BY team ORDER BY at DESC) AS place FROM events) AS waiting
             WHERE at < $1 OR place > $2)");
        delete.bind(before).bind(most).run(self.db.writer()).await
    }
}
