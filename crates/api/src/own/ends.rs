//! How sandboxes have ended.

use aenv_control::{EndFilter, Order};
use aenv_types::end::SandboxEnd;
use axum::Json;
use axum::response::Response;
use chrono::{DateTime, Utc};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::auth::CatalogReader;
use crate::e2b::{list, paging};
use crate::error::{ApiError, Result};
use crate::extract::{Path, Query};
use crate::route::{Place, Routes};

pub(super) fn routes() -> Routes {
    routes! { ends: Place::Catalog, end: Place::Catalog }
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Filter {
    /// As in the list of sandboxes: `key=value` pairs, joined with `&`.
    metadata: Option<String>,
    cause: Option<String>,
    ended_after: Option<DateTime<Utc>>,
    /// The start of the sandbox's id.
    id_prefix: Option<String>,
    limit: Option<u32>,
    next_token: Option<String>,
}

/// List the ends of sandboxes, newest first.
#[utoipa::path(get, path = "/aenv/v1/ends", params(Filter), responses((status = 200, body = Vec<SandboxEnd>)))]
async fn ends(
    CatalogReader(records): CatalogReader,
    Query(filter): Query<Filter>,
) -> Result<Response> {
    let page = paging::request(filter.limit, filter.next_token.as_deref(), Order::NewestFirst)?;
    let filter = EndFilter {
        cause: filter.cause.as_deref().map(str::parse).transpose().map_err(ApiError::invalid)?,
        ended_from: filter.ended_after,
        id_prefix: filter.id_prefix,
        metadata: list::metadata(filter.metadata.as_deref().unwrap_or_default())?,
    };
    Ok(paging::reply(&records.ends(&filter, &page).await?, SandboxEnd::of))
}

/// Say when and why a sandbox ended.
#[utoipa::path(get, path = "/aenv/v1/ends/{id}", responses((status = 200, body = SandboxEnd)))]
async fn end(
    CatalogReader(records): CatalogReader,
    Path(id): Path<String>,
) -> Result<Json<SandboxEnd>> {
    Ok(Json(SandboxEnd::of(&records.end_of(&id).await?)))
}
