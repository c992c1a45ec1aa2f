//! From an image to a template and back: the requests, and the events that answer them.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Blame, BuildId, Startup, TemplateId};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PullRequest {
    /// A registry reference, `oci:DIR[:TAG]` or `docker-archive:FILE`. Paths are the server's.
    pub image: String,
    /// The template's name, with `:tag` or without.
    pub name: String,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    /// An overlaybd image has a size of its own, and no other.
    pub disk_mib: Option<u32>,
    pub credentials: Option<Credentials>,
    pub startup: Option<Startup>,
    /// Convert the image's own layers, even if an overlaybd image refers to it.
    #[serde(default)]
    pub plain: bool,
    /// The template needs a real kernel, so its sandboxes are virtual machines.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub vm: bool,
    /// Do nothing if the name already stands for a pull of this reference with these settings.
    #[serde(default)]
    pub if_missing: bool,
}

/// A login for a registry.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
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
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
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
    /// The template is there already; see [`PullRequest::if_missing`].
    Kept,
    Done {
        template: TemplateId,
        build: BuildId,
        name: String,
    },
    Failed {
        message: String,
        hint: Option<String>,
        /// Whose fault it is: `caller` or `platform`.
        #[serde(default)]
        fault: Option<Blame>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct PullLayer {
    pub digest: String,
    pub size: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum LayerStage {
    Downloading,
    Converting,
    Converted,
    /// An earlier pull converted it.
    Reused,
    /// An overlaybd layer, which stays in its registry and is read from there on demand.
    Linked,
    /// An overlaybd layer from a file.
    Copied,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PushRequest {
    /// A template or a snapshot.
    pub template: String,
    /// A registry reference.
    pub image: String,
    pub credentials: Option<Credentials>,
    /// `image` is the one that the template was pulled from. It stays, and gains a referrer.
    #[serde(default)]
    pub referrer: bool,
}

/// The last event of a push is `Done` or `Failed`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum PushEvent {
    /// `index` counts from the bottom, and `size` is 0 until the layer is packed.
    Layer {
        index: usize,
        stage: PushStage,
        bytes: u64,
        size: u64,
    },
    /// `image` names what was written, by its digest.
    Done {
        image: String,
    },
    Failed {
        message: String,
        hint: Option<String>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum PushStage {
    Packing,
    Uploading,
    Uploaded,
    /// The registry had it.
    Present,
}
