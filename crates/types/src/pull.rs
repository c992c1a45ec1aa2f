//! Making a template from an image: the request, and the events that answer it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{BuildId, Startup, TemplateId};

/// POST a [`PullRequest`]; answers one [`PullEvent`] a line.
pub const PULL_PATH: &str = "/aenv/v1/pulls";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PullRequest {
    /// A registry reference, `oci:DIR[:TAG]` or `docker-archive:FILE`. Paths are the server's.
    pub image: String,
    /// The template's name, with `:tag` or without.
    pub name: String,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub credentials: Option<Credentials>,
    pub startup: Option<Startup>,
}

/// A login for a registry.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
}

/// The last event of a pull is `Done` or `Failed`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum PullEvent {
    /// The image's layers, bottom first. Later events name them by position.
    Resolved {
        layers: Vec<PullLayer>,
    },
    /// `bytes` counts up to the layer's size once in each stage.
    Layer {
        index: usize,
        stage: LayerStage,
        bytes: u64,
    },
    Booting,
    Done {
        template: TemplateId,
        build: BuildId,
        name: String,
    },
    Failed {
        message: String,
        hint: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PullLayer {
    pub digest: String,
    pub size: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LayerStage {
    Downloading,
    Converting,
    Converted,
    /// An earlier pull converted it.
    Reused,
}
