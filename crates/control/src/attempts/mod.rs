//! The records of builds from their request on: their states, their logs, and cancelling them.

pub(crate) mod elsewhere;

use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::{Attempt, Build, BuildFilter, Page, PageRequest};
use aenv_types::build::{Failure, Listed, Progress, State, Tally};
use aenv_types::{Kind, Refusal, TemplateId, now};

use crate::Result;
use crate::names::TemplateRef;

/// How long a build waits for its steps, which come once its files are uploaded.
const MOST_WAITING_SECONDS: i64 = 3600;

/// Under the 60 s after which E2B's SDKs give up.
const PATIENCE: Duration = Duration::from_secs(50);

pub(crate) fn failure(message: impl Into<String>) -> Failure {
    Failure { message: message.into(), hint: None, step: None, output: Vec::new() }
}

pub(crate) fn no_such_build(id: &str) -> Refusal {
    // Harbor looks for "not found".
    Refusal::new(Kind::NotFound, format!("the build {id:.40} was not found"))
}

subject! {
    /// The caller's builds, whether they wait, run or have ended.
    pub struct Attempts { builds: Arc<aenv_builder::build::Builds> }
}

impl Attempts {
    pub(crate) async fn attempt(&self, id: &str) -> Result<Option<Attempt>> {
        let Ok(id) = id.to_lowercase().parse() else { return Ok(None) };
        match self.catalog.attempts.get(&id).await? {
            Some(attempt) if attempt.team == *self.team() => self.settled(attempt).await,
            _ => Ok(None),
        }
    }

    /// The builds of the team's own template that `text` names, newest first.
    pub(crate) async fn attempts(&self, text: &str, ended_too: bool) -> Result<Vec<Attempt>> {
        let wanted = TemplateRef::of(text);
        if !wanted.may_be_of(self.team()) {
            return Ok(Vec::new());
        }
        let mut settled = Vec::new();
        for attempt in self.catalog.attempts.list(self.team(), &wanted.template, ended_too).await? {
            settled.extend(self.settled(attempt).await?);
        }
        Ok(settled)
    }

    /// The build's state. One that nobody will ever finish counts as failed.
    pub(crate) fn state_of(&self, attempt: &Attempt) -> State {
        let age = (now() - attempt.created_at).num_seconds();
        match &attempt.state {
            State::Waiting if age > MOST_WAITING_SECONDS => {
                State::Failed(failure("the build's steps never came"))
            }
            State::Building if self.is_elsewhere(attempt) => State::Building,
            State::Building if attempt.server.as_deref() != Some(self.builds.server_id()) => {
                State::Failed(failure("the server stopped during the build"))
            }
            state => state.clone(),
        }
    }

    /// The log from line `first` on. With `wait`, it waits a while for there to be news.
    pub async fn build_progress(
        &self,
        id: &str,
        (first, limit): (u32, u32),
        wait: bool,
    ) -> Result<(TemplateId, Progress)> {
        let news = id.parse().ok().and_then(|id| self.builds.news(&id));
        let known = self.progress(id, first, limit).await?;
        if !wait || !known.1.lines.is_empty() || known.1.state.is_final() {
            return Ok(known);
        }
        match (news, id.parse()) {
            (Some(mut news), _) => drop(tokio::time::timeout(PATIENCE, news.changed()).await),
            (None, Ok(id)) if self.catalog.node().is_some() => {
                self.look_for_news(&id, Some(first)).await
            }
            _ => return Ok(known),
        }
        self.progress(id, first, limit).await
    }

    async fn progress(&self, id: &str, first: u32, limit: u32) -> Result<(TemplateId, Progress)> {
        let Some(attempt) = self.attempt(id).await? else {
            // A pull has no record but its result, and neither has an old build.
            let filter = BuildFilter { tag: Some(id), ..BuildFilter::default() };
            let build =
                self.all_builds(&filter).await?.into_iter().find(|build| build.id.as_str() == id);
            let progress =
                Progress { state: State::Ready(Tally::default()), lines: Vec::new(), length: 0 };
            return Ok((build.ok_or_else(|| no_such_build(id))?.template, progress));
        };
        // The state is read first, so a final one comes with the whole log.
        let lines = self.catalog.attempts.log(&attempt.id, first, limit).await?;
        let length = self.catalog.attempts.log_length(&attempt.id).await?;
        Ok((attempt.template.clone(), Progress { state: self.state_of(&attempt), lines, length }))
    }

    /// The builds of the last week. With `unbuilt`, the latest of each template that has none that succeeded.
    pub async fn list(&self, unbuilt: bool, page: &PageRequest) -> Result<Page<Listed>> {
        let Page { items, next } = self.catalog.attempts.page(self.team(), unbuilt, page).await?;
        let describe = |it: Attempt| Listed {
            state: self.state_of(&it),
            build: it.id,
            template: it.template,
            name: it.name,
            updated_at: it.updated_at,
        };
        Ok(Page { items: items.into_iter().map(describe).collect(), next })
    }

    /// Cancels a build, and waits for it to end.
    pub async fn cancel_build(&self, id: &str) -> Result<()> {
        let attempt = self.attempt(id).await?.ok_or_else(|| no_such_build(id))?;
        if attempt.state == State::Waiting || self.is_elsewhere(&attempt) {
            self.fail(&attempt, "the build was cancelled").await?;
        }
        self.builds.cancel(&attempt.id);
        self.until_ended(&attempt).await;
        Ok(())
    }

    async fn until_ended(&self, attempt: &Attempt) {
        if let Some(mut news) = self.builds.news(&attempt.id) {
            let ended = async { while news.changed().await.is_ok() {} };
            let _ = tokio::time::timeout(PATIENCE, ended).await;
        } else if self.is_elsewhere(attempt) {
            self.look_for_news(&attempt.id, None).await;
        }
    }

    /// A template's builds that are under way, newest first. One whose client went away before it
    /// sent the steps soon stops counting, or others would wait for it.
    pub(crate) async fn under_way(&self, text: &str) -> Result<Vec<Attempt>> {
        let mut attempts = self.attempts(text, false).await?;
        attempts.retain(|attempt| match self.state_of(attempt) {
            State::Waiting => (now() - attempt.created_at).to_std().is_ok_and(|age| age < PATIENCE),
            state => state == State::Building,
        });
        Ok(attempts)
    }

    /// Resolves a name that no tag matches: a build that just lost its tag, or one under way.
    pub(crate) async fn find_recent(&self, wanted: &TemplateRef) -> Result<Option<Build>> {
        if !wanted.may_be_of(self.team()) {
            return Ok(None);
        }
        // A client may start from its own build just after another has taken the tag.
        if let Some(Attempt { id, template, snapshot: Some(snapshot), .. }) =
            self.attempt(wanted.tag()).await?
            && let Some(other) = self.template(&wanted.template).await?
            && other.template == template
        {
            let snapshot = self.catalog.snapshots.get(&snapshot).await?;
            return Ok(snapshot.map(|snapshot| Build { id, snapshot, ..other }));
        }
        // Inspect starts from a name as soon as it exists, which is from its first build's request.
        let attempts = self.under_way(&wanted.template).await?;
        let Some(first) = attempts.iter().rfind(|a| a.tags.iter().any(|tag| tag == wanted.tag()))
        else {
            return Ok(None);
        };
        self.until_ended(first).await;
        let unfinished = || {
            Refusal::new(Kind::NotFound, "the template does not exist yet")
                .hint(format!("its build {} has not succeeded", first.id))
        };
        self.find(wanted).await?.ok_or_else(unfinished).map(Some)
    }
}
