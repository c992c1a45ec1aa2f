//! The templates that the server makes and keeps by itself, for creates that name an image.
//!
//! A team has one such template for each image reference. It is an ordinary template with an
//! expiry, and its build records the reference together with the digest that was pulled.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_builder::Builder;
use aenv_builder::images::{Pull, PullError};
use aenv_catalog::{Build, Level, TemplateKind};
use aenv_image::{RegistryError, Source};
use aenv_node::Host;
use aenv_types::pull::Credentials;
use aenv_types::{Kind, Machine, Refusal};
use futures_util::FutureExt;

use crate::Result;
use crate::flights::Flights;
use crate::jobs::{Job, Jobs};
use crate::names::{TemplateRef, team_name};
use crate::sources::Sources;
use crate::start_from::template_name;
use crate::templates::Templates;

/// How long creates wait for a registry to say whether a tag has moved.
const CHECK_LIMIT: Duration = Duration::from_secs(10);

/// The operator's settings for these templates.
#[derive(Clone, Copy, Debug)]
pub struct ImagePolicy {
    /// How long a registry's answer about a tag is used before the registry is asked again.
    pub recheck_after: Duration,
    /// How long a template is kept without a start.
    pub keep_seconds: u32,
}

subject! {
    /// Finds or makes the template for a create that names an image.
    pub(crate) struct ImageTemplates {
        jobs: Jobs,
        sources: Sources,
        templates: Templates,
        host: Arc<Host>,
        builder: Arc<Builder>,
        image_policy: ImagePolicy,
        image_flights: Flights<Build>,
    }
}

impl ImageTemplates {
    /// Finds the team's template of an image, and pulls the image first if it is new or its tag has
    /// moved. A pull boots the template in the size `machine`.
    pub(crate) async fn image_template(&self, source: &Source, machine: Machine) -> Result<Build> {
        self.sources.check_source(source)?;
        if let Some(build) = self.usable_build(source).await?
            && self.is_fresh(&build).await?
        {
            return Ok(build);
        }
        // Other creates may join this one, and must not fail because of its size.
        self.builder.builds.check_size(machine)?;
        self.catalog.quotas.check_size(self.team(), machine)?;
        let key = format!("image {} {source}", self.team());
        let (control, source, lock_key) = (self.clone(), source.clone(), key.clone());
        let work = async move {
            // The flight joins the creates of this node, and the lock makes other nodes wait.
            let _lock = control.host.lock(&lock_key).await?;
            control.refresh(&source, machine).await
        };
        self.image_flights.join(key, work.boxed()).await
    }

    /// Gives `None` also for a build whose snapshot is lost, because a pull can make it again.
    async fn usable_build(&self, source: &Source) -> Result<Option<Build>> {
        let name = TemplateRef::of(&team_name(self.team(), &template_name(source)));
        let Some(build) = self.find(&name).await? else { return Ok(None) };
        let is_usable = build.source.starts_with(&source.to_string())
            && build.snapshot.level != Level::Torn
            && self.host.snapshots.loader.obtain_unless_lost(&build.snapshot.manifest).await?;
        Ok(is_usable.then_some(build))
    }

    /// Whether the build was made or checked so lately that it may be started without a check.
    async fn is_fresh(&self, build: &Build) -> Result<bool> {
        Ok(self.catalog.locks.is_taken(&checked_key(build)).await?)
    }

    async fn refresh(&self, source: &Source, machine: Machine) -> Result<Build> {
        let known = self.usable_build(source).await?;
        if let Some(build) = &known
            && self.is_fresh(build).await?
        {
            return Ok(build.clone());
        }
        let (login, asked_at) = (self.stored_login(source).await?, Instant::now());
        let build = match known {
            Some(build) if !self.is_outdated(source, &build, login.clone()).await? => build,
            _ => self.pull_template(source, login, machine).await?,
        };
        // A lock that nobody releases tells every node, until it lapses, that the tag has been checked.
        let remaining = self.image_policy.recheck_after.saturating_sub(asked_at.elapsed());
        self.catalog.locks.take(&checked_key(&build), "", remaining).await?;
        Ok(build)
    }

    /// Whether the image must be pulled again. A registry that is down counts as saying that the tag
    /// has not moved, so that an outage stops no run whose images are here.
    async fn is_outdated(
        &self,
        source: &Source,
        build: &Build,
        login: Option<Credentials>,
    ) -> Result<bool> {
        // Layers that are loaded on demand keep the login of their pull, which may soon lapse.
        let disk = &build.snapshot.manifest.disk;
        if self.builder.puller.links_with_other_login(disk, login.as_ref()).await? {
            return Ok(true);
        }
        if source.has_digest() {
            return Ok(false);
        }
        let digest = self.builder.puller.image_digest(source, login);
        let answer = match source {
            Source::Registry(_) => tokio::time::timeout(CHECK_LIMIT, digest).await.ok(),
            Source::Layout { .. } | Source::Archive { .. } => Some(digest.await),
        };
        let outage = match answer.map(|digest| digest.map_err(|error| refusal(source, error))) {
            Some(Ok(digest)) => return Ok(build.source != pinned(source, &digest)),
            Some(Err(refusal)) if refusal.kind != Kind::Unavailable => return Err(refusal),
            Some(Err(refusal)) => refusal.message,
            None => "the registry does not answer in time".to_owned(),
        };
        tracing::warn!("cannot check {source}, so sandboxes start from {}: {outage}", build.source);
        Ok(false)
    }

    async fn pull_template(
        &self,
        source: &Source,
        credentials: Option<Credentials>,
        Machine { cpus, memory_mib, .. }: Machine,
    ) -> Result<Build> {
        let name = self.templates.check_name(&template_name(source), TemplateKind::Image).await?;
        if self.find(&name).await?.is_none() {
            // Without this check, each create would pull and boot before it was refused.
            self.catalog.quotas.check_room_for_template(self.team()).await?;
        }
        let _slot = self.jobs.begin(Job::Build)?;
        tracing::info!(team = %self.team(), "pulling {source} for a create");
        let pull = Pull {
            team: self.team().clone(),
            source: source.clone(),
            credentials,
            cpus,
            memory_mib,
            disk_mib: None,
            startup: None,
            plain: false,
            vm: false,
        };
        let pulled = self.builder.puller.pull(pull, Arc::new(drop)).await;
        let pulled = pulled.map_err(|error| refusal(source, error))?;
        let (image, keep) = (pinned(source, &pulled.digest), self.image_policy.keep_seconds);
        let kind = TemplateKind::Image;
        self.templates.publish(Some(&name), kind, &image, &pulled.snapshot, Some(keep)).await
    }

    /// The team's login for the image's registry, which is kept as a secret.
    async fn stored_login(&self, source: &Source) -> Result<Option<Credentials>> {
        let Some(name) = source.registry().map(login_secret) else { return Ok(None) };
        let Some(value) = self.catalog.secrets.value(self.team(), &name).await? else {
            return Ok(None);
        };
        let (username, password) = value.split_once(':').ok_or_else(|| {
            Refusal::invalid(format!("the secret `{name}` is not of the form USER:PASSWORD"))
        })?;
        Ok(Some(Credentials { username: username.to_owned(), password: password.to_owned() }))
    }
}

/// The name of the secret that holds a team's login for `registry`. No host name has an underscore.
fn login_secret(registry: &str) -> String {
    format!("login.{}", registry.replace([':', '[', ']'], "_"))
}

fn checked_key(build: &Build) -> String {
    format!("checked {}", build.id)
}

/// What a build records as its source.
fn pinned(source: &Source, digest: &str) -> String {
    if source.has_digest() { source.to_string() } else { format!("{source}@{digest}") }
}

/// Replaces the advice to run `docker login`, which has no effect on a create.
fn refusal(source: &Source, error: PullError) -> Refusal {
    let wants_login = error.registry_error().is_some_and(RegistryError::login_may_help);
    let refusal = Refusal::from(error);
    match source.registry().filter(|_| wants_login).map(login_secret) {
        Some(secret) => refusal.hint(format!(
            "check the image's name, or store a login as USER:PASSWORD in the secret `{secret}`"
        )),
        None => refusal,
    }
}
