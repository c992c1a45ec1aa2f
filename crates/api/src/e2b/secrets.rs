//! Secrets. No reply holds a value.

use std::collections::BTreeMap;

use aenv_control::Order;
use aenv_types::Refusal;
use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::paging;
use crate::auth::{Reader, User};
use crate::error::Result;
use crate::extract::{Body, Path, Query};
use crate::guard::Audited;
use crate::route::{Place, Routes};

pub(super) fn routes() -> Routes {
    routes! {
        create_secret: Place::AnyNode,
        list_secrets: Place::AnyNode,
        get_secret: Place::AnyNode,
        update_secret: Place::AnyNode,
        delete_secret: Place::AnyNode,
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Secret {
    #[serde(rename = "secretID")]
    secret_id: String,
    name: String,
    current_version: i64,
    metadata: BTreeMap<String, String>,
    created_at: DateTime<Utc>,
    updated_at: DateTime<Utc>,
    /// Always false.
    randomized_placeholder: bool,
    /// What stands for it in a network rule.
    #[serde(skip_serializing_if = "Option::is_none")]
    placeholder: Option<String>,
}

impl Secret {
    fn of(secret: &aenv_control::Secret) -> Self {
        Self {
            secret_id: secret.id.clone(),
            name: secret.name.clone(),
            current_version: secret.version,
            metadata: secret.metadata.clone(),
            created_at: secret.created_at,
            updated_at: secret.updated_at,
            randomized_placeholder: false,
            placeholder: Some(format!("${{e2b.secrets.{}}}", secret.name)),
        }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NewSecret {
    name: String,
    value: String,
    metadata: Option<BTreeMap<String, String>>,
    /// Refused if true.
    randomized_placeholder: Option<bool>,
}

/// Store a secret.
#[utoipa::path(post, path = "/secrets", request_body = NewSecret, responses((status = 201, body = Secret)))]
async fn create_secret(
    User(control): User,
    Body(new): Body<NewSecret>,
) -> Result<(StatusCode, Audited, Json<Secret>)> {
    if new.randomized_placeholder == Some(true) {
        return Err(Refusal::unsupported(
            "randomizedPlaceholder",
            "refer to the secret by its name",
        )
        .into());
    }
    let secret = control
        .secrets
        .add_secret(&new.name, &new.value, &new.metadata.unwrap_or_default())
        .await?;
    Ok((StatusCode::CREATED, Audited(secret.name.clone()), Json(Secret::of(&secret))))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Paging {
    limit: Option<u32>,
    next_token: Option<String>,
}

/// List secrets, newest first.
#[utoipa::path(get, path = "/secrets", params(Paging), responses((status = 200, body = Vec<Secret>)))]
async fn list_secrets(Reader(control): Reader, Query(query): Query<Paging>) -> Result<Response> {
    let page = paging::request(query.limit, query.next_token.as_deref(), Order::NewestFirst)?;
    Ok(paging::reply(&control.secrets.secrets(&page).await?, Secret::of))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Shown {
    include_placeholder: Option<bool>,
}

/// Describe a secret, given by its id or its name.
#[utoipa::path(get, path = "/secrets/{id}", params(Shown), responses((status = 200, body = Secret)))]
async fn get_secret(
    Reader(control): Reader,
    Path(id): Path<String>,
    Query(shown): Query<Shown>,
) -> Result<Json<Secret>> {
    let mut secret = Secret::of(&control.secrets.secret(&id).await?);
    if shown.include_placeholder == Some(false) {
        secret.placeholder = None;
    }
    Ok(Json(secret))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SecretUpdate {
    value: String,
    metadata: Option<BTreeMap<String, String>>,
}

/// Give a secret a new value, which running sandboxes use from then on.
#[utoipa::path(post, path = "/secrets/{id}", request_body = SecretUpdate, responses((status = 200, body = Secret)))]
async fn update_secret(
    User(control): User,
    Path(id): Path<String>,
    Body(update): Body<SecretUpdate>,
) -> Result<Json<Secret>> {
    Ok(Json(Secret::of(
        &control.secrets.update_secret(&id, &update.value, update.metadata.as_ref()).await?,
    )))
}

/// Delete a secret.
#[utoipa::path(delete, path = "/secrets/{id}", responses((status = 204)))]
async fn delete_secret(User(control): User, Path(id): Path<String>) -> Result<StatusCode> {
    control.secrets.delete_secret(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}
