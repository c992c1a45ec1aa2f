//! A template's tags and its history of builds.

use aenv_catalog::Build;
use aenv_snapshots::SyncQueue;
use aenv_types::build::{State, Tally};
use aenv_types::{BuildId, Machine, Refusal, Time};

use crate::Result;
use crate::attempts::Attempts;
use crate::names::checked_tags;
use crate::templates::Templates;

#[derive(Debug)]
pub struct Tag {
    pub name: String,
    pub build: BuildId,
    pub created_at: Time,
}

#[derive(Debug)]
pub struct Summary {
    pub id: BuildId,
    pub state: State,
    pub machine: Machine,
    /// The tags that point at the build now.
    pub tags: Vec<String>,
    pub created_at: Time,
    pub updated_at: Time,
}

subject! {
    /// The tags of the caller's templates.
    pub struct Tags { attempts: Attempts, templates: Templates, queue: SyncQueue }
}

impl Tags {
    /// A new tag is listed from the request of its build. An old one stays on its previous build.
    pub async fn tags(&self, text: &str) -> Result<Vec<Tag>> {
        let under_way = self.attempts.under_way(text).await?;
        let tag =
            |build: Build| Tag { name: build.tag, build: build.id, created_at: build.created_at };
        let mut tags: Vec<_> =
            self.templates.tagged_builds(text).await?.into_iter().map(tag).collect();
        for attempt in under_way {
            for name in attempt.tags {
                if tags.iter().all(|tag| tag.name != name) {
                    let (build, created_at) = (attempt.id.clone(), attempt.created_at);
                    tags.push(Tag { name, build, created_at });
                }
            }
        }
        if tags.is_empty() { Err(self.templates.unknown_template(text).await) } else { Ok(tags) }
    }

    /// Gives the build that `target` names, and the tags as they are kept.
    pub async fn add_tags(&self, target: &str, tags: &[String]) -> Result<(BuildId, Vec<String>)> {
        let tags = at_least_one(tags)?;
        let build = self.templates.resolve(target).await;
        let build = build.map_err(|e| e.cannot(format!("tag `{target:.200}`")))?;
        self.check_changeable(&build)?;
        let names = Vec::from_iter(tags.iter().map(String::as_str));
        match self.catalog.templates.add_tags(&build.id, &names).await? {
            Some(garbage) => self.queue.delete(garbage),
            None => return Err(self.templates.unknown_template(target).await),
        }
        Ok((build.id, tags))
    }

    /// A tag that the template lacks is passed over. A build goes with its last tag.
    pub async fn remove_tags(&self, name: &str, tags: &[String]) -> Result<()> {
        let tags = at_least_one(tags)?;
        let Some(build) = self.template(name).await? else {
            return Err(self.templates.unknown_template(name).await);
        };
        self.check_changeable(&build)?;
        for tag in &tags {
            let removed = self.catalog.templates.remove_tags(&build.template, Some(tag)).await?;
            if let Some(garbage) = removed {
                self.queue.delete(garbage);
            }
        }
        Ok(())
    }

    /// The builds that have tags, and all those of the last week.
    pub async fn history(&self, text: &str) -> Result<Vec<Summary>> {
        let attempts = self.attempts.attempts(text, true).await?;
        let mut all = Vec::from_iter(attempts.into_iter().map(|attempt| Summary {
            state: self.attempts.state_of(&attempt),
            id: attempt.id,
            machine: attempt.machine,
            tags: Vec::new(),
            created_at: attempt.created_at,
            updated_at: attempt.updated_at,
        }));
        let tagged = self.templates.tagged_builds(text).await?;
        for Build { id, tag, created_at, snapshot, .. } in tagged {
            match all.iter_mut().find(|summary| summary.id == id) {
                Some(summary) => summary.tags.push(tag),
                None => all.push(Summary {
                    id,
                    state: State::Ready(Tally::default()),
                    machine: snapshot.manifest.machine,
                    tags: vec![tag],
                    created_at,
                    updated_at: created_at,
                }),
            }
        }
        if all.is_empty() { Err(self.templates.unknown_template(text).await) } else { Ok(all) }
    }
}

fn at_least_one(tags: &[String]) -> Result<Vec<String>> {
    if tags.is_empty() { Err(Refusal::invalid("`tags` is empty")) } else { checked_tags(tags) }
}
