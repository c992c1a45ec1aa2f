//! The audit log.

use aenv_types::access::AuditEntry;
use aenv_types::{KeyId, Team, Time};
use sha2::{Digest, Sha256};

use crate::database::{Database, Result, encode, sql};
use crate::page::{Page, PageRequest};

/// A delete holds SQLite's one writer, which a start needs too.
const DELETED_AT_ONCE: u32 = 256;

#[derive(Debug, Default)]
pub struct AuditFilter {
    pub team: Option<Team>,
    pub key: Option<KeyId>,
    pub since: Option<Time>,
}

/// The entries of the audit log.
#[derive(Clone, Debug)]
pub struct Audit {
    pub(crate) db: Database,
}

impl Audit {
    /// An entry's id is its hash, so a batch whose fate is not known can be sent again.
    pub async fn append(&self, entries: &[AuditEntry]) -> Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        let mut tx = self.db.begin().await?;
        // Chunks are short, since each number of rows is another statement to prepare and keep.
        for part in entries.chunks(16) {
            let mut insert = sql("INSERT INTO audit (at, id, team, api_key, record) VALUES ");
            for (n, entry) in part.iter().enumerate() {
                let record = encode(entry);
                insert.push(if n == 0 { "(" } else { ", (" }).push_bind(entry.at);
                insert.push(", ").push_bind(hex::encode(&Sha256::digest(&record)[..8]));
                insert.push(", ").push_bind(entry.team.as_ref().map_or("", Team::as_str));
                insert.push(", ").push_bind(entry.key.as_ref().map_or("", KeyId::as_str));
                insert.push(", ").push_bind(record).push(")");
            }
            insert.push(" ON CONFLICT DO NOTHING");
            insert.run(&mut tx).await?;
        }
        tx.commit().await
    }

    /// Keeps a team's newest entries, so that no team can push another's out.
    pub async fn trim(&self, team: Option<&Team>, kept: u32) -> Result<()> {
        let team = team.map_or("", Team::as_str);
        let last = sql("SELECT at FROM audit WHERE team = $1 ORDER BY at DESC LIMIT 1 OFFSET $2");
        let Some(last) = last.bind(team).bind(kept).value::<i64>(self.db.reader()).await? else {
            return Ok(());
        };
        let delete = sql("DELETE FROM audit WHERE (at, id) IN
             (SELECT at, id FROM audit WHERE team = $1 AND at <= $2 ORDER BY at LIMIT $3)");
        delete.bind(team).bind(last).bind(DELETED_AT_ONCE).run_in_batches(&self.db).await
    }

    pub async fn list(&self, filter: &AuditFilter, page: &PageRequest) -> Result<Page<AuditEntry>> {
        let mut query = sql("SELECT at, id, record FROM audit WHERE TRUE");
        if let Some(team) = &filter.team {
            query.push(" AND team = ").push_bind(team);
        }
        if let Some(key) = &filter.key {
            query.push(" AND api_key = ").push_bind(key);
        }
        if let Some(since) = filter.since {
            query.push(" AND at >= ").push_bind(since);
        }
        page.records(query, "at", "id", &self.db).await
    }
}
