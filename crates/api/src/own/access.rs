//! Keys, teams and the audit log. They need no node, so a gateway answers them itself.

use aenv_control::Order;
use aenv_control::access::{AuditFilter, Gate};
use aenv_types::access::{
    AuditEntry, Caller, CallerInfo, IssuedKey, Key, NewKey, TeamSettings, TeamStatus,
};
use aenv_types::{KeyId, Team};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use chrono::{DateTime, Utc};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::auth::AsAdmin;
use crate::e2b::paging;
use crate::error::Result;
use crate::extract::{Body, Path, Query};
use crate::guard::Audited;
use crate::route::{Place, Routes};

pub(super) fn routes() -> Routes {
    routes! {
        describe_caller: Place::Catalog,
        create_key: Place::Catalog,
        list_keys: Place::Catalog,
        revoke_key: Place::Catalog,
        list_teams: Place::Catalog,
        describe_team: Place::Catalog,
        set_team: Place::Catalog,
        read_audit: Place::Catalog,
    }
}

/// The `team`, the `role` and the id of the `key` that is calling.
#[utoipa::path(get, path = "/aenv/v1/caller", responses((status = 200, body = CallerInfo)))]
async fn describe_caller(Extension(caller): Extension<Caller>) -> Json<CallerInfo> {
    Json(CallerInfo { team: caller.team, role: caller.role, key: caller.key })
}

/// Make a key, and its team if that is new. No other reply ever holds the `key`.
#[utoipa::path(post, path = "/aenv/v1/keys", request_body = NewKey, responses((status = 201, body = IssuedKey)))]
async fn create_key(
    AsAdmin(caller): AsAdmin,
    Extension(gate): Extension<Gate>,
    Body(new): Body<NewKey>,
) -> Result<Response> {
    let issued = gate.add_key(&caller, new).await?;
    let Key { id, role, team, .. } = &issued.about;
    let object = Audited(format!("{id} ({role} of {team})"));
    Ok((StatusCode::CREATED, object, Json(issued)).into_response())
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct OfTeam {
    team: Option<Team>,
}

/// List keys, revoked ones too.
#[utoipa::path(get, path = "/aenv/v1/keys", params(OfTeam), responses((status = 200, body = Vec<Key>)))]
async fn list_keys(
    AsAdmin(caller): AsAdmin,
    Extension(gate): Extension<Gate>,
    Query(of): Query<OfTeam>,
) -> Result<Json<Vec<Key>>> {
    Ok(Json(gate.keys(&caller, of.team.as_ref()).await?))
}

/// Revoke a key, and the upload URLs that it got.
#[utoipa::path(delete, path = "/aenv/v1/keys/{id}", responses((status = 204)))]
async fn revoke_key(
    AsAdmin(caller): AsAdmin,
    Extension(gate): Extension<Gate>,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    gate.revoke_key(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List teams with their `settings` and `usage`: all for an admin, and else the caller's own.
#[utoipa::path(get, path = "/aenv/v1/teams", responses((status = 200, body = Vec<TeamStatus>)))]
async fn list_teams(
    Extension(caller): Extension<Caller>,
    Extension(gate): Extension<Gate>,
) -> Result<Json<Vec<TeamStatus>>> {
    Ok(Json(gate.teams(&caller).await?))
}

/// A team's `settings` and `usage`.
#[utoipa::path(get, path = "/aenv/v1/teams/{team}", params(("team" = String, Path)), responses((status = 200, body = TeamStatus)))]
async fn describe_team(
    Extension(caller): Extension<Caller>,
    Extension(gate): Extension<Gate>,
    Path(team): Path<Team>,
) -> Result<Json<TeamStatus>> {
    Ok(Json(gate.team(&caller, &team).await?))
}

/// Replace a team's settings. What is left out is cleared.
#[utoipa::path(put, path = "/aenv/v1/teams/{team}", params(("team" = String, Path)),
    request_body = TeamSettings, responses((status = 204)))]
async fn set_team(
    AsAdmin(caller): AsAdmin,
    Extension(gate): Extension<Gate>,
    Path(team): Path<Team>,
    Body(settings): Body<TeamSettings>,
) -> Result<StatusCode> {
    gate.set_team(&caller, &team, settings).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct AuditQuery {
    team: Option<Team>,
    /// A key's id.
    key: Option<KeyId>,
    since: Option<DateTime<Utc>>,
    limit: Option<u32>,
    next_token: Option<String>,
}

/// Read the audit log, newest first.
#[utoipa::path(get, path = "/aenv/v1/audit", params(AuditQuery), responses((status = 200, body = Vec<AuditEntry>)))]
async fn read_audit(
    AsAdmin(caller): AsAdmin,
    Extension(gate): Extension<Gate>,
    Query(AuditQuery { team, key, since, limit, next_token }): Query<AuditQuery>,
) -> Result<Response> {
    let page = paging::request(limit, next_token.as_deref(), Order::NewestFirst)?;
    let entries = gate.audit(&caller, &AuditFilter { team, key, since }, &page).await?;
    Ok(paging::reply(&entries, Clone::clone))
}
