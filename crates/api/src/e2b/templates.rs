//! Listing, finding and deleting templates.

use aenv_control::{Build, qualified_name};
use aenv_types::agent::ENVD_VERSION;
use aenv_types::e2b::Template;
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

/// List the team's templates that were made from images, and the shared ones, newest first.
#[utoipa::path(get, path = "/templates", responses((status = 200, body = Vec<Template>)))]
async fn list_templates(Reader(control): Reader) -> Result<Json<Vec<Template>>> {
    Ok(Json(
        control.templates.templates().await?.iter().filter_map(|builds| describe(builds)).collect(),
    ))
}

/// Delete a template or a snapshot, or with `:tag` one tag of it. Its sandboxes run on.
#[utoipa::path(delete, path = "/templates/{id}", responses((status = 204)))]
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
#[utoipa::path(get, path = "/templates/aliases/{name}", responses((status = 200, body = Alias)))]
async fn find_alias(Reader(control): Reader, Path(name): Path<String>) -> Result<Json<Alias>> {
    let missing =
        || ApiError::new(StatusCode::NOT_FOUND, format!("the template `{name}` does not exist"));
    let template = control.templates.template_id(&name).await?.ok_or_else(missing)?;
    let public = control.records.template(&name).await?.is_some_and(|build| build.shared);
    Ok(Json(Alias { template_id: template.into(), public }))
}

pub(super) fn describe(builds: &[Build]) -> Option<Template> {
    let newest = builds.first()?;
    let machine = newest.snapshot.manifest.machine;
    Some(Template {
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
        envd_version: ENVD_VERSION.into(),
        build_status: "ready".into(),
        level: newest.snapshot.level,
        image: newest.source.clone(),
        tags: builds.iter().map(|build| build.tag.clone()).collect(),
    })
}
