//! Which blobs are needed, and by whom, in words for users.

use std::collections::HashSet;

use aenv_types::BlobId;

use super::Holds;
use crate::database::{Result, sql};

/// A base layer may be under a million templates.
const MOST_NAMED: usize = 100;
const MOST_SEEN: u32 = 10_000;

impl Holds {
    /// The blobs that anything holds, in the order of their ids.
    pub async fn held_blobs(&self, after: Option<&BlobId>, limit: u32) -> Result<Vec<BlobId>> {
        let query = sql("SELECT DISTINCT item FROM holds WHERE item > $1 AND item LIKE '%-%'
             ORDER BY item LIMIT $2");
        query.bind(after.map_or("", BlobId::as_str)).bind(limit).ids(self.db.reader()).await
    }

    /// Some of the sandboxes, templates and snapshots that hold `blob`, directly or not.
    pub async fn needed_by(&self, blob: &BlobId) -> Result<Vec<String>> {
        let (mut seen, mut items) = (HashSet::new(), vec![blob.to_string()]);
        let (mut names, mut builds) = (Vec::new(), Vec::new());
        while !items.is_empty() && seen.len() < MOST_SEEN as usize {
            let query = sql("SELECT holder FROM holds WHERE item = ANY($1) LIMIT $2");
            let query = query.bind_list(std::mem::take(&mut items)).bind(MOST_SEEN);
            for holder in query.values::<String>(self.db.reader()).await? {
                match holder.split_once(':').filter(|_| seen.insert(holder.clone())) {
                    Some((kind @ ("sandbox" | "checkpoint" | "last-state"), id)) => {
                        names.push(format!("{kind} {id}"))
                    }
                    Some(("build", id)) => builds.push(id.to_owned()),
                    Some((_, id)) => items.push(id.to_owned()),
                    None => {}
                }
            }
        }
        let tags = sql("SELECT CASE t.kind WHEN 'snapshot' THEN 'snapshot ' ELSE 'template ' END
                    || COALESCE(t.name, t.id) || ':' || g.tag
             FROM tags g JOIN templates t ON t.id = g.template WHERE g.build = ANY($1)");
        names.extend(tags.bind_list(builds).values::<String>(self.db.reader()).await?);
        names.sort();
        names.truncate(MOST_NAMED);
        Ok(names)
    }
}
