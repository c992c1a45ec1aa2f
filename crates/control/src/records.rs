//! What a caller can learn from the catalog alone, and so from a gateway.

use std::sync::Arc;

use aenv_catalog::{
    Build, BuildFilter, Catalog, Owner, Page, PageRequest, SandboxFilter, TemplateKind,
};
use aenv_cluster::Demand;
use aenv_types::access::{Caller, Need};
use aenv_types::sandbox::Sandbox;
use aenv_types::{Kind, Refusal, Team, Time};

use crate::names::TemplateRef;
use crate::start_from::StartFrom;
use crate::{Result, limits};

/// A caller, and what it can read in the catalog.
#[derive(Clone, Debug)]
pub struct Records {
    pub(crate) caller: Arc<Caller>,
    pub(crate) catalog: Catalog,
}

#[derive(Debug, Default)]
pub struct Listing {
    /// `Some(true)` for running ones only, `Some(false)` for paused ones only.
    pub running: Option<bool>,
    pub template: Option<String>,
    pub started_from: Option<Time>,
    pub id_prefix: Option<String>,
    pub metadata: Vec<(String, String)>,
}

impl Records {
    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    pub fn team(&self) -> &Team {
        &self.caller.team
    }

    /// Every build that matches, among the team's own templates and the shared ones.
    pub(crate) async fn all_builds(&self, filter: &BuildFilter<'_>) -> Result<Vec<Build>> {
        Ok(self.catalog.templates.builds(self.team(), filter, &PageRequest::ALL).await?.items)
    }

    pub(crate) async fn find(&self, wanted: &TemplateRef) -> Result<Option<Build>> {
        let filter = BuildFilter { tag: Some(wanted.tag()), uncounted: true, ..wanted.filter() };
        let mut found = self.all_builds(&filter).await?;
        // A name may look like another template's id, and must not take its place.
        found.sort_by_key(|build| build.template.as_str() == wanted.template);
        Ok(found.pop())
    }

    /// Any build of the template that has this name or id.
    pub async fn template(&self, text: &str) -> Result<Option<Build>> {
        let wanted = TemplateRef::of(text);
        let page = PageRequest { limit: 1, ..PageRequest::ALL };
        Ok(self.catalog.templates.builds(self.team(), &wanted.filter(), &page).await?.items.pop())
    }

    /// What a sandbox of this template needs of its node.
    pub async fn demand(&self, template: &str) -> Result<Option<Demand>> {
        let build = self.find(&TemplateRef::of(template)).await?;
        Ok(build.map(|it| Demand::of(&it.snapshot.manifest, it.kind == TemplateKind::Snapshot)))
    }

    pub async fn sandboxes(&self, listing: Listing, page: &PageRequest) -> Result<Page<Sandbox>> {
        let template = match &listing.template {
            None => None,
            // Sandboxes outlive their template, and are then still found by its id.
            Some(text) => {
                let name = StartFrom::of_template_id(text)?.template();
                match self.template(&name).await?.map(|it| it.template).or(text.parse().ok()) {
                    None => return Ok(Page { items: Vec::new(), next: None }),
                    template => template,
                }
            }
        };
        let Listing { running, started_from, id_prefix, metadata, .. } = listing;
        limits::metadata(&metadata.iter().cloned().collect())?;
        let filter = SandboxFilter { running, template, started_from, id_prefix, metadata };
        Ok(self.catalog.sandboxes.list(self.team(), &filter, page).await?)
    }

    pub(crate) fn owner(&self) -> Owner<'_> {
        Owner { team: self.team(), may_change_shared: self.caller.may(Need::Admin) }
    }

    pub(crate) fn check_changeable(&self, build: &Build) -> Result<()> {
        if build.shared && !self.caller.may(Need::Admin) {
            let name = build.name.as_deref().unwrap_or(build.template.as_str());
            let message =
                format!("`{name}` is shared with every team, so only an admin changes it");
            return Err(Refusal::new(Kind::Forbidden, message));
        }
        Ok(())
    }
}
