//! How sandboxes have ended.

use std::collections::BTreeMap;

use aenv_control::{EndFilter, Order};
use aenv_types::Time;
use aenv_types::end::Ended;
use axum::Json;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::auth::Browser;
use crate::e2b::{list, paging};
use crate::error::{ApiError, Result};
use crate::extract::{Path, Query};
use crate::route::{Place, Routes};

pub(super) fn routes() -> Routes {
    routes! { ends: Place::Catalog, end: Place::Catalog }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct SandboxEnd {
    #[serde(rename = "sandboxID")]
    sandbox: String,
    #[serde(rename = "templateID")]
    template: String,
    alias: Option<String>,
    metadata: BTreeMap<String, String>,
    /// The start of its last run.
    #[schema(value_type = String, format = DateTime)]
    started_at: Time,
    #[schema(value_type = String, format = DateTime)]
    ended_at: Time,
    /// `killed`, `timed_out`, `out_of_memory`, `out_of_disk`, `crashed`, `shut_down` or `platform_fault`.
    cause: &'static str,
    /// Whose fault it is: `caller`, `agent` or `platform`.
    fault: &'static str,
    /// For people. It may hold the guest's own words.
    detail: Option<String>,
}

impl SandboxEnd {
    fn of(ended: &Ended) -> Self {
        Self {
            sandbox: ended.sandbox.to_string(),
            template: ended.template.to_string(),
            alias: ended.alias.clone(),
            metadata: ended.metadata.clone(),
            started_at: ended.started_at,
            ended_at: ended.ended_at,
            cause: ended.cause.name(),
            fault: ended.blame().name(),
            detail: ended.detail.clone(),
        }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Filter {
    /// As in the list of sandboxes: `key=value` pairs, joined with `&`.
    metadata: Option<String>,
    cause: Option<String>,
    #[param(value_type = Option<String>, format = DateTime)]
    ended_after: Option<Time>,
    limit: Option<u32>,
    next_token: Option<String>,
}

/// List the ends of sandboxes, newest first.
#[utoipa::path(get, path = "/aenv/v1/ends", params(Filter), responses((status = 200, body = Vec<SandboxEnd>)))]
async fn ends(Browser(records): Browser, Query(filter): Query<Filter>) -> Result<Response> {
    let page = paging::request(filter.limit, filter.next_token.as_deref(), Order::NewestFirst)?;
    let filter = EndFilter {
        cause: filter.cause.as_deref().map(str::parse).transpose().map_err(ApiError::invalid)?,
        ended_from: filter.ended_after,
        metadata: list::metadata(filter.metadata.as_deref().unwrap_or_default())?,
    };
    Ok(paging::reply(&records.ends(&filter, &page).await?, SandboxEnd::of))
}

/// Say when and why a sandbox ended.
#[utoipa::path(get, path = "/aenv/v1/ends/{id}", params(("id" = String, Path)),
    responses((status = 200, body = SandboxEnd)))]
async fn end(Browser(records): Browser, Path(id): Path<String>) -> Result<Json<SandboxEnd>> {
    Ok(Json(SandboxEnd::of(&records.end_of(&id).await?)))
}
