//! Templates and snapshots as replies show them.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::storage::Level;

/// A template, and its newest build. `image`, `tags` and `level` are aenv's own.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Template {
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub aliases: Vec<String>,
    pub names: Vec<String>,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u32,
    pub public: bool,
    pub created_at: DateTime<Utc>,
    pub updated_at: DateTime<Utc>,
    pub created_by: Option<String>,
    pub last_spawned_at: Option<DateTime<Utc>>,
    pub spawn_count: i64,
    pub build_count: usize,
    pub envd_version: String,
    pub build_status: String,
    pub image: String,
    pub tags: Vec<String>,
    pub level: Level,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TemplateUpdate {
    /// Whether every team may start it.
    pub public: Option<bool>,
}

/// The fields after `names` are aenv's own.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Snapshot {
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    pub names: Vec<String>,
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    pub created_at: DateTime<Utc>,
    /// False if it has only a disk.
    pub memory: bool,
    pub level: Level,
}
