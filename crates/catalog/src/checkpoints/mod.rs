//! Taking checkpoints, finding them, and returning to them.

mod trees;

use aenv_types::checkpoint::{Checkpoint, Tree};
use aenv_types::runs::RUN_KEY;
use aenv_types::sandbox::Sandbox;
use aenv_types::{CheckpointId, SandboxId, Team};

use crate::database::{Database, Result, decode, encode, indexable, parse, set_aside, sql};
use crate::error::OverQuota;
use crate::holds::{Holder, hold};
use crate::page::{Cursor, Page, PageRequest};
use crate::quotas::{Quotas, Stock};
use crate::sandboxes;

#[derive(Debug, Default)]
pub struct CheckpointFilter {
    pub tree: Option<SandboxId>,
    pub name: Option<String>,
}

const SELECT: &str = "SELECT created_at, id, parent, record FROM checkpoints WHERE ";

type Row = (i64, String, Option<String>, String);

fn read((_, id, parent, record): Row) -> Result<Checkpoint> {
    let mut checkpoint: Checkpoint = decode(&id, &record)?;
    checkpoint.info.parent = parent.as_deref().map(parse).transpose()?;
    Ok(checkpoint)
}

/// The checkpoints of every tree.
#[derive(Clone, Debug)]
pub struct Checkpoints {
    pub(crate) db: Database,
    pub(crate) quotas: Quotas,
}

impl Checkpoints {
    /// Records a checkpoint and its sandbox as one step. The caller must be holding its snapshot.
    /// The checkpoint loses its parent if that has been deleted.
    pub async fn add(&self, new: &mut Checkpoint, sandbox: &Sandbox) -> Result<()> {
        let mut tx = self.db.begin().await?;
        let tree = &new.info.tree;
        trees::lock(&mut tx, tree.as_str()).await?;
        self.quotas.admit(&mut tx, &new.team, Stock::Templates).await?;
        let count = sql("SELECT COUNT(*) FROM checkpoints WHERE tree = $1").bind(tree);
        let most = Tree::MOST_CHECKPOINTS;
        if count.value::<i64>(&mut tx).await?.unwrap_or(0) >= most.into() {
            return Err(OverQuota::for_good(&new.team, "checkpoints in a tree", most).into());
        }
        let note = sql("INSERT INTO trees (id) VALUES ($1)
             ON CONFLICT (id) DO UPDATE SET empty_since = NULL");
        note.bind(tree).run(&mut tx).await?;
        let by_id = sql("SELECT 1 FROM checkpoints WHERE id = $1");
        if let Some(parent) = &new.info.parent
            && !by_id.bind(parent).exists(&mut tx).await?
        {
            new.info.parent = None;
        }
        let info = &new.info;
        let insert =
            sql("INSERT INTO checkpoints (id, team, tree, parent, name, created_at, record)
             VALUES ($1, $2, $3, $4, $5, $6, $7)");
        let parent = info.parent.as_ref().map(CheckpointId::as_str);
        let insert = insert.bind(&info.id).bind(&new.team).bind(tree).bind(parent);
        let insert = insert.bind(info.name.as_deref().map(indexable)).bind(info.created_at);
        insert.bind(encode(new)).run(&mut tx).await?;
        hold(&mut tx, &Holder::checkpoint(info.id.as_str()), &[new.snapshot.as_str()]).await?;
        sandboxes::update(&mut tx, sandbox).await?;
        tx.commit().await
    }

    pub async fn get(&self, team: &Team, id: &CheckpointId) -> Result<Option<Checkpoint>> {
        let mut query = sql(SELECT);
        query.push("id = ").push_bind(id);
        let found = query.row(self.db.reader()).await?.map(read).transpose()?;
        Ok(found.filter(|found| found.team == *team))
    }

    pub async fn list(
        &self,
        team: &Team,
        filter: &CheckpointFilter,
        page: &PageRequest,
    ) -> Result<Page<Checkpoint>> {
        let mut query = sql(SELECT);
        match &filter.tree {
            // So that the tree's index is walked, and not the team's.
            Some(tree) => query.push("tree = ").push_bind(tree).push(" AND team || '' = "),
            None => query.push("team = "),
        };
        query.push_bind(team);
        if let Some(name) = &filter.name {
            query.push(" AND name = ").push_bind(indexable(name));
        }
        page.finish(&mut query, "created_at", "id");
        let rows: Vec<Row> = query.rows(self.db.reader()).await?;
        let cursor = |(micros, id, ..): &Row| Cursor { micros: *micros, id: id.clone() };
        Ok(page.page(rows, cursor, |row| set_aside(read(row))))
    }

    /// Each of the team's checkpoints, with its tree and the run that its sandbox was in.
    pub(crate) async fn memberships(
        &self,
        team: &Team,
    ) -> Result<Vec<(String, String, Option<String>)>> {
        let (mut all, mut page) = (Vec::new(), PageRequest { limit: 1000, ..PageRequest::ALL });
        loop {
            let Page { items, next } = self.list(team, &CheckpointFilter::default(), &page).await?;
            all.extend(items.into_iter().map(|mut it| {
                (it.info.id.into(), it.info.tree.into(), it.settings.metadata.remove(RUN_KEY))
            }));
            page.after = next;
            if page.after.is_none() {
                return Ok(all);
            }
        }
    }
}
