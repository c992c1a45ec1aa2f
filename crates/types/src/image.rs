//! Templates as a container engine sees them: each tag is an image, which may have several names.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Defaults;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ImageInfo {
    /// The template's name, with `:tag` unless that is the default one.
    pub name: String,
    /// The id of its snapshot, which is the same under each of its names.
    pub snapshot: String,
    /// What it was made from.
    pub source: String,
    pub created_at: DateTime<Utc>,
    /// Its settings, without its start command.
    pub defaults: Defaults,
}

/// Gives a template or a snapshot another name.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewImage {
    /// A template, or a snapshot without memory.
    pub from: String,
    pub name: String,
    /// What lists show as its origin.
    pub source: String,
    /// Settings to take the place of those that it has.
    pub defaults: Option<Defaults>,
}
