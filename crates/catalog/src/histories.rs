//! What sandboxes did that have ended.

use aenv_types::end::Ended;
use aenv_types::history::Report;
use aenv_types::sandbox::Journal;
use aenv_types::{SandboxId, Time};

use crate::Catalog;
use crate::database::{Result, Tx, decode, encode, set_aside, sql};
use crate::ends::FORGOTTEN_AT_ONCE;

pub(crate) async fn record(tx: &mut Tx, ended: &Ended, journal: Journal) -> Result<()> {
    if !journal.history.is_empty() {
        let insert = sql("INSERT INTO histories (sandbox, ended_at, record) VALUES ($1, $2, $3)");
        let insert = insert.bind(ended.sandbox.as_str()).bind(ended.ended_at.timestamp_micros());
        insert.bind(encode(&journal.into_report())).run(tx).await?;
    }
    Ok(())
}

impl Catalog {
    /// The caller must have found its end within the team.
    pub async fn history(&self, id: &SandboxId) -> Result<Option<Report>> {
        let query = sql("SELECT record FROM histories WHERE sandbox = $1").bind(id.as_str());
        let record: Option<String> = query.value(self.reader()).await?;
        Ok(record.and_then(|record| set_aside(decode(id.as_str(), &record))))
    }

    pub async fn forget_histories(&self, before: Time) -> Result<()> {
        let delete = sql("DELETE FROM histories WHERE sandbox IN
             (SELECT sandbox FROM histories WHERE ended_at < $1 LIMIT $2 FOR UPDATE SKIP LOCKED)");
        let delete = delete.bind(before.timestamp_micros()).bind(FORGOTTEN_AT_ONCE);
        while delete.clone().run(self.writer()).await? > 0 {}
        Ok(())
    }
}
