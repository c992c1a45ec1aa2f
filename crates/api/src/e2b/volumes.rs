//! Volumes. Their files have routes of their own.

use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::auth::{Reader, User};
use crate::error::Result;
use crate::extract::{Body, Path};
use crate::guard::Audited;
use crate::route::{Audit, Place, Routes};
use crate::state::{Api, Shared};

pub(super) fn routes() -> Routes {
    routes! {
        create_volume: Place::AnyNode,
        list_volumes: Place::AnyNode,
        get_volume: Place::AnyNode.audit(Audit::Always),
        delete_volume: Place::AnyNode,
    }
}

#[derive(Serialize, ToSchema)]
struct Volume {
    #[serde(rename = "volumeID")]
    volume_id: String,
    name: String,
}

#[derive(Serialize, ToSchema)]
struct VolumeAndToken {
    #[serde(flatten)]
    volume: Volume,
    /// The bearer token for the volume's files.
    token: String,
    /// Always given: without it an SDK would send the files and the token to E2B's own hosts.
    domain: String,
}

impl VolumeAndToken {
    fn of(api: &Api, aenv_control::Volume { id, name, token, .. }: aenv_control::Volume) -> Self {
        let volume = Volume { volume_id: id.into(), name };
        Self { volume, token, domain: api.info.domain.clone() }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewVolume {
    name: String,
}

/// Make an empty volume.
#[utoipa::path(post, path = "/volumes", request_body = NewVolume, responses((status = 201, body = VolumeAndToken)))]
async fn create_volume(
    Extension(api): Shared,
    User(control): User,
    Body(new): Body<NewVolume>,
) -> Result<(StatusCode, Audited, Json<VolumeAndToken>)> {
    let volume = control.volumes.add_volume(new.name).await?;
    Ok((
        StatusCode::CREATED,
        Audited(volume.id.to_string()),
        Json(VolumeAndToken::of(&api, volume)),
    ))
}

/// List volumes, by name.
#[utoipa::path(get, path = "/volumes", responses((status = 200, body = Vec<Volume>)))]
async fn list_volumes(Reader(control): Reader) -> Result<Json<Vec<Volume>>> {
    let volumes = control.volumes.volumes().await?.into_iter();
    Ok(Json(volumes.map(|v| Volume { volume_id: v.id.into(), name: v.name }).collect()))
}

/// Describe a volume, with its token, which a read-only key may not have.
#[utoipa::path(get, path = "/volumes/{id}", responses((status = 200, body = VolumeAndToken)))]
async fn get_volume(
    Extension(api): Shared,
    User(control): User,
    Path(id): Path<String>,
) -> Result<Json<VolumeAndToken>> {
    Ok(Json(VolumeAndToken::of(&api, control.volumes.volume(&id).await?)))
}

/// Delete a volume and its files, unless a running or paused sandbox mounts it.
#[utoipa::path(delete, path = "/volumes/{id}", responses((status = 204)))]
async fn delete_volume(User(control): User, Path(id): Path<String>) -> Result<StatusCode> {
    control.volumes.delete_volume(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}
