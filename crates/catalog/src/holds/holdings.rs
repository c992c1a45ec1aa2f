//! Which blobs each template, run and tree of a team needs, and which of them nothing else does.

use std::collections::{BTreeMap, HashMap, HashSet};

use aenv_types::runs::RUN_KEY;
use aenv_types::storage::HoldingKind;
use aenv_types::{BlobId, Team};

use super::WORK;
use crate::Catalog;
use crate::database::{Result, sql};

/// A holder of one of these kinds stands for an item, and lets go when that item is deleted.
const ITEM_HOLDERS: [&str; 4] = ["snapshot", "unsynced", "unstored", "blob"];

#[derive(Debug)]
pub struct HeldBlobs {
    pub kind: HoldingKind,
    pub name: String,
    pub all: Vec<BlobId>,
    /// Those that deleting it would free.
    pub own: Vec<BlobId>,
}

/// The table of holds, in which an item's own holders go by the item's id.
struct Graph<'a> {
    held: HashMap<&'a str, Vec<&'a str>>,
    /// How many lasting holds each item has.
    holds: HashMap<&'a str, usize>,
}

impl<'a> Graph<'a> {
    /// Operations under way are left out, because they only put off a deletion.
    fn new(rows: &'a [(String, String)]) -> Self {
        let (mut held, mut roots) = (HashMap::<_, Vec<_>>::new(), HashSet::new());
        for (holder, item) in rows.iter().filter(|(holder, _)| !holder.starts_with(WORK)) {
            let of_item = holder.split_once(':').filter(|(kind, _)| ITEM_HOLDERS.contains(kind));
            held.entry(of_item.map_or(&**holder, |(_, id)| id)).or_default().push(&**item);
            roots.extend(of_item.is_none().then_some(&**holder));
        }
        let graph = Self { held, holds: HashMap::new() };
        Self { holds: graph.follow(roots, |_, count| count == 1), ..graph }
    }

    /// Counts the holds that lead down from `roots`. It goes on below an item when `descends` says
    /// so, given the count of that item until then.
    fn follow<'r>(
        &self,
        roots: impl IntoIterator<Item = &'r str>,
        descends: impl Fn(&str, usize) -> bool,
    ) -> HashMap<&'a str, usize> {
        let mut next = Vec::from_iter(roots.into_iter().filter_map(|root| self.held.get(root)));
        let mut counts = HashMap::new();
        while let Some(items) = next.pop() {
            for &item in items {
                let count = counts.entry(item).and_modify(|count| *count += 1).or_insert(1);
                next.extend(self.held.get(item).filter(|_| descends(item, *count)));
            }
        }
        counts
    }

    /// The blobs that `roots` need, and those that only they do.
    fn blobs_of(&self, roots: &[String]) -> (Vec<BlobId>, Vec<BlobId>) {
        let roots = || roots.iter().map(String::as_str);
        let is_last = |item: &str, count| self.holds.get(item) == Some(&count);
        let all = self.follow(roots(), |_, count| count == 1).into_keys();
        let own =
            self.follow(roots(), is_last).into_iter().filter(|&(it, count)| is_last(it, count));
        (all.flat_map(str::parse).collect(), own.flat_map(|(item, _)| item.parse()).collect())
    }
}

impl Catalog {
    /// It reads every hold of every team, so it is for a person's request and not for a timer.
    pub async fn holdings(&self, team: &Team) -> Result<Vec<HeldBlobs>> {
        let (db, mut groups) = (&self.db, BTreeMap::<_, Vec<_>>::new());
        let mut add = |kind, name, holder| groups.entry((kind, name)).or_default().push(holder);

        let builds = sql("SELECT t.kind = 'image', COALESCE(t.name, t.id), b.id
             FROM builds b JOIN templates t ON t.id = b.template WHERE t.team = $1");
        for (is_image, name, id) in
            builds.bind(team).rows::<(bool, String, String)>(db.reader()).await?
        {
            let kind = if is_image { HoldingKind::Template } else { HoldingKind::Snapshot };
            add(kind, name, format!("build:{id}"));
        }
        let sandboxes = sql("SELECT id, tree, value FROM sandboxes
             LEFT JOIN sandbox_metadata ON sandbox = id AND key = $2 WHERE team = $1");
        let sandboxes = sandboxes.bind(team).bind(RUN_KEY).rows(db.reader()).await?;
        let checkpoints = self.checkpoints.memberships(team).await?;
        let with_checkpoints = HashSet::<_>::from_iter(checkpoints.iter().map(|it| it.1.clone()));
        for (kind, members) in [("sandbox", sandboxes), ("checkpoint", checkpoints)] {
            for (id, tree, run) in members {
                if run.is_none() || with_checkpoints.contains(&tree) {
                    add(HoldingKind::Tree, tree, format!("{kind}:{id}"));
                }
                if let Some(run) = run {
                    add(HoldingKind::Run, run, format!("{kind}:{id}"));
                }
            }
        }

        let rows = sql("SELECT holder, item FROM holds").rows(db.reader()).await?;
        let walk = tokio::task::spawn_blocking(move || {
            let graph = Graph::new(&rows);
            let describe = |((kind, name), roots): (_, Vec<String>)| {
                let (all, own) = graph.blobs_of(&roots);
                HeldBlobs { kind, name, all, own }
            };
            groups.into_iter().map(describe).collect()
        });
        Ok(walk.await.map_err(|error| sqlx::Error::Io(error.into()))?)
    }
}
