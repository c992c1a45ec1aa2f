//! Building a template from a Dockerfile: the request, and what is told of its progress.

pub mod glob;
pub mod guest;
mod ignore;
mod mode;

use std::collections::BTreeMap;
use std::fmt;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::ignore::{Filter, Ignore};
pub use self::mode::{InvalidMode, ModeChange};
use crate::pull::Credentials;
use crate::{BuildId, TemplateId};

/// The most that the files of a context, or of an archive in one, may hold together.
pub const MOST_CONTEXT_BYTES: u64 = 16 << 30;
pub const MOST_CONTEXT_FILES: usize = 500_000;
/// An image that has this label with the value `true` needs a real kernel.
pub const VM_LABEL: &str = "aenv.vm";
/// The hint of a build that has failed because an `ONBUILD` of its base reads the context.
pub const SEND_CONTEXT_HINT: &str = "send the context, and build again";

/// Resolves `path` against `directory`, to an absolute path with no `.`, `..` or final `/`.
pub fn join(directory: &str, path: &str) -> String {
    let start = if path.starts_with('/') { "" } else { directory };
    let mut parts = Vec::new();
    for part in start.split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    format!("/{}", parts.join("/"))
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BuildRequest {
    /// The template's name, with `:tag` or without.
    pub name: String,
    pub dockerfile: String,
    /// The digest under which the context was sent.
    pub context: Option<String>,
    /// The text of a `.dockerignore`, for a client that has not applied it.
    pub ignore: Option<String>,
    pub args: BTreeMap<String, String>,
    pub target: Option<String>,
    pub no_cache: bool,
    pub secrets: BTreeMap<String, Secret>,
    /// Logins for registries, by each registry's host.
    pub logins: BTreeMap<String, Credentials>,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    /// In place of `ENTRYPOINT` and `CMD`. An empty one starts nothing.
    pub start_command: Option<String>,
    pub ready_command: Option<String>,
    /// Leaves the template's memory to be captured when the first sandbox starts from it.
    pub lazy: bool,
    /// The template needs a real kernel, so its steps and its sandboxes run in virtual machines.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub vm: bool,
    /// What lists show as the template's origin.
    pub source: Option<String>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = BuildSecret)]
pub struct Secret(pub Vec<u8>);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = StartedBuild)]
pub struct Started {
    pub template: TemplateId,
    pub build: BuildId,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = BuildProgress)]
pub struct Progress {
    pub state: State,
    /// The build has ended once it says so and no more of these come.
    pub lines: Vec<LogLine>,
    /// How many lines the whole log has so far.
    #[serde(default)]
    pub length: u32,
}

/// A build in a list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = ListedBuild)]
#[serde(rename_all = "camelCase")]
pub struct Listed {
    pub build: BuildId,
    pub template: TemplateId,
    pub name: String,
    pub state: State,
    pub updated_at: DateTime<Utc>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = BuildState)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// It has an id, and its steps have not come yet.
    Waiting,
    Building,
    Ready(Tally),
    Failed(Failure),
}

impl State {
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Ready(_) | Self::Failed(_))
    }
}

/// The work that a build did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = BuildTally)]
pub struct Tally {
    pub steps_run: u32,
    pub steps_cached: u32,
    pub boots: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = BuildFailure)]
pub struct Failure {
    pub message: String,
    pub hint: Option<String>,
    /// A Dockerfile's line, or for E2B's API `base`, `finalize` or the number of a step.
    pub step: Option<String>,
    /// The last lines that the failing command wrote.
    pub output: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct LogLine {
    pub time: DateTime<Utc>,
    pub kind: LogKind,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum LogKind {
    /// A step begins.
    Step,
    /// What the builder does for it.
    Note,
    /// What its command wrote.
    Output,
    Warning,
}
