//! Building templates, from a Dockerfile or from a list of steps as E2B's SDKs send it.
//!
//! ```text
//! requested ─▶ waiting ─▶ building ─▶ ready
//!                 └──────────┴──────▶ failed (cancelled and interrupted ones too)
//! ```

mod bases;
mod dockerfile;
mod job;
mod steps;

use std::sync::Arc;

use aenv_builder::Builder;
use aenv_catalog::{Attempt, TemplateKind};
use aenv_node::Host;
use aenv_snapshots::SyncQueue;
use aenv_types::{Machine, Refusal, causes};

pub use self::steps::{Base, Step, StepList};
use crate::Result;
use crate::attempts::Attempts;
use crate::contexts::Contexts;
use crate::jobs::Jobs;
use crate::names::{DEFAULT_TAG, TemplateRef, checked_tags};
use crate::sources::Sources;
use crate::templates::{Templates, name_taken};

subject! {
    /// Starts builds for the caller.
    pub struct Builds {
        jobs: Jobs,
        sources: Sources,
        attempts: Attempts,
        templates: Templates,
        contexts: Contexts,
        host: Arc<Host>,
        queue: SyncQueue,
        builder: Arc<Builder>,
    }
}

impl Builds {
    /// Gives a build its id, and the template if the name is new. No name moves until it succeeds.
    pub async fn request_build(
        &self,
        name: &str,
        tags: &[String],
        machine: Machine,
    ) -> Result<Attempt> {
        let TemplateRef { template, tag, .. } =
            self.templates.check_name(name, TemplateKind::Image).await?;
        let mut tags = checked_tags(tag.iter().chain(tags))?;
        if tags.is_empty() {
            tags.push(DEFAULT_TAG.to_owned());
        }
        self.check_size(machine)?;
        let attempt = self.catalog.attempts.add(self.owner(), &template, tags, machine).await?;
        attempt.ok_or_else(|| name_taken(name))
    }

    pub fn check_size(&self, machine: Machine) -> Result<()> {
        self.builder.builds.check_size(machine).map_err(|error| Refusal::invalid(causes(&error)))
    }
}
