//! Commands that outlive a connection, and shell sessions. The guest's agent keeps both, so they
//! go with its memory through pauses and forks.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A key follows. PUT a [`Job`] to start it unless it has been; GET to read it; DELETE to stop it.
/// Each answers a [`Progress`]. The query may have the offsets `stdout` and `stderr`, and `wait`.
pub const COMMANDS_PATH: &str = "/commands/";
/// A name follows. PUT a [`Shell`] to start it unless it runs; DELETE ends it and its jobs.
pub const SESSIONS_PATH: &str = "/sessions/";

pub const MOST_OUTPUT_LIMIT: usize = 16 << 20;
const MOST_NAME_BYTES: usize = 128;

/// Refuses what cannot be a command's key or a session's name.
pub fn check_name(name: &str) -> Result<(), String> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-:".contains(&byte);
    if (1..=MOST_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_plain) {
        return Ok(());
    }
    Err(format!("a key or a name has 1 to {MOST_NAME_BYTES} letters, digits and `._-:`"))
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Shell {
    pub user: Option<String>,
    pub cwd: Option<String>,
    pub env: BTreeMap<String, String>,
    /// False leaves the profile files unread, as `bash -c` does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub login: Option<bool>,
}

impl Shell {
    /// Refuses what is wrong whatever state the guest is in.
    pub fn check(&self) -> Result<(), String> {
        let bad = self.env.keys().find(|name| name.is_empty() || name.contains(['=', '\0']));
        bad.map_or(Ok(()), |name| Err(format!("{name:.200?} cannot be the name of a variable")))
    }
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

impl Job {
    /// Refuses options that are wrong whatever state the guest is in.
    pub fn check(&self) -> Result<(), String> {
        if self.output_limit.is_some_and(|limit| limit > MOST_OUTPUT_LIMIT) {
            return Err(format!("`outputLimit` may be {MOST_OUTPUT_LIMIT} at most"));
        }
        match (&self.shell, &self.session) {
            (Some(_), Some(_)) => Err("a session has its own user, directory and variables".into()),
            (shell, _) => shell.as_ref().map_or(Ok(()), Shell::check),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub stdout: Piece,
    pub stderr: Piece,
    /// How the command ended. It comes with the last of the output.
    pub end: Option<Exit>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    /// Where `data` begins in the stream. It is later than was asked for if bytes were not kept.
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
