//! Keys, roles, what a team may use, and the audit log.

use std::fmt;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{KeyId, Team};

/// With this header, an admin acts within the team that it names.
pub const TEAM_HEADER: &str = "aenv-team";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// Sees what its team has, but no token and no content.
    ReadOnly,
    /// Does anything within its team.
    #[default]
    User,
    /// Runs the whole server.
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What a request asks of its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// To see what its team has.
    Read,
    /// To change that, or to get a token or content.
    Use,
    /// To see figures of the whole server, which name no sandbox.
    Watch,
    Admin,
}

/// A key's SHA-256, in hexadecimal. It signs upload URLs, so it is never shown.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KeyHash(pub String);

impl fmt::Debug for KeyHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("KeyHash(..)")
    }
}

/// Who sent a request, once that is proved.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caller {
    /// The team of the key, or the one that an admin has named.
    pub team: Team,
    pub role: Role,
    pub key: KeyId,
    pub hash: KeyHash,
}

impl Caller {
    pub fn may(&self, need: Need) -> bool {
        match need {
            Need::Read => true,
            Need::Use => self.role != Role::ReadOnly,
            // The default team is the operator's, so that a scraper can do with a read-only key.
            Need::Watch => self.role == Role::Admin || self.team == Team::default(),
            Need::Admin => self.role == Role::Admin,
        }
    }
}

/// A key's description, without the key itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Key {
    pub id: KeyId,
    pub team: Team,
    pub role: Role,
    /// What the key is for.
    pub name: String,
    /// Absent for the first key, which comes from a server's settings.
    pub created_at: Option<DateTime<Utc>>,
    pub revoked_at: Option<DateTime<Utc>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewKey {
    pub team: Team,
    #[serde(default)]
    pub role: Role,
    #[serde(default)]
    pub name: String,
}

/// The only message that ever holds the key.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct IssuedKey {
    pub key: String,
    #[serde(flatten)]
    pub about: Key,
}

impl fmt::Debug for IssuedKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IssuedKey").field("about", &self.about).finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TeamSettings {
    pub quota: Quota,
    /// The limit on each server or gateway. Without it, that server's default applies.
    pub requests_per_second: Option<u32>,
    /// What none of the team's guests may go beyond.
    pub network: Option<TeamNetwork>,
    pub last_states: Option<LastStates>,
    pub webhook: Option<Webhook>,
}

/// Keeps each sandbox as it was when it was killed or timed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LastStates {
    pub seconds: u32,
    /// The most that all last states may hold together. The oldest are deleted first.
    pub mib: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Webhook {
    pub url: String,
    /// The name of the team's secret that signs each event.
    pub secret: String,
}

/// The most that a team may have at once. What is absent has no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Quota {
    /// Sandboxes that are not paused. `cpus` and `memory_mib` count the same ones.
    pub sandboxes: Option<u32>,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    /// All sandboxes, including paused ones.
    pub total_sandboxes: Option<u32>,
    /// Templates and snapshots together.
    pub templates: Option<u32>,
    pub volumes: Option<u32>,
    pub secrets: Option<u32>,
    /// The size of the team's captures, templates and volumes together.
    pub stored_mib: Option<u32>,
    /// Builds, pulls and pushes under way, on each node.
    pub builds: Option<u32>,
}

/// What counts against a [`Quota`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TeamUsage {
    pub sandboxes: i64,
    pub cpus: i64,
    pub memory_mib: i64,
    pub total_sandboxes: i64,
    pub templates: i64,
    pub volumes: i64,
    pub secrets: i64,
    /// It is measured only for a team that has this quota.
    #[serde(default)]
    pub stored_mib: Option<u64>,
}

/// The lists of a sandbox's own policy, with the same meaning.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TeamNetwork {
    pub allow: Vec<String>,
    pub deny: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TeamStatus {
    pub name: Team,
    pub settings: TeamSettings,
    pub usage: TeamUsage,
}

/// One request. It has no query, header or body, which is where secrets travel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct AuditEntry {
    pub at: DateTime<Utc>,
    /// This, `key` and `role` are absent if the key was not known.
    pub team: Option<Team>,
    pub key: Option<KeyId>,
    pub role: Option<Role>,
    /// The address of the connection's other end.
    #[schema(value_type = Option<String>)]
    pub from: Option<std::net::IpAddr>,
    pub request: Option<String>,
    pub method: String,
    pub path: String,
    /// Absent if the client left before the reply. What it asked for may still have been done.
    pub status: Option<u16>,
    /// What it made or named, where the path does not say.
    pub object: Option<String>,
    /// How many entries before this one were dropped, for coming faster than they may be written.
    #[serde(default)]
    pub dropped_before: u64,
}

/// Who is calling, as the caller itself is told.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CallerInfo {
    pub team: Team,
    pub role: Role,
    pub key: KeyId,
}
