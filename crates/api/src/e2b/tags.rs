//! The tags of templates.

use axum::Json;
use axum::http::StatusCode;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::auth::{Reader, User};
use crate::error::Result;
use crate::extract::{Body, Path};
use crate::guard::Audited;
use crate::route::{Place, Routes};

pub(super) fn routes() -> Routes {
    routes! { assign_tags: Place::AnyNode, remove_tags: Place::AnyNode, list_tags: Place::AnyNode }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewTags {
    /// A template, with `:tag` or `:build` or neither.
    target: String,
    tags: Vec<String>,
}

#[derive(Serialize, ToSchema)]
struct AssignedTags {
    #[serde(rename = "buildID")]
    build_id: String,
    tags: Vec<String>,
}

/// Point tags at a build.
#[utoipa::path(post, path = "/templates/tags", request_body = NewTags, responses((status = 201, body = AssignedTags)))]
async fn assign_tags(
    User(control): User,
    Body(new): Body<NewTags>,
) -> Result<(StatusCode, Audited, Json<AssignedTags>)> {
    let (build, tags) = control.tags.add_tags(&new.target, &new.tags).await?;
    Ok((
        StatusCode::CREATED,
        Audited(new.target),
        Json(AssignedTags { build_id: build.into(), tags }),
    ))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct OldTags {
    name: String,
    tags: Vec<String>,
}

/// Remove tags. A build goes with its last tag, and a template with its last build.
#[utoipa::path(delete, path = "/templates/tags", request_body = OldTags, responses((status = 204)))]
async fn remove_tags(
    User(control): User,
    Body(old): Body<OldTags>,
) -> Result<(StatusCode, Audited, ())> {
    control.tags.remove_tags(&old.name, &old.tags).await?;
    Ok((StatusCode::NO_CONTENT, Audited(old.name), ()))
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Tag {
    tag: String,
    #[serde(rename = "buildID")]
    build_id: String,
    created_at: DateTime<Utc>,
}

/// List a template's tags, with the new ones of builds under way.
#[utoipa::path(get, path = "/templates/{id}/tags", responses((status = 200, body = Vec<Tag>)))]
async fn list_tags(Reader(control): Reader, Path(id): Path<String>) -> Result<Json<Vec<Tag>>> {
    let tag = |aenv_control::Tag { name, build, created_at }| Tag {
        tag: name,
        build_id: build.into(),
        created_at,
    };
    Ok(Json(control.tags.tags(&id).await?.into_iter().map(tag).collect()))
}
