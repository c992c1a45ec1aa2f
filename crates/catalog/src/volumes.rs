//! Volumes, and which sandboxes mount them.

use aenv_types::{SandboxId, VolumeId};

use crate::Catalog;
use crate::database::{Result, Tx, parse, set_aside};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    pub id: VolumeId,
    pub name: String,
    /// Gives access to its files, and to nothing else.
    pub token: String,
}

/// The answer to [`Catalog::remove_volume`].
#[derive(Debug, PartialEq, Eq)]
pub enum VolumeRemoval {
    Removed,
    NotFound,
    MountedBy(Vec<SandboxId>),
}

fn read((id, name, token): (String, String, String)) -> Result<Volume> {
    Ok(Volume { id: parse(&id)?, name, token })
}

impl Catalog {
    /// False if the name is taken.
    pub async fn add_volume(&self, volume: &Volume) -> Result<bool> {
        let insert = sqlx::query(
            "INSERT INTO volumes (id, name, token) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
        );
        let insert = insert.bind(volume.id.as_str()).bind(&volume.name).bind(&volume.token);
        Ok(insert.execute(self.writer()).await?.rows_affected() > 0)
    }

    pub async fn volume(&self, id: &VolumeId) -> Result<Option<Volume>> {
        let query = sqlx::query_as("SELECT id, name, token FROM volumes WHERE id = $1");
        query.bind(id.as_str()).fetch_optional(&self.readers).await?.map(read).transpose()
    }

    pub async fn volume_named(&self, name: &str) -> Result<Option<Volume>> {
        let query = sqlx::query_as("SELECT id, name, token FROM volumes WHERE name = $1");
        query.bind(name).fetch_optional(&self.readers).await?.map(read).transpose()
    }

    pub async fn volumes(&self) -> Result<Vec<Volume>> {
        let query = sqlx::query_as("SELECT id, name, token FROM volumes ORDER BY name");
        let rows = query.fetch_all(&self.readers).await?;
        Ok(rows.into_iter().filter_map(|row| set_aside(read(row))).collect())
    }

    pub async fn remove_volume(&self, id: &VolumeId) -> Result<VolumeRemoval> {
        let mut tx = self.begin().await?;
        let query = sqlx::query_scalar("SELECT sandbox FROM sandbox_volumes WHERE volume = $1");
        let users: Vec<String> = query.bind(id.as_str()).fetch_all(&mut *tx).await?;
        if !users.is_empty() {
            return users
                .iter()
                .map(|id| parse(id))
                .collect::<Result<_>>()
                .map(VolumeRemoval::MountedBy);
        }
        let delete = sqlx::query("DELETE FROM volumes WHERE id = $1").bind(id.as_str());
        let found = delete.execute(&mut *tx).await?.rows_affected() > 0;
        tx.commit().await?;
        Ok(if found { VolumeRemoval::Removed } else { VolumeRemoval::NotFound })
    }
}

/// Keeps the volume for as long as the sandbox is recorded. False if there is no such volume.
pub(crate) async fn attach(tx: &mut Tx, sandbox: &SandboxId, volume: &VolumeId) -> Result<bool> {
    // The update changes nothing, but counts: a volume may be mounted at two paths.
    let insert = sqlx::query(
        "INSERT INTO sandbox_volumes (sandbox, volume) SELECT $1, id FROM volumes WHERE id = $2
         ON CONFLICT (sandbox, volume) DO UPDATE SET volume = excluded.volume",
    );
    let insert = insert.bind(sandbox.as_str()).bind(volume.as_str());
    Ok(insert.execute(&mut **tx).await?.rows_affected() > 0)
}
