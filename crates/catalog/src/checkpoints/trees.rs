//! Removing checkpoints from their trees.

use std::collections::{HashMap, HashSet};

use aenv_types::{CheckpointId, SandboxId, Team, Time, now};

use super::Checkpoints;
use crate::database::{Result, Tx, parse, sql};
use crate::holds::{Garbage, Holder, release};

/// Locks a tree's checkpoints. A transaction that needs to be serial must become so first.
pub(crate) async fn lock(tx: &mut Tx, tree: &str) -> Result<()> {
    tx.lock(&format!("tree {tree}")).await
}

/// A checkpoint's id, its parent, and whether it lasts only as long as its tree.
type Link = (String, Option<String>, bool);

async fn links(tx: &mut Tx, tree: &str) -> Result<Vec<Link>> {
    lock(tx, tree).await?;
    let query = sql("SELECT id, parent, name IS NULL FROM checkpoints WHERE tree = $1");
    query.bind(tree).rows(tx).await
}

/// Removes the `doomed` checkpoints. Each survivor's parent becomes its nearest surviving ancestor.
async fn remove(tx: &mut Tx, links: &[Link], doomed: &HashSet<&str>) -> Result<Garbage> {
    let parents: HashMap<_, _> =
        links.iter().map(|(id, parent, _)| (&**id, parent.as_deref())).collect();
    for (id, parent) in parents.iter().filter(|(id, _)| !doomed.contains(**id)) {
        let mut line = std::iter::successors(*parent, |id| *parents.get(id)?).take(links.len());
        let left = line.find(|ancestor| !doomed.contains(ancestor));
        if left != *parent {
            let update = sql("UPDATE checkpoints SET parent = $2 WHERE id = $1").bind(*id);
            update.bind(left.map(str::to_owned)).run(&mut *tx).await?;
        }
    }
    let ids = Vec::from_iter(doomed.iter().copied());
    sql("DELETE FROM checkpoints WHERE id = ANY($1)").bind_list(&ids).run(&mut *tx).await?;
    release(tx, ids.into_iter().map(Holder::checkpoint).collect()).await
}

impl Checkpoints {
    /// Removes a checkpoint and all that descend from it. Gives those that it removed.
    pub async fn remove_subtree(
        &self,
        tree: &SandboxId,
        id: &CheckpointId,
    ) -> Result<(Vec<CheckpointId>, Garbage)> {
        let mut tx = self.db.begin_serial().await?;
        let links = links(&mut tx, tree.as_str()).await?;
        let mut children = HashMap::<_, Vec<_>>::new();
        for (id, parent, _) in &links {
            children.entry(parent.as_deref()).or_default().push(&**id);
        }
        let mut next =
            Vec::from_iter(links.iter().map(|link| &*link.0).find(|it| *it == id.as_str()));
        let mut doomed = HashSet::new();
        while let Some(id) = next.pop() {
            doomed.insert(id);
            next.extend(children.remove(&Some(id)).unwrap_or_default());
        }
        let garbage = remove(&mut tx, &links, &doomed).await?;
        tx.commit().await?;
        Ok((doomed.into_iter().map(parse).collect::<Result<_>>()?, garbage))
    }

    /// Removes the checkpoints that were taken of a run's sandboxes, and gives their number.
    /// `delete` is called with the garbage of each tree.
    pub async fn remove_of_run(
        &self,
        team: &Team,
        run: &str,
        delete: impl Fn(Garbage),
    ) -> Result<usize> {
        let (mut trees, mut count) = (HashMap::<_, HashSet<_>>::new(), 0);
        let all = self.memberships(team).await?;
        for (id, tree, _) in all.iter().filter(|(.., own)| own.as_deref() == Some(run)) {
            trees.entry(tree).or_default().insert(&**id);
        }
        for (tree, doomed) in trees {
            let mut tx = self.db.begin_serial().await?;
            let links = links(&mut tx, tree).await?;
            let garbage = remove(&mut tx, &links, &doomed).await?;
            tx.commit().await?;
            delete(garbage);
            count += doomed.len();
        }
        Ok(count)
    }

    /// Removes the unnamed checkpoints of each tree that has had no sandbox since `empty_before`.
    pub async fn expire(&self, empty_before: Time) -> Result<Garbage> {
        const HAS_SANDBOX: &str = "EXISTS (SELECT 1 FROM sandboxes WHERE tree = trees.id)";
        let mut mark = sql("UPDATE trees SET empty_since = $1 WHERE empty_since IS NULL AND NOT ");
        let mut unmark =
            sql("UPDATE trees SET empty_since = NULL WHERE empty_since IS NOT NULL AND ");
        mark.push(HAS_SANDBOX);
        unmark.push(HAS_SANDBOX);
        mark.bind(now()).run(self.db.writer()).await?;
        unmark.run(self.db.writer()).await?;

        let mut garbage = Garbage::default();
        let empty = sql("SELECT id FROM trees WHERE empty_since <= $1").bind(empty_before);
        for tree in empty.values::<String>(self.db.reader()).await? {
            let mut tx = self.db.begin_serial().await?;
            let links = links(&mut tx, &tree).await?;
            let mut forget = sql("DELETE FROM trees WHERE id = $1 AND empty_since <= $2 AND NOT ");
            forget.push(HAS_SANDBOX);
            if forget.bind(&tree).bind(empty_before).run(&mut tx).await? == 1 {
                let doomed = links.iter().filter(|link| link.2).map(|link| &*link.0).collect();
                garbage.0.extend(remove(&mut tx, &links, &doomed).await?.0);
                tx.commit().await?;
            }
        }
        Ok(garbage)
    }
}
