//! Listing, finding and deleting templates.

use aenv_control::{Build, qualified_name};
use aenv_types::Time;
use aenv_types::agent::ENVD_VERSION;
use axum::Json;
use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;

use crate::auth::{Reader, User};
use crate::error::{ApiError, Result};
use crate::extract::Path;
use crate::route::{Place, Routes};

pub(super) fn routes() -> Routes {
    routes! {
        list_templates: Place::AnyNode,
        delete_template: Place::AnyNode,
        find_alias: Place::AnyNode,
    }
}

/// A template, and its newest build. `image`, `tags` and `level` are aenv's own.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Template {
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "buildID")]
    build_id: String,
    aliases: Vec<String>,
    names: Vec<String>,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: u32,
    public: bool,
    #[schema(value_type = String, format = DateTime)]
    created_at: Time,
    #[schema(value_type = String, format = DateTime)]
    updated_at: Time,
    created_by: Option<String>,
    #[schema(value_type = Option<String>, format = DateTime)]
    last_spawned_at: Option<Time>,
    spawn_count: i64,
    build_count: usize,
    envd_version: &'static str,
    build_status: &'static str,
    image: String,
    tags: Vec<String>,
    /// How safe it is: `written`, `synced`, `stored` or `torn`.
    level: &'static str,
}

impl Template {
    pub(super) fn of(builds: &[Build]) -> Option<Self> {
        let newest = builds.first()?;
        let machine = newest.snapshot.manifest.machine;
        Some(Self {
            template_id: newest.template.to_string(),
            build_id: newest.id.to_string(),
            aliases: newest.name.iter().cloned().collect(),
            names: qualified_name(newest).into_iter().collect(),
            cpu_count: machine.cpus,
            memory_mb: machine.memory_mib,
            disk_size_mb: machine.disk_mib,
            public: newest.shared,
            created_at: newest.template_created_at,
            updated_at: newest.created_at,
            created_by: None,
            last_spawned_at: newest.last_spawned_at,
            spawn_count: newest.spawn_count,
            build_count: builds.len(),
            envd_version: ENVD_VERSION,
            build_status: "ready",
            level: newest.snapshot.level.name(),
            image: newest.source.clone(),
            tags: builds.iter().map(|build| build.tag.clone()).collect(),
        })
    }
}

/// List the team's templates that were made from images, and the shared ones, newest first.
#[utoipa::path(get, path = "/templates", responses((status = 200, body = Vec<Template>)))]
async fn list_templates(Reader(control): Reader) -> Result<Json<Vec<Template>>> {
    Ok(Json(
        control
            .templates
            .templates()
            .await?
            .iter()
            .filter_map(|builds| Template::of(builds))
            .collect(),
    ))
}

/// Delete a template or a snapshot, or with `:tag` one tag of it. Its sandboxes run on.
#[utoipa::path(delete, path = "/templates/{id}", params(("id" = String, Path)), responses((status = 204)))]
async fn delete_template(User(control): User, Path(id): Path<String>) -> Result<StatusCode> {
    control.templates.delete_template(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Serialize, ToSchema)]
struct Alias {
    #[serde(rename = "templateID")]
    template_id: String,
    public: bool,
}

/// Find a template by its name.
#[utoipa::path(get, path = "/templates/aliases/{name}", params(("name" = String, Path)), responses((status = 200, body = Alias)))]
async fn find_alias(Reader(control): Reader, Path(name): Path<String>) -> Result<Json<Alias>> {
    let missing =
        || ApiError::new(StatusCode::NOT_FOUND, format!("the template `{name}` does not exist"));
    let template = control.templates.template_id(&name).await?.ok_or_else(missing)?;
    let public = control.records.template(&name).await?.is_some_and(|build| build.shared);
    Ok(Json(Alias { template_id: template.into(), public }))
}
