//! What a team's webhook is told.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::end::{Cause, Ended};
use crate::sandbox::Sandbox;
use crate::{Blame, SandboxId, Team, TemplateId, Time, now, random_hex};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EventKind {
    #[serde(rename = "sandbox.created")]
    Created,
    #[serde(rename = "sandbox.paused")]
    Paused,
    #[serde(rename = "sandbox.resumed")]
    Resumed,
    #[serde(rename = "sandbox.ended")]
    Ended,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// The event's id, which is the same in every attempt to send it.
    pub id: String,
    #[serde(rename = "type")]
    pub kind: EventKind,
    pub timestamp: Time,
    pub team: Team,
    #[serde(rename = "sandboxID")]
    pub sandbox: SandboxId,
    #[serde(rename = "templateID")]
    pub template: TemplateId,
    pub metadata: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<Blame>,
}

impl Event {
    pub fn new(kind: EventKind, sandbox: &Sandbox) -> Self {
        Self {
            id: random_hex::<16>(),
            kind,
            timestamp: now(),
            team: sandbox.team.clone(),
            sandbox: sandbox.id.clone(),
            template: sandbox.template.clone(),
            metadata: sandbox.settings.metadata.clone(),
            cause: None,
            fault: None,
        }
    }

    pub fn end(sandbox: &Sandbox, ended: &Ended) -> Self {
        let event = Self::new(EventKind::Ended, sandbox);
        let (cause, fault) = (Some(ended.cause), Some(ended.blame()));
        Self { timestamp: ended.ended_at, cause, fault, ..event }
    }
}
