//! A sandbox's log and its usage.

use std::collections::BTreeMap;

use aenv_types::e2b::{self, Logs, Metric};
use aenv_types::sandbox::LogEntry;
use axum::Json;
use serde::Deserialize;
use serde_json::json;
use utoipa::IntoParams;

use crate::auth::Reader;
use crate::error::Result;
use crate::extract::{Path, Query};
use crate::route::{Routes, SANDBOX};

pub(super) fn routes() -> Routes {
    routes! { metrics: SANDBOX, logs: SANDBOX }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct Period {
    /// In seconds since 1970.
    start: Option<u64>,
    end: Option<u64>,
}

/// The guest's usage. It is sampled every 5 s from the first call until an hour after the last.
#[utoipa::path(get, path = "/sandboxes/{id}/metrics", params(Period), responses((status = 200, body = Vec<Metric>)))]
async fn metrics(
    Reader(control): Reader,
    Path(id): Path<String>,
    Query(period): Query<Period>,
) -> Result<Json<Vec<Metric>>> {
    let cpu_count = control.sandboxes.sandbox(&id).await?.machine.cpus;
    let period = period.start.unwrap_or(0)..=period.end.unwrap_or(u64::MAX);
    let samples = control.sandboxes.journal(&id, true).await?.samples.into_iter();
    let metrics = samples
        .filter(|sample| period.contains(&sample.at.timestamp().cast_unsigned()))
        .map(|sample| Metric {
            timestamp: sample.at,
            timestamp_unix: sample.at.timestamp(),
            cpu_count,
            cpu_used_pct: sample.usage.cpu_percent,
            mem_used: sample.usage.memory_used,
            mem_total: sample.usage.memory_total,
            mem_cache: sample.usage.memory_cache,
            disk_used: sample.usage.disk_used,
            disk_total: sample.usage.disk_total,
        });
    Ok(Json(metrics.collect()))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct LogQuery {
    /// In milliseconds since 1970.
    start: Option<u64>,
    limit: Option<usize>,
}

/// The sandbox's starts, captures, commands and failures, oldest first.
#[utoipa::path(get, path = "/sandboxes/{id}/logs", params(LogQuery), responses((status = 200, body = Logs)))]
async fn logs(
    Reader(control): Reader,
    Path(id): Path<String>,
    Query(query): Query<LogQuery>,
) -> Result<Json<Logs>> {
    let log = control.sandboxes.journal(&id, false).await?.log.into_iter();
    let log =
        log.filter(|entry| entry.at.timestamp_millis().cast_unsigned() >= query.start.unwrap_or(0));
    let shapes =
        log.take(query.limit.unwrap_or(usize::MAX)).map(|LogEntry { at, level, message }| {
            let line = json!({"level": level, "logger": "aenv", "message": message}).to_string();
            (
                e2b::LogLine { timestamp: at, line },
                e2b::LogEntry { timestamp: at, level, message, fields: BTreeMap::new() },
            )
        });
    let (logs, log_entries) = shapes.unzip();
    Ok(Json(Logs { logs, log_entries }))
}
