//! Templates. Each has tags, a tag points at a build, and a build holds a snapshot.

mod expiries;

use aenv_types::{BuildId, SnapshotId, Team, TemplateId, Time, now};

use crate::database::{Database, Query, Result, Tx, parse, set_aside, sql, time};
use crate::holds::{Garbage, Holder, hold, release};
use crate::page::{Cursor, Page, PageRequest};
use crate::quotas::Quotas;
use crate::{Snapshot, snapshots};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TemplateKind {
    /// Made from an image. Its memory is a fresh boot, and can be made again.
    Image,
    /// Captured from a sandbox. Its memory is the user's state.
    Snapshot,
}

impl TemplateKind {
    fn name(self) -> &'static str {
        match self {
            Self::Image => "image",
            Self::Snapshot => "snapshot",
        }
    }
}

/// A build, with its template and one of its tags.
#[derive(Clone, Debug)]
pub struct Build {
    pub id: BuildId,
    pub tag: String,
    pub source: String,
    pub created_at: Time,
    pub snapshot: Snapshot,
    pub template: TemplateId,
    pub team: Team,
    /// Every team may start it.
    pub shared: bool,
    pub name: Option<String>,
    pub kind: TemplateKind,
    pub template_created_at: Time,
    pub spawn_count: i64,
    pub last_spawned_at: Option<Time>,
}

/// The team that names a template, and whether the caller may replace a shared one.
#[derive(Clone, Copy, Debug)]
pub struct Owner<'a> {
    pub team: &'a Team,
    pub may_change_shared: bool,
}

#[derive(Debug)]
pub struct NewBuild<'a> {
    pub owner: Owner<'a>,
    pub name: Option<&'a str>,
    pub tag: &'a str,
    pub kind: TemplateKind,
    pub source: &'a str,
    /// The caller must be holding this snapshot.
    pub snapshot: &'a SnapshotId,
}

#[derive(Debug)]
pub enum Published {
    /// The new build, and the blobs that only the tag's previous build needed.
    As(Box<Build>, Garbage),
    /// The name belongs to a template of the other kind, or to a shared one.
    NameTaken,
}

#[derive(Debug, Default)]
pub struct BuildFilter<'a> {
    /// Without it, a name is the asking team's own if it has one, and else the shared one.
    pub owner: Option<&'a Team>,
    pub kind: Option<TemplateKind>,
    /// A template's id or name.
    pub template: Option<&'a str>,
    /// A tag, or a build's id.
    pub tag: Option<&'a str>,
    pub source: Option<&'a str>,
    /// Leaves each template as if it had never been started. The count is half the cost of a lookup.
    pub uncounted: bool,
}

const SELECT: &str = "
    SELECT b.id, g.tag, b.source, b.created_at, s.id, s.record, s.level, s.node,
           t.id, t.team, t.shared, t.name, t.kind, t.created_at,";

fn select(uncounted: bool) -> Query {
    let mut query = sql(SELECT);
    query.push(match uncounted {
        true => " CAST(NULL AS BIGINT), CAST(NULL AS BIGINT)",
        false => {
            " (SELECT CAST(SUM(count) AS BIGINT) FROM spawns WHERE template = t.id),
            (SELECT MAX(last_at) FROM spawns WHERE template = t.id)"
        }
    });
    query.push(
        " FROM templates t JOIN tags g ON g.template = t.id JOIN builds b ON b.id = g.build
        JOIN snapshots s ON s.id = b.snapshot WHERE TRUE",
    );
    query
}

const UNLESS_HIDDEN: &str = " AND (t.team = $1 OR NOT EXISTS (SELECT 1 FROM templates own
    JOIN builds ON builds.template = own.id WHERE own.name = t.name AND own.team = $1)))";

#[rustfmt::skip]
type Row = (
    String, String, String, i64, String, String, String, String,
    String, String, bool, Option<String>, String, i64, Option<i64>, Option<i64>,
);

/// The templates and named snapshots, with their tags and builds.
#[derive(Clone, Debug)]
pub struct Templates {
    pub(crate) db: Database,
    pub(crate) quotas: Quotas,
}

impl Templates {
    /// Points a tag at a new build, making the template if the name is new.
    pub async fn publish(&self, new: &NewBuild<'_>) -> Result<Published> {
        self.publish_expiring(new, None).await
    }

    /// Like [`Self::publish`]. With `unused_seconds`, a template that has no expiry of its own gets
    /// that one in the same transaction.
    pub async fn publish_expiring(
        &self,
        new: &NewBuild<'_>,
        unused_seconds: Option<u32>,
    ) -> Result<Published> {
        let mut tx = self.db.begin_serial().await?;
        let before = self.quotas.templates_counted(&mut tx, new.owner.team).await?;
        let Some(template) = claim_name(&mut tx, new.owner, new.name, new.kind).await? else {
            return Ok(Published::NameTaken);
        };
        let build = BuildId::random();
        add_build(&mut tx, &template, &build, &[new.tag], new.source, new.snapshot).await?;
        if let Some(seconds) = unused_seconds {
            let expire = sql("INSERT INTO expiries (template, seconds, set_at) VALUES ($1, $2, 0)
                 ON CONFLICT (template) DO NOTHING");
            expire.bind(&template).bind(seconds).run(&mut tx).await?;
        }
        let garbage = prune(&mut tx, &template).await?;
        self.quotas.check_templates(&mut tx, new.owner.team, before).await?;
        let mut query = select(false);
        query.push(" AND b.id = ").push_bind(&build);
        let build = read(query.row(&mut tx).await?.ok_or(sqlx::Error::RowNotFound)?)?;
        tx.commit().await?;
        Ok(Published::As(build.into(), garbage))
    }

    /// One entry for each tag that matches, among the team's own templates and the shared ones.
    pub async fn builds(
        &self,
        team: &Team,
        filter: &BuildFilter<'_>,
        page: &PageRequest,
    ) -> Result<Page<Build>> {
        let mut query = select(filter.uncounted).bind(team);
        query.push(" AND (t.team = $1 OR t.shared)");
        if let Some(owner) = filter.owner {
            query.push(" AND t.team = ").push_bind(owner);
        }
        if let Some(kind) = filter.kind {
            query.push(" AND t.kind = ").push_bind(kind.name());
        }
        if let Some(template) = filter.template {
            query.push(" AND (t.id = ").push_bind(template);
            query.push(" OR t.name = ").push_bind(template);
            query.push(if filter.owner.is_some() { ")" } else { UNLESS_HIDDEN });
        }
        if let Some(tag) = filter.tag {
            query.push(" AND (g.tag = ").push_bind(tag);
            query.push(" OR b.id = ").push_bind(tag).push(")");
        }
        if let Some(source) = filter.source {
            query.push(" AND b.source = ").push_bind(source);
        }
        page.finish(&mut query, "b.created_at", "b.id || g.tag");
        let cursor = |(id, tag, _, at, ..): &Row| Cursor { micros: *at, id: format!("{id}{tag}") };
        Ok(page.page(query.rows(self.db.reader()).await?, cursor, |row| set_aside(read(row))))
    }

    /// The names of the templates that the team can see, in no order, for correcting a typo.
    pub async fn names(&self, team: &Team, limit: u32) -> Result<Vec<String>> {
        let query = sql(
            "SELECT name FROM templates WHERE name IS NOT NULL AND (team = $1 OR shared) LIMIT $2",
        );
        query.bind(team).bind(limit).values(self.db.reader()).await
    }

    /// Shares a template or stops sharing it. False if another template of the same name is shared.
    pub async fn set_shared(&self, template: &TemplateId, shared: bool) -> Result<bool> {
        let mut tx = self.db.begin_serial().await?;
        let taken = sql("SELECT 1 FROM templates t JOIN templates other ON other.name = t.name
             WHERE t.id = $1 AND other.id <> $1 AND other.shared");
        if shared && taken.bind(template).exists(&mut tx).await? {
            return Ok(false);
        }
        let set = sql("UPDATE templates SET shared = $2 WHERE id = $1");
        set.bind(template).bind(shared).run(&mut tx).await?;
        tx.commit().await?;
        Ok(true)
    }

    /// Points more tags at a build. `None` if it has gone.
    pub async fn add_tags(&self, build: &BuildId, tags: &[&str]) -> Result<Option<Garbage>> {
        let mut tx = self.db.begin_serial().await?;
        let query = sql("SELECT template FROM builds WHERE id = $1");
        let template: Option<String> = query.bind(build).value(&mut tx).await?;
        let Some(template) = template else { return Ok(None) };
        point(&mut tx, &template, build, tags).await?;
        let garbage = prune(&mut tx, &template).await?;
        tx.commit().await?;
        Ok(Some(garbage))
    }

    /// Removes one tag or all of a template, and the template with its last tag. `None` if nothing
    /// matched.
    pub async fn remove_tags(
        &self,
        template: &TemplateId,
        tag: Option<&str>,
    ) -> Result<Option<Garbage>> {
        let mut tx = self.db.begin_serial().await?;
        let tags = sql("DELETE FROM tags WHERE template = $1
             AND ($2 IS NULL OR tag = $2 OR build = $2) RETURNING template");
        let mut removed: Vec<String> = tags.bind(template).bind(tag).values(&mut tx).await?;
        if tag.is_none() {
            let attempts = sql("DELETE FROM attempts WHERE template = $1 RETURNING template");
            removed.extend(attempts.bind(template).values::<String>(&mut tx).await?);
        }
        let Some(template) = removed.first() else { return Ok(None) };
        let garbage = prune(&mut tx, template).await?;
        tx.commit().await?;
        Ok(Some(garbage))
    }
}

/// The id of the template with this name, which is made if it is new. `None` if it is in use and of
/// the other kind, or is shared and may not be changed.
pub(crate) async fn claim_name(
    tx: &mut Tx,
    owner: Owner<'_>,
    name: Option<&str>,
    kind: TemplateKind,
) -> Result<Option<String>> {
    let claim =
        sql("INSERT INTO templates (id, name, kind, created_at, team) VALUES ($1, $2, $3, $4, $5)
         ON CONFLICT (name, team) DO UPDATE SET kind = excluded.kind
         WHERE ($6 OR NOT templates.shared) AND (templates.kind = excluded.kind
         OR NOT EXISTS (SELECT 1 FROM builds WHERE template = templates.id)
         AND NOT EXISTS (SELECT 1 FROM attempts WHERE template = templates.id AND NOT ended))
         RETURNING id");
    let claim = claim.bind(String::from(TemplateId::random())).bind(name).bind(kind.name());
    let claim = claim.bind(now()).bind(owner.team);
    claim.bind(owner.may_change_shared).value(&mut *tx).await
}

pub(crate) async fn add_build(
    tx: &mut Tx,
    template: &str,
    build: &BuildId,
    tags: &[&str],
    source: &str,
    snapshot: &SnapshotId,
) -> Result<()> {
    let insert = sql(
        "INSERT INTO builds (id, template, snapshot, source, created_at) VALUES ($1, $2, $3, $4, $5)",
    );
    let insert = insert.bind(build).bind(template).bind(snapshot);
    insert.bind(source).bind(now()).run(&mut *tx).await?;
    hold(tx, &Holder::build(build), &[snapshot.as_str()]).await?;
    point(tx, template, build, tags).await
}

async fn point(tx: &mut Tx, template: &str, build: &BuildId, tags: &[&str]) -> Result<()> {
    for tag in tags {
        let insert = sql("INSERT INTO tags (template, tag, build) VALUES ($1, $2, $3)
             ON CONFLICT (template, tag) DO UPDATE SET build = excluded.build");
        insert.bind(template).bind(*tag).bind(build).run(&mut *tx).await?;
    }
    Ok(())
}

/// Removes the builds that have no tag, and the template if it has none left or under way.
pub(crate) async fn prune(tx: &mut Tx, template: &str) -> Result<Garbage> {
    let untagged = sql("DELETE FROM builds WHERE template = $1
         AND id NOT IN (SELECT build FROM tags WHERE template = $1) RETURNING id");
    let builds: Vec<String> = untagged.bind(template).values(&mut *tx).await?;
    let empty = "DELETE FROM templates WHERE id = $1
                 AND NOT EXISTS (SELECT 1 FROM builds WHERE template = $1)
                 AND NOT EXISTS (SELECT 1 FROM attempts WHERE template = $1 AND NOT ended)";
    sql(empty).bind(template).run(&mut *tx).await?;
    let holders = builds.iter().map(|id| Ok(Holder::build(&parse(id)?))).collect::<Result<_>>()?;
    release(tx, holders).await
}

fn read(row: Row) -> Result<Build> {
    let (id, tag, source, created_at, snapshot, record, level, node, ..) = row;
    let (.., template, team, shared, name, kind, template_created_at, spawn_count, last_spawned_at) =
        row;
    let is_image = kind == TemplateKind::Image.name();
    Ok(Build {
        id: parse(&id)?,
        tag,
        source,
        created_at: time(created_at),
        snapshot: snapshots::read(&snapshot, &record, &level, &node)?,
        template: parse(&template)?,
        team: parse(&team)?,
        shared,
        name,
        kind: if is_image { TemplateKind::Image } else { TemplateKind::Snapshot },
        template_created_at: time(template_created_at),
        spawn_count: spawn_count.unwrap_or(0),
        last_spawned_at: last_spawned_at.map(time),
    })
}
