//! A template's tags and its history of builds.

use aenv_catalog::{Build, PageRequest};
use aenv_types::build::{State, Tally};
use aenv_types::{BuildId, Machine, TemplateId, Time};

use crate::names::{TemplateRef, checked_tags};
use crate::{Control, Refusal, Result};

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
    /// Those that point at it now.
    pub tags: Vec<String>,
    pub created_at: Time,
    pub updated_at: Time,
}

impl Control {
    /// A template exists from the request of its first build, unless that fails.
    pub async fn template_id(&self, text: &str) -> Result<Option<TemplateId>> {
        // In this order, a build that ends between the two is not missed.
        let first = self.under_way(text).await?.pop();
        Ok(self.template(text).await?.map(|build| build.template).or(first.map(|a| a.template)))
    }

    /// One entry for each tag of the template, newest first.
    pub async fn tagged_builds(&self, text: &str) -> Result<Vec<Build>> {
        let wanted = TemplateRef::of(text);
        Ok(self
            .catalog
            .templates
            .builds(self.team(), &wanted.filter(), &PageRequest::ALL)
            .await?
            .items)
    }

    pub async fn unknown_template(&self, text: &str) -> Refusal {
        let refusal = self.no_such_template(&TemplateRef::of(text)).await;
        refusal.unwrap_or_else(|refusal| refusal).cannot(format!("find `{text:.200}`"))
    }

    /// A new tag is listed from the request of its build. An old one stays on its previous build.
    pub async fn tags(&self, text: &str) -> Result<Vec<Tag>> {
        let under_way = self.under_way(text).await?;
        let tag =
            |build: Build| Tag { name: build.tag, build: build.id, created_at: build.created_at };
        let mut tags: Vec<_> = self.tagged_builds(text).await?.into_iter().map(tag).collect();
        for attempt in under_way {
            for name in attempt.tags {
                if tags.iter().all(|tag| tag.name != name) {
                    tags.push(Tag {
                        name,
                        build: attempt.id.clone(),
                        created_at: attempt.created_at,
                    });
                }
            }
        }
        if tags.is_empty() { Err(self.unknown_template(text).await) } else { Ok(tags) }
    }

    /// Gives the build that `target` names, and the tags as they are kept.
    pub async fn add_tags(&self, target: &str, tags: &[String]) -> Result<(BuildId, Vec<String>)> {
        let tags = at_least_one(tags)?;
        let build =
            self.resolve(target).await.map_err(|e| e.cannot(format!("tag `{target:.200}`")))?;
        self.check_changeable(&build)?;
        match self
            .catalog
            .templates
            .add_tags(&build.id, &Vec::from_iter(tags.iter().map(String::as_str)))
            .await?
        {
            Some(garbage) => self.node.delete(garbage),
            None => return Err(self.unknown_template(target).await),
        }
        Ok((build.id, tags))
    }

    /// A tag that the template lacks is passed over. A build goes with its last tag.
    pub async fn remove_tags(&self, name: &str, tags: &[String]) -> Result<()> {
        let tags = at_least_one(tags)?;
        let Some(build) = self.template(name).await? else {
            return Err(self.unknown_template(name).await);
        };
        self.check_changeable(&build)?;
        for tag in &tags {
            if let Some(garbage) =
                self.catalog.templates.remove_tags(&build.template, Some(tag)).await?
            {
                self.node.delete(garbage);
            }
        }
        Ok(())
    }

    /// The builds that have tags, and all those of the last week.
    pub async fn history(&self, text: &str) -> Result<Vec<Summary>> {
        let attempts = self.attempts(text, true).await?;
        let mut all = Vec::from_iter(attempts.into_iter().map(|attempt| Summary {
            state: self.state_of(&attempt),
            id: attempt.id,
            machine: attempt.machine,
            tags: Vec::new(),
            created_at: attempt.created_at,
            updated_at: attempt.updated_at,
        }));
        for Build { id, tag, created_at, snapshot, .. } in self.tagged_builds(text).await? {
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
        if all.is_empty() { Err(self.unknown_template(text).await) } else { Ok(all) }
    }
}

fn at_least_one(tags: &[String]) -> Result<Vec<String>> {
    if tags.is_empty() { Err(Refusal::invalid("`tags` is empty")) } else { checked_tags(tags) }
}
