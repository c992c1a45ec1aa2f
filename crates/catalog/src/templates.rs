//! Templates. Each has tags, a tag points at a build, and a build holds a snapshot.

use aenv_types::{BuildId, SnapshotId, TemplateId, Time, now};
use sqlx::sqlite::SqliteRow;
use sqlx::{QueryBuilder, Row, Sqlite};

use crate::database::{Result, Tx, parse, set_aside, time};
use crate::holds::{hold, release};
use crate::{Catalog, Cursor, Garbage, Holder, Page, PageRequest, Snapshot, snapshots};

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
    pub name: Option<String>,
    pub kind: TemplateKind,
    pub template_created_at: Time,
    pub spawn_count: i64,
    pub last_spawned_at: Option<Time>,
}

#[derive(Debug)]
pub struct NewBuild<'a> {
    pub name: Option<&'a str>,
    pub tag: &'a str,
    pub kind: TemplateKind,
    pub source: &'a str,
    /// The caller must be holding it.
    pub snapshot: &'a SnapshotId,
}

#[derive(Debug)]
pub enum Published {
    /// With what the tag's previous build leaves behind.
    As(Box<Build>, Garbage),
    /// The name belongs to a template of the other kind.
    NameTaken,
}

#[derive(Debug, Default)]
pub struct BuildFilter<'a> {
    pub kind: Option<TemplateKind>,
    /// A template's id or name.
    pub template: Option<&'a str>,
    /// A tag, or a build's id.
    pub tag: Option<&'a str>,
    pub source: Option<&'a str>,
}

const SELECT: &str = "
    SELECT b.id, g.tag, b.source, b.created_at, s.id AS snapshot, s.record, s.level,
           t.id AS template, t.name, t.kind, t.created_at AS template_created_at,
           t.spawn_count, t.last_spawned_at, b.id || g.tag AS position
    FROM templates t JOIN tags g ON g.template = t.id JOIN builds b ON b.id = g.build
    JOIN snapshots s ON s.id = b.snapshot WHERE TRUE";

impl Catalog {
    /// Points a tag at a new build, making the template if the name is new.
    pub async fn publish(&self, new: &NewBuild<'_>) -> Result<Published> {
        let mut tx = self.begin().await?;
        let Some(template) = claim_name(&mut tx, new.name, new.kind).await? else {
            return Ok(Published::NameTaken);
        };
        let build = BuildId::random();
        add_build(&mut tx, &template, &build, &[new.tag], new.source, new.snapshot).await?;
        let garbage = prune(&mut tx, &template).await?;
        let mut query = QueryBuilder::<Sqlite>::new(SELECT);
        let row = query.push(" AND b.id = ").push_bind(build.as_str()).build().fetch_one(&mut *tx);
        let build = read(&row.await?)?;
        tx.commit().await?;
        Ok(Published::As(build.into(), garbage))
    }

    /// One entry for each tag that matches.
    pub async fn builds(
        &self,
        filter: &BuildFilter<'_>,
        page: &PageRequest,
    ) -> Result<Page<Build>> {
        let mut query = QueryBuilder::<Sqlite>::new(SELECT);
        if let Some(kind) = filter.kind {
            query.push(" AND t.kind = ").push_bind(kind.name());
        }
        if let Some(template) = filter.template {
            query.push(" AND (t.id = ").push_bind(template);
            query.push(" OR t.name = ").push_bind(template).push(")");
        }
        if let Some(tag) = filter.tag {
            query
                .push(" AND (g.tag = ")
                .push_bind(tag)
                .push(" OR b.id = ")
                .push_bind(tag)
                .push(")");
        }
        if let Some(source) = filter.source {
            query.push(" AND b.source = ").push_bind(source);
        }
        page.finish(&mut query, "b.created_at", "b.id || g.tag");
        Ok(page.page(
            query.build().fetch_all(&self.readers).await?,
            |row| Cursor { micros: row.get("created_at"), id: row.get("position") },
            |row| set_aside(read(&row)),
        ))
    }

    /// Names, in no order, for suggesting one.
    pub async fn template_names(&self, limit: u32) -> Result<Vec<String>> {
        let query =
            sqlx::query_scalar("SELECT name FROM templates WHERE name IS NOT NULL LIMIT $1");
        Ok(query.bind(limit).fetch_all(&self.readers).await?)
    }

    /// Points more tags at a build. `None` if it has gone.
    pub async fn add_tags(&self, build: &BuildId, tags: &[&str]) -> Result<Option<Garbage>> {
        let mut tx = self.begin().await?;
        let query = sqlx::query_scalar("SELECT template FROM builds WHERE id = $1");
        let template: Option<String> = query.bind(build.as_str()).fetch_optional(&mut *tx).await?;
        let Some(template) = template else { return Ok(None) };
        point(&mut tx, &template, build, tags).await?;
        let garbage = prune(&mut tx, &template).await?;
        tx.commit().await?;
        Ok(Some(garbage))
    }

    /// Removes one tag or all of a template, given by id or name, and the template with its last
    /// tag. `None` if nothing matched.
    pub async fn remove_tags(&self, template: &str, tag: Option<&str>) -> Result<Option<Garbage>> {
        let mut tx = self.begin().await?;
        let mut removed: Vec<String> = sqlx::query_scalar(
            "DELETE FROM tags WHERE template IN (SELECT id FROM templates WHERE id = $1 OR name = $1)
             AND ($2 IS NULL OR tag = $2 OR build = $2) RETURNING template",
        )
        .bind(template)
        .bind(tag)
        .fetch_all(&mut *tx)
        .await?;
        if tag.is_none() {
            let attempts = sqlx::query_scalar::<_, String>(
                "DELETE FROM attempts WHERE template IN
                 (SELECT id FROM templates WHERE id = $1 OR name = $1) RETURNING template",
            );
            removed.extend(attempts.bind(template).fetch_all(&mut *tx).await?);
        }
        let Some(template) = removed.first() else { return Ok(None) };
        let garbage = prune(&mut tx, template).await?;
        tx.commit().await?;
        Ok(Some(garbage))
    }
}

/// The id of the template with this name, which is made if it is new. `None` if it is in use and of
/// the other kind.
pub(crate) async fn claim_name(
    tx: &mut Tx,
    name: Option<&str>,
    kind: TemplateKind,
) -> Result<Option<String>> {
    let claim = sqlx::query_scalar(
        "INSERT INTO templates (id, name, kind, created_at) VALUES ($1, $2, $3, $4)
         ON CONFLICT (name) DO UPDATE SET kind = excluded.kind WHERE kind = excluded.kind
         OR NOT EXISTS (SELECT 1 FROM builds WHERE template = templates.id)
         AND NOT EXISTS (SELECT 1 FROM attempts WHERE template = templates.id AND NOT ended)
         RETURNING id",
    );
    let claim = claim.bind(String::from(TemplateId::random())).bind(name).bind(kind.name());
    Ok(claim.bind(now().timestamp_micros()).fetch_optional(&mut **tx).await?)
}

pub(crate) async fn add_build(
    tx: &mut Tx,
    template: &str,
    build: &BuildId,
    tags: &[&str],
    source: &str,
    snapshot: &SnapshotId,
) -> Result<()> {
    let insert = sqlx::query(
        "INSERT INTO builds (id, template, snapshot, source, created_at) VALUES ($1, $2, $3, $4, $5)",
    );
    let insert = insert.bind(build.as_str()).bind(template).bind(snapshot.as_str());
    insert.bind(source).bind(now().timestamp_micros()).execute(&mut **tx).await?;
    hold(tx, &Holder::build(build), &[snapshot.as_str()]).await?;
    point(tx, template, build, tags).await
}

async fn point(tx: &mut Tx, template: &str, build: &BuildId, tags: &[&str]) -> Result<()> {
    for tag in tags {
        let insert = sqlx::query(
            "INSERT INTO tags (template, tag, build) VALUES ($1, $2, $3)
             ON CONFLICT (template, tag) DO UPDATE SET build = excluded.build",
        );
        insert.bind(template).bind(tag).bind(build.as_str()).execute(&mut **tx).await?;
    }
    Ok(())
}

/// Removes the builds that have no tag, and the template if it has none left or under way.
pub(crate) async fn prune(tx: &mut Tx, template: &str) -> Result<Garbage> {
    let builds: Vec<String> = sqlx::query_scalar(
        "DELETE FROM builds WHERE template = $1
         AND id NOT IN (SELECT build FROM tags WHERE template = $1) RETURNING id",
    )
    .bind(template)
    .fetch_all(&mut **tx)
    .await?;
    let empty = "DELETE FROM templates WHERE id = $1
                 AND NOT EXISTS (SELECT 1 FROM builds WHERE template = $1)
                 AND NOT EXISTS (SELECT 1 FROM attempts WHERE template = $1 AND NOT ended)";
    sqlx::query(empty).bind(template).execute(&mut **tx).await?;
    let holders = builds.iter().map(|id| Ok(Holder::build(&parse(id)?))).collect::<Result<_>>()?;
    release(tx, holders).await
}

fn read(row: &SqliteRow) -> Result<Build> {
    let text = |column: &str| row.try_get::<&str, _>(column);
    let is_image = text("kind")? == TemplateKind::Image.name();
    Ok(Build {
        id: parse(text("id")?)?,
        tag: row.try_get("tag")?,
        source: row.try_get("source")?,
        created_at: time(row.try_get("created_at")?),
        snapshot: snapshots::read(text("snapshot")?, text("record")?, text("level")?)?,
        template: parse(text("template")?)?,
        name: row.try_get("name")?,
        kind: if is_image { TemplateKind::Image } else { TemplateKind::Snapshot },
        template_created_at: time(row.try_get("template_created_at")?),
        spawn_count: row.try_get("spawn_count")?,
        last_spawned_at: row.try_get::<Option<i64>, _>("last_spawned_at")?.map(time),
    })
}
