//! Finding, making and deleting templates. A user's snapshot is one too.

use std::cmp::Reverse;
use std::sync::Arc;

use aenv_catalog::{
    Build, BuildFilter, Level, NewBuild, Page, PageRequest, Published, TemplateKind,
};
use aenv_snapshots::SyncQueue;
use aenv_types::access::Need;
use aenv_types::storage::Expiry;
use aenv_types::{Kind, Refusal, SnapshotId, TemplateId};

use crate::attempts::Attempts;
use crate::names::{DEFAULT_TAG, TemplateRef, team_name};
use crate::{Result, access};

/// How many names are compared with a mistyped one.
const MOST_CANDIDATES: u32 = 10_000;

subject! {
    /// The templates and snapshots that the caller can see.
    pub struct Templates {
        attempts: Attempts,
        queue: SyncQueue,
        builds: Arc<aenv_builder::build::Builds>,
    }
}

impl Templates {
    /// The build to start from.
    pub(crate) async fn resolve(&self, text: &str) -> Result<Build> {
        let wanted = TemplateRef::of(text);
        let found = match self.find(&wanted).await? {
            None => self.attempts.find_recent(&wanted).await?,
            found => found,
        };
        match found {
            Some(build) if build.snapshot.level == Level::Torn => {
                let message = "it is torn: the host went down before it was on the disk";
                Err(Refusal::new(Kind::Fault, message).hint("delete it and make it again"))
            }
            Some(build) => Ok(build),
            None => Err(self.no_such_template(&wanted).await?),
        }
    }

    async fn no_such_template(&self, wanted: &TemplateRef) -> Result<Refusal> {
        const ALL: &str = "`aenv template list` shows them all";
        let names = self.catalog.templates.names(self.team(), MOST_CANDIDATES).await?;
        let start: String = wanted.template.chars().take(200).collect();
        let distances = names.iter().map(|name| (strsim::damerau_levenshtein(name, &start), name));
        let hint = match distances.min() {
            Some((0, name)) => format!("`{name}` has no tag `{}`", wanted.tag()),
            _ if wanted.template == "base" => "`aenv setup` makes it".to_owned(),
            Some((1..=2, name)) => format!("did you mean `{name}`? {ALL}"),
            _ => ALL.to_owned(),
        };
        // Harbor looks for "does not exist".
        Ok(Refusal::new(Kind::NotFound, "the template does not exist").hint(hint))
    }

    /// Each template that was made from an image, with the builds of its tags, newest first.
    pub async fn templates(&self) -> Result<Vec<Vec<Build>>> {
        let filter = BuildFilter { kind: Some(TemplateKind::Image), ..BuildFilter::default() };
        let mut builds = self.all_builds(&filter).await?;
        builds.sort_by_key(|build| Reverse((build.template_created_at, build.template.clone())));
        Ok(builds.chunk_by(|a, b| a.template == b.template).map(<[Build]>::to_vec).collect())
    }

    pub async fn snapshots(
        &self,
        sandbox: Option<&str>,
        name: Option<&str>,
        page: &PageRequest,
    ) -> Result<Page<Build>> {
        let name = name.map(TemplateRef::of);
        if name.as_ref().is_some_and(|name| !name.may_be_of(self.team())) {
            return Ok(Page { items: Vec::new(), next: None });
        }
        let filter = BuildFilter {
            // A shared one would give away the id of the sandbox that it was taken of.
            owner: Some(self.team()),
            kind: Some(TemplateKind::Snapshot),
            template: name.as_ref().map(|name| name.template.as_str()),
            tag: name.as_ref().and_then(|name| name.tag.as_deref()),
            source: sandbox,
            uncounted: false,
        };
        Ok(self.catalog.templates.builds(self.team(), &filter, page).await?)
    }

    /// Deletes one tag if `text` has one, or else the whole template, whose builds under way are
    /// cancelled. Its sandboxes run on.
    pub async fn delete_template(&self, text: &str) -> Result<()> {
        let wanted = TemplateRef::of(text);
        let removed = match self.changeable(text).await? {
            Some(id) => {
                let attempts = self.attempts.attempts(id.as_str(), true).await?;
                let garbage =
                    self.catalog.templates.remove_tags(&id, wanted.tag.as_deref()).await?;
                if let Some(attempt) = attempts.first()
                    && self.catalog.attempts.get(&attempt.id).await?.is_none()
                {
                    self.builds.forget(&id);
                }
                garbage
            }
            None => None,
        };
        let Some(garbage) = removed else {
            return Err(self.no_such_template(&wanted).await?.cannot(format!("delete `{text}`")));
        };
        self.queue.delete(garbage);
        Ok(())
    }

    /// Checks that the caller may publish under a name, before the work of building is done.
    pub(crate) async fn check_name(&self, text: &str, kind: TemplateKind) -> Result<TemplateRef> {
        let (name, team) = (TemplateRef::checked(text)?, self.team());
        if !name.may_be_of(team) {
            return Err(Refusal::invalid(format!("{text:?} cannot be a name in team `{team}`"))
                .hint("leave out the part up to the `/`"));
        }
        match self.template(&team_name(team, &name.template)).await? {
            Some(other) if other.kind != kind || other.name.as_ref() != Some(&name.template) => {
                return Err(name_taken(text));
            }
            Some(other) => self.check_changeable(&other)?,
            None => {}
        }
        Ok(TemplateRef { team: Some(team.clone()), ..name })
    }

    /// Like [`Self::check_name`] for a snapshot, which need not have a name.
    pub(crate) async fn check_snapshot_name(
        &self,
        text: Option<&str>,
    ) -> Result<Option<TemplateRef>> {
        let Some(text) = text else { return Ok(None) };
        self.check_name(text, TemplateKind::Snapshot).await.map(Some)
    }

    /// With `unused_seconds`, the template expires after that long unless it has its own setting.
    pub(crate) async fn publish(
        &self,
        name: Option<&TemplateRef>,
        kind: TemplateKind,
        source: &str,
        snapshot: &SnapshotId,
        unused_seconds: Option<u32>,
    ) -> Result<Build> {
        let tag = name.map_or(DEFAULT_TAG, TemplateRef::tag);
        let name = name.map(|name| name.template.as_str());
        let new = NewBuild { owner: self.owner(), name, tag, kind, source, snapshot };
        match self.catalog.templates.publish_expiring(&new, unused_seconds).await? {
            Published::As(build, garbage) => {
                self.queue.delete(garbage);
                Ok(*build)
            }
            Published::NameTaken => Err(name_taken(name.unwrap_or_default())),
        }
    }

    /// A template exists from the request of its first build, unless that fails.
    pub async fn template_id(&self, text: &str) -> Result<Option<TemplateId>> {
        // In this order, a build that ends between the two is not missed.
        let first = self.attempts.under_way(text).await?.pop();
        Ok(self.template(text).await?.map(|build| build.template).or(first.map(|a| a.template)))
    }

    /// One entry for each tag of the template, newest first.
    pub async fn tagged_builds(&self, text: &str) -> Result<Vec<Build>> {
        self.all_builds(&TemplateRef::of(text).filter()).await
    }

    pub async fn unknown_template(&self, text: &str) -> Refusal {
        let refusal = self.no_such_template(&TemplateRef::of(text)).await;
        refusal.unwrap_or_else(|refusal| refusal).cannot(format!("find `{text:.200}`"))
    }

    /// The template that `text` names, which may have no build yet, if the caller may change it.
    async fn changeable(&self, text: &str) -> Result<Option<TemplateId>> {
        let own = self.attempts.attempts(text, true).await?.pop().map(|attempt| attempt.template);
        match self.template(text).await? {
            Some(build) if own.is_none() || build.team == *self.team() => {
                self.check_changeable(&build).map(|()| Some(build.template))
            }
            _ => Ok(own),
        }
    }

    /// Sets whether every team may start the template, and gives any one of its builds.
    pub async fn share(&self, text: &str, shared: Option<bool>) -> Result<Build> {
        let Some(build) = self.template(text).await? else {
            return Err(self.unknown_template(text).await);
        };
        let Some(shared) = shared.filter(|&shared| shared != build.shared) else {
            return Ok(build);
        };
        access::require(&self.caller, Need::Admin)?;
        let conflict =
            |why: &str| Refusal::new(Kind::Conflict, why).cannot(format!("share `{text}`"));
        let attempts = self.attempts.attempts(build.template.as_str(), false).await?;
        if shared && attempts.iter().any(|attempt| !self.attempts.state_of(attempt).is_final()) {
            return Err(conflict("a build of it is under way, and would change it for every team"));
        }
        if !self.catalog.templates.set_shared(&build.template, shared).await? {
            return Err(conflict("another team's template of that name is shared"));
        }
        Ok(Build { shared, ..build })
    }

    pub async fn set_expiry(&self, name: &str, expiry: Expiry) -> Result<()> {
        if name.contains(':') {
            let refusal = Refusal::invalid("a template expires with all its tags");
            return Err(refusal.hint("leave out the tag"));
        }
        let build = match self.template(name).await? {
            Some(build) => build,
            None => self.named(name, "set the expiry of").await?,
        };
        self.check_changeable(&build)?;
        Ok(self.catalog.templates.set_expiry(&build.template, expiry).await?)
    }

    /// As [`Self::resolve`], with the `action` that failed in the refusal.
    pub(crate) async fn named(&self, name: &str, action: &str) -> Result<Build> {
        let build = self.resolve(name).await;
        build.map_err(|refusal| refusal.cannot(format_args!("{action} `{name}`")))
    }
}

pub(crate) fn name_taken(name: &str) -> Refusal {
    Refusal::new(Kind::Conflict, format!("the name `{name}` is taken")).hint(
        "snapshots and the templates of images cannot replace each other; delete the other first",
    )
}
