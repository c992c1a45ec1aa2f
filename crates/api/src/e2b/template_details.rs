//! The newer routes that describe templates and their builds.

use std::cmp::Reverse;

use aenv_control::{Order, Summary, qualified_name};
use aenv_types::Time;
use aenv_types::e2b::{Template, TemplateUpdate};
use axum::Json;
use axum::response::{IntoResponse, Response};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::builds::status_of;
use super::paging;
use super::templates::describe;
use crate::auth::{Reader, User};
use crate::error::Result;
use crate::extract::{Body, Path, Query};
use crate::route::{Place, Routes};

pub(super) fn routes() -> Routes {
    routes! {
        page_of_templates: Place::AnyNode,
        describe_template: Place::AnyNode,
        update_template: Place::AnyNode,
        list_builds: Place::AnyNode,
    }
}

/// One page of a list that is whole in memory. Each item comes with its time and its id.
fn page(
    mut items: Vec<(Time, String, impl Serialize)>,
    limit: Option<u32>,
    token: Option<&str>,
) -> Result<Response> {
    let page = paging::request(limit, token, Order::NewestFirst)?;
    let place = |time: &Time, id: &str| format!("{}_{id}", time.timestamp_micros());
    items.sort_by_cached_key(|(time, id, _)| Reverse(place(time, id)));
    if let Some(after) = page.after {
        items.retain(|(time, id, _)| place(time, id) < after.to_string());
    }
    let more = items.len() > page.limit as usize;
    items.truncate(page.limit as usize);
    let next =
        items.last().filter(|_| more).map(|(time, id, _)| [("x-next-token", place(time, id))]);
    Ok((next, Json(Vec::from_iter(items.into_iter().map(|(.., item)| item)))).into_response())
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Paged {
    limit: Option<u32>,
    next_token: Option<String>,
}

/// List templates a page at a time, newest first.
#[utoipa::path(get, path = "/v2/templates", params(Paged), responses((status = 200, body = Vec<Template>)))]
async fn page_of_templates(
    Reader(control): Reader,
    Query(paged): Query<Paged>,
) -> Result<Response> {
    let templates = control.templates.templates().await?;
    let items = templates.iter().filter_map(|builds| {
        let newest = builds.first()?;
        Some((newest.template_created_at, newest.template.to_string(), describe(builds)?))
    });
    page(items.collect(), paged.limit, paged.next_token.as_deref())
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct TemplateBuild {
    #[serde(rename = "buildID")]
    build_id: String,
    status: &'static str,
    created_at: DateTime<Utc>,
    updated_at: DateTime<Utc>,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: u32,
    tags: Vec<String>,
}

impl TemplateBuild {
    fn of(summary: Summary) -> Self {
        Self {
            build_id: summary.id.into(),
            status: status_of(&summary.state),
            created_at: summary.created_at,
            updated_at: summary.updated_at,
            cpu_count: summary.machine.cpus,
            memory_mb: summary.machine.memory_mib,
            disk_size_mb: summary.machine.disk_mib,
            tags: summary.tags,
        }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct TemplateDetail {
    #[serde(flatten)]
    template: Template,
    /// Always false: every template is the server's own.
    is_default: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    default_build: Option<TemplateBuild>,
}

/// Describe a template that has been built.
#[utoipa::path(get, path = "/v2/templates/{id}", responses((status = 200, body = TemplateDetail)))]
async fn describe_template(
    Reader(control): Reader,
    Path(id): Path<String>,
) -> Result<Json<TemplateDetail>> {
    let Some(template) = describe(&control.templates.tagged_builds(&id).await?) else {
        return Err(control.templates.unknown_template(&id).await.into());
    };
    let mut history = control.tags.history(&id).await?.into_iter();
    let default_build = history.find(|build| build.tags.iter().any(|tag| tag == "default"));
    Ok(Json(TemplateDetail {
        template,
        is_default: false,
        default_build: default_build.map(TemplateBuild::of),
    }))
}

#[derive(Serialize, ToSchema)]
struct TemplateNames {
    names: Vec<String>,
}

/// Share a template with every team, or stop sharing it. Only an admin may.
#[utoipa::path(patch, path = "/v2/templates/{id}", request_body = TemplateUpdate, responses((status = 200, body = TemplateNames)))]
async fn update_template(
    User(control): User,
    Path(id): Path<String>,
    Body(update): Body<TemplateUpdate>,
) -> Result<Json<TemplateNames>> {
    let build = control.templates.share(&id, update.public).await?;
    Ok(Json(TemplateNames { names: qualified_name(&build).into_iter().collect() }))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct BuildFilter {
    /// Any of these, between commas.
    statuses: Option<String>,
    tags: Option<String>,
    limit: Option<u32>,
    next_token: Option<String>,
}

/// List a template's builds that have tags, and all those of the last week, newest first.
#[utoipa::path(get, path = "/templates/{id}/builds", params(BuildFilter), responses((status = 200, body = Vec<TemplateBuild>)))]
async fn list_builds(
    Reader(control): Reader,
    Path(id): Path<String>,
    Query(filter): Query<BuildFilter>,
) -> Result<Response> {
    let allows = |list: &Option<String>, has: &dyn Fn(&str) -> bool| {
        list.as_ref().is_none_or(|list| list.is_empty() || list.to_lowercase().split(',').any(has))
    };
    let builds =
        control.tags.history(&id).await?.into_iter().map(TemplateBuild::of).filter(|build| {
            allows(&filter.statuses, &|status| build.status == status)
                && allows(&filter.tags, &|tag| build.tags.iter().any(|own| own == tag))
        });
    let items = builds.map(|build| (build.created_at, build.build_id.clone(), build));
    page(items.collect(), filter.limit, filter.next_token.as_deref())
}
