//! Volumes, and which sandboxes mount them.

use aenv_types::{SandboxId, Team, VolumeId};

use crate::database::{Database, On, Result, Tx, parse, set_aside, sql};
use crate::quotas::{Quotas, Stock};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    pub id: VolumeId,
    pub team: Team,
    pub name: String,
    /// The token gives access to the volume's files, and to nothing else.
    pub token: String,
}

/// The answer to [`Volumes::remove`].
#[derive(Debug, PartialEq, Eq)]
pub enum VolumeRemoval {
    Removed,
    NotFound,
    MountedBy(Vec<SandboxId>),
}

fn read((id, team, name, token): (String, String, String, String)) -> Result<Volume> {
    Ok(Volume { id: parse(&id)?, team: parse(&team)?, name, token })
}

/// Every team's volumes.
#[derive(Clone, Debug)]
pub struct Volumes {
    pub(crate) db: Database,
    pub(crate) quotas: Quotas,
}

impl Volumes {
    /// Adds a volume. False if the name is taken.
    pub async fn add(&self, volume: &Volume) -> Result<bool> {
        let mut tx = self.db.begin().await?;
        self.quotas.admit(&mut tx, &volume.team, Stock::Volumes).await?;
        let insert = sql(
            "INSERT INTO volumes (id, name, token, team) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING",
        );
        let insert = insert.bind(&volume.id).bind(&volume.name).bind(&volume.token);
        let added = insert.bind(&volume.team).run(&mut tx).await? > 0;
        tx.commit().await?;
        Ok(added)
    }

    pub async fn get(&self, id: &VolumeId) -> Result<Option<Volume>> {
        let query = sql("SELECT id, team, name, token FROM volumes WHERE id = $1");
        query.bind(id).row(self.db.reader()).await?.map(read).transpose()
    }

    pub async fn named(&self, team: &Team, name: &str) -> Result<Option<Volume>> {
        let query = sql("SELECT id, team, name, token FROM volumes WHERE name = $1 AND team = $2");
        query.bind(name).bind(team).row(self.db.reader()).await?.map(read).transpose()
    }

    pub async fn list(&self, team: &Team) -> Result<Vec<Volume>> {
        let query = sql("SELECT id, team, name, token FROM volumes WHERE team = $1 ORDER BY name");
        let rows = query.bind(team).rows(self.db.reader()).await?;
        Ok(rows.into_iter().filter_map(|row| set_aside(read(row))).collect())
    }

    pub async fn remove(&self, id: &VolumeId) -> Result<VolumeRemoval> {
        let mut tx = self.db.begin().await?;
        let lock = sql("SELECT 1 FROM volumes WHERE id = $1 FOR UPDATE").bind(id);
        if !lock.exists(&mut tx).await? {
            return Ok(VolumeRemoval::NotFound);
        }
        let query = sql("SELECT sandbox FROM sandbox_volumes WHERE volume = $1");
        let users = query.bind(id).ids(On::Tx(&mut tx)).await?;
        if !users.is_empty() {
            return Ok(VolumeRemoval::MountedBy(users));
        }
        sql("DELETE FROM volumes WHERE id = $1").bind(id).run(&mut tx).await?;
        tx.commit().await?;
        Ok(VolumeRemoval::Removed)
    }
}

/// Keeps the volume for as long as the sandbox is recorded. False if there is no such volume.
pub(crate) async fn attach(tx: &mut Tx, sandbox: &SandboxId, volume: &VolumeId) -> Result<bool> {
    // The update changes nothing, but counts: a volume may be mounted at two paths.
    let insert = sql(
        "INSERT INTO sandbox_volumes (sandbox, volume) SELECT $1, id FROM volumes WHERE id = $2 FOR KEY SHARE
         ON CONFLICT (sandbox, volume) DO UPDATE SET volume = excluded.volume",
    );
    Ok(insert.bind(sandbox).bind(volume).run(&mut *tx).await? > 0)
}
