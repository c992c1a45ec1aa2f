//! Commands that outlive a connection, and shell sessions. The guest's agent keeps both, so they
//! go with its memory through pauses and forks.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A key follows. PUT a [`Job`] to start it unless it has been; GET to read it; DELETE to stop it.
/// Each answers a [`Progress`]. The query may have the offsets `stdout` and `stderr`, and `wait`.
pub const COMMANDS_PATH: &str = "/commands/";
/// A name follows. PUT a [`Shell`] to start it unless it runs; DELETE ends it and its jobs.
pub const SESSIONS_PATH: &str = "/sessions/";

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Shell {
    pub user: Option<String>,
    pub cwd: Option<String>,
    pub env: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Job {
    /// A line for the shell.
    pub command: String,
    /// A new shell for this command alone. That is also what neither this nor `session` means.
    pub shell: Option<Shell>,
    pub session: Option<String>,
    pub time_limit_ms: Option<u32>,
    /// How many bytes of each stream are kept: the first half of them, and the last.
    pub output_limit: Option<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub stdout: Piece,
    pub stderr: Piece,
    /// Comes with the last of the output.
    pub end: Option<Exit>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    /// Beyond the one that was asked for, if the bytes between were not kept.
    pub offset: usize,
    /// In base64.
    pub data: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Exit {
    /// As a shell has it: a signal gives 128 and its number.
    pub exit_code: i32,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Exited,
    TimeLimit,
    OutOfMemory,
    Stopped,
}
