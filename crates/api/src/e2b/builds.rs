//! Requesting a build, starting it, and following it.

use aenv_control::team_name;
use aenv_types::Machine;
use aenv_types::build::{Failure, LogKind, LogLine, State as BuildState};
use axum::Json;
use axum::http::StatusCode;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::build_requests::BuildSteps;
use crate::auth::{Reader, User};
use crate::error::{ApiError, Result};
use crate::extract::{Body, Path, Query};
use crate::guard::Audited;
use crate::route::{Place, Routes};

/// E2B's defaults.
const CPUS: u32 = 2;
const MEMORY_MIB: u32 = 1024;
const MOST_LINES: u32 = 100;

pub(super) fn routes() -> Routes {
    routes! {
        request_build: Place::AnyNode,
        start_build: Place::AnyNode,
        build_status: Place::AnyNode,
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NewBuild {
    /// With `:tag` or without.
    #[serde(alias = "alias")]
    name: String,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    /// The host must be able to give it. A sandbox may be of any size that the host can give.
    max_cpu_count: Option<u32>,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mb: Option<u32>,
    /// Every disk has 64 GiB, and more is refused.
    min_free_disk_mb: Option<u32>,
}

#[derive(Serialize, ToSchema)]
struct RequestedBuild {
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "buildID")]
    build_id: String,
    public: bool,
    names: Vec<String>,
    tags: Vec<String>,
    aliases: Vec<String>,
}

/// Request a build, which then waits for its files and steps.
#[utoipa::path(post, path = "/v3/templates", request_body = NewBuild, responses((status = 202, body = RequestedBuild)))]
async fn request_build(
    User(control): User,
    Body(new): Body<NewBuild>,
) -> Result<(StatusCode, Audited, Json<RequestedBuild>)> {
    let usual = Machine::default();
    let host_has = |cpus| control.builds.check_size(Machine { cpus, ..usual }).is_ok();
    let cpus = new.cpu_count.unwrap_or_else(|| if host_has(CPUS) { CPUS } else { 1 });
    let machine = Machine { cpus, memory_mib: new.memory_mb.unwrap_or(MEMORY_MIB), ..usual };
    let memory_mib = new.max_memory_mb.unwrap_or(machine.memory_mib);
    control.builds.check_size(Machine {
        cpus: new.max_cpu_count.unwrap_or(cpus),
        memory_mib,
        ..usual
    })?;
    if new.min_free_disk_mb.is_some_and(|wanted| wanted > usual.disk_mib) {
        return Err(ApiError::invalid(format!(
            "`minFreeDiskMb` is over the disk's {} MiB",
            usual.disk_mib
        )));
    }
    let attempt =
        control.builds.request_build(&new.name, &new.tags.unwrap_or_default(), machine).await?;
    let audited = Audited(attempt.name.clone());
    let requested = RequestedBuild {
        template_id: attempt.template.into(),
        build_id: attempt.id.into(),
        public: false,
        names: vec![team_name(&attempt.team, &attempt.name)],
        tags: attempt.tags,
        aliases: vec![attempt.name],
    };
    Ok((StatusCode::ACCEPTED, audited, Json(requested)))
}

/// Give a build its steps, and start it.
#[utoipa::path(post, path = "/v2/templates/{id}/builds/{build}", params(("id" = String, Path), ("build" = String, Path)),
    request_body = BuildSteps, responses((status = 202)))]
async fn start_build(
    User(control): User,
    Path((template, build)): Path<(String, String)>,
    Body(steps): Body<BuildSteps>,
) -> Result<StatusCode> {
    control.builds.start_build(&template, &build, steps.checked()?).await?;
    Ok(StatusCode::ACCEPTED)
}

pub(super) fn status_of(state: &BuildState) -> &'static str {
    match state {
        BuildState::Waiting => "waiting",
        BuildState::Building => "building",
        BuildState::Ready(_) => "ready",
        BuildState::Failed(_) => "error",
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct LogWindow {
    logs_offset: Option<u32>,
    limit: Option<u32>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct BuildStatus {
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "buildID")]
    build_id: String,
    status: &'static str,
    /// Always empty.
    logs: Vec<String>,
    log_entries: Vec<BuildLogEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<BuildReason>,
}

#[derive(Serialize, ToSchema)]
struct BuildLogEntry {
    timestamp: DateTime<Utc>,
    level: &'static str,
    message: String,
}

#[derive(Serialize, ToSchema)]
struct BuildReason {
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    step: Option<String>,
}

impl BuildReason {
    /// The SDKs show only the message, so it has everything.
    fn of(Failure { message, hint, step, output }: Failure) -> Self {
        let lines =
            [message].into_iter().chain(output).chain(hint.map(|hint| format!("hint: {hint}")));
        Self { message: lines.collect::<Vec<_>>().join("\n"), step }
    }
}

/// A build's state, and up to 100 lines of its log.
#[utoipa::path(get, path = "/templates/{id}/builds/{build}/status",
    params(("id" = String, Path), ("build" = String, Path), LogWindow), responses((status = 200, body = BuildStatus)))]
async fn build_status(
    Reader(control): Reader,
    Path((_template, build_id)): Path<(String, String)>,
    Query(window): Query<LogWindow>,
) -> Result<Json<BuildStatus>> {
    let window =
        (window.logs_offset.unwrap_or(0), window.limit.unwrap_or(MOST_LINES).min(MOST_LINES));
    let (template, progress) = control.attempts.build_progress(&build_id, window, false).await?;
    let entry = |LogLine { time, kind, text }| BuildLogEntry {
        timestamp: time,
        level: if kind == LogKind::Warning { "warn" } else { "info" },
        message: if kind == LogKind::Step { text } else { format!("  {text}") },
    };
    Ok(Json(BuildStatus {
        template_id: template.into(),
        build_id,
        status: status_of(&progress.state),
        logs: Vec::new(),
        log_entries: progress.lines.into_iter().map(entry).collect(),
        reason: if let BuildState::Failed(why) = progress.state {
            Some(BuildReason::of(why))
        } else {
            None
        },
    }))
}
