//! Building from a Dockerfile.

use std::collections::BTreeMap;
use std::sync::Arc;

use aenv_builder::build::{
    Archive, BuildSession, Disk, Download, Files, Mount, Operation, Run, StepError,
};
use aenv_dockerfile::{
    Action, Dockerfile, MountKind, Origin, Plan, Scope, Settings, Source, Stage, Step,
    read_ignore_file,
};
use aenv_image::Reference;
use aenv_types::build::guest::Placement;
use aenv_types::build::{BuildRequest, Failure, Filter, LogKind, SEND_CONTEXT_HINT, Started};
use aenv_types::{Defaults, Kind, Machine, Refusal, SnapshotId, Startup, causes};

use super::Builds;
use super::bases::{self, Outcome};
use super::job::Work;
use crate::Result;
use crate::attempts::failure;
use crate::jobs::Job;
use crate::names::TemplateRef;

const MOST_IGNORE_BYTES: usize = 64 << 10;

struct Recipe {
    request: BuildRequest,
    plan: Plan,
    context: Option<Arc<Archive>>,
}

async fn without_ignored(context: Arc<Archive>, text: &str) -> Result<Archive> {
    if text.len() > MOST_IGNORE_BYTES {
        return Err(Refusal::invalid(format!("`ignore` is over {MOST_IGNORE_BYTES} bytes")));
    }
    let ignore = read_ignore_file(text);
    let left = tokio::task::spawn_blocking(move || context.without(|path| ignore.excludes(path)));
    let fault = |error: &dyn std::error::Error| Refusal::new(Kind::Fault, causes(error));
    left.await.map_err(|error| fault(&error))?.map_err(|error| fault(&error))
}

impl Builds {
    /// A Dockerfile with a syntax error is refused, and starts no build.
    pub async fn build(&self, request: BuildRequest) -> Result<Started> {
        let file = Dockerfile::parse(&request.dockerfile);
        let plan = file.and_then(|file| file.plan(request.target.as_deref(), &request.args));
        let plan = plan.map_err(|error| {
            let refusal = Refusal::invalid(error.to_string()).cannot("read the Dockerfile");
            Refusal { hint: error.hint.clone(), ..refusal }
        })?;
        let mut context = match &request.context {
            Some(digest) => self.contexts.uploaded(digest).await?,
            None => None,
        };
        if let Some((whole, text)) = context.clone().zip(request.ignore.as_deref()) {
            context = Some(Arc::new(without_ignored(whole, text).await?));
        }
        if context.is_none() && plan.reads_context() {
            let message = "the Dockerfile reads a context, and the server has none";
            return Err(Refusal::invalid(message).hint("send it first; it is kept for an hour"));
        }
        let source = request.source.clone().unwrap_or_else(|| "Dockerfile".into());
        crate::local_images::check_source(&source)?;
        let usual = Machine::default();
        let machine = Machine {
            cpus: request.cpus.unwrap_or(usual.cpus),
            memory_mib: request.memory_mib.unwrap_or(usual.memory_mib),
            ..usual
        };
        let slot = self.jobs.begin(Job::Build)?;
        let attempt = self.request_build(&request.name, &[], machine).await?;
        let started = Started { template: attempt.template.clone(), build: attempt.id.clone() };
        self.launch(attempt, slot, source, Recipe { request, plan, context }).await?;
        Ok(started)
    }
}

impl Work for Recipe {
    async fn perform(&self, builds: &Builds, session: &mut BuildSession) -> Outcome<SnapshotId> {
        for name in &self.plan.unused_args {
            session.log(LogKind::Warning, format!("no ARG declares the build argument {name}"));
        }
        if self.request.vm || self.plan.needs_vm() {
            session.use_vms();
        }
        if self.plan.has_cache_mounts() {
            session.expect_cache_mounts();
        }
        let mut stages = Stages { builds, recipe: self, session, known: BTreeMap::new() };
        let mut last = Origin::Scratch;
        for stage in &self.plan.stages {
            last = Origin::Stage(stage.position);
            let built = stages.stage(stage).await?;
            stages.known.insert(last.clone(), built);
        }
        let (disk, settings) = stages.origin(&last).await?;
        let BuildRequest { lazy, no_cache, .. } = self.request;
        bases::finish(session, &disk, self.defaults(settings), lazy, no_cache).await
    }
}

impl Recipe {
    fn defaults(&self, Settings { defaults, .. }: Settings) -> Defaults {
        let words = Some([&defaults.entrypoint[..], &defaults.cmd].concat());
        let own = words.filter(|it| !it.is_empty()).map(|it| serde_json::json!(it).to_string());
        let mut startup = match (self.request.start_command.clone(), defaults.startup) {
            (None, Some(inherited)) => inherited,
            (asked, _) => {
                Startup { command: asked.or(own).unwrap_or_default(), ..Startup::default() }
            }
        };
        startup.ready = self.request.ready_command.clone().unwrap_or(startup.ready);
        Defaults { startup: Some(startup), vm: defaults.vm || self.request.vm, ..defaults }
    }
}

struct Stages<'a> {
    builds: &'a Builds,
    recipe: &'a Recipe,
    session: &'a mut BuildSession,
    known: BTreeMap<Origin, (Disk, Settings)>,
}

fn at(step: &Step) -> impl Fn(Failure) -> Failure {
    move |cause| Failure {
        message: format!("line {}: `{:.120}` failed: {}", step.line, step.text, cause.message),
        step: Some(step.line.to_string()),
        ..cause
    }
}

impl Stages<'_> {
    fn announce(&self, step: &Step) {
        self.session.log(LogKind::Step, format!("line {}: {:.500}", step.line, step.text));
    }

    async fn stage(&mut self, stage: &Stage) -> Outcome<(Disk, Settings)> {
        self.announce(&stage.from);
        let (mut disk, settings) = self.origin(&stage.origin).await.map_err(at(&stage.from))?;
        let refused = |error: aenv_dockerfile::Error| at(&stage.from)(failure(error.problem));
        let mut scope = Scope::new(&self.recipe.plan, stage, settings).map_err(refused)?;
        let triggers = scope.take_triggers(stage).map_err(refused)?;
        if triggers.iter().any(Step::has_cache_mounts) {
            self.session.expect_cache_mounts();
        }
        for step in triggers.iter().chain(&stage.steps) {
            self.announce(step);
            let done = async {
                let action = scope.apply(step);
                let action = action.map_err(|e| Failure { hint: e.hint, ..failure(e.problem) })?;
                Ok(match self.operation(action, &disk, &scope.settings.defaults).await? {
                    Some(work) => {
                        self.session.apply(&disk, &work, self.recipe.request.no_cache).await?
                    }
                    None => disk.clone(),
                })
            };
            disk = done.await.map_err(at(step))?;
        }
        Ok((disk, scope.settings))
    }

    /// A template on this server comes before an image of the same name, as a local image does
    /// under Docker.
    async fn origin(&mut self, origin: &Origin) -> Outcome<(Disk, Settings)> {
        if let Some(known) = self.known.get(origin) {
            return Ok(known.clone());
        }
        let found = match origin {
            Origin::Named(name) => match self.template(name).await? {
                Some(name) => {
                    bases::from_template(self.session, &self.builds.templates.resolve(&name).await?)
                        .await?
                }
                None => {
                    let login = |host: &str| self.recipe.request.logins.get(host).cloned();
                    bases::from_image(self.session, &self.builds.sources.source(name)?, login)
                        .await?
                }
            },
            Origin::Stage(_) => {
                return Err(failure(
                    "its stage was not built, because nothing in this file needs it",
                ));
            }
            Origin::Scratch => {
                let defaults = Defaults { workdir: Some("/".into()), ..Defaults::default() };
                (self.session.scratch().await?, Settings { defaults, ..Settings::default() })
            }
        };
        self.known.insert(origin.clone(), found.clone());
        Ok(found)
    }

    /// The template that `name` means, if any: one of that name, or the local image of that name.
    async fn template(&self, name: &str) -> Outcome<Option<String>> {
        let local = name.parse::<Reference>().ok().map(|image| image.local_name());
        for name in [name.to_owned()].into_iter().chain(local) {
            if self.builds.find(&TemplateRef::of(&name)).await?.is_some() {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    async fn operation(
        &mut self,
        action: Action,
        disk: &Disk,
        defaults: &Defaults,
    ) -> Outcome<Option<Operation>> {
        Ok(Some(match action {
            Action::Nothing => return Ok(None),
            Action::Inert => {
                self.session.log(LogKind::Note, "it has no effect on a sandbox");
                return Ok(None);
            }
            Action::MakeDirectory(destination) => {
                let placement =
                    Placement { destination, owner: defaults.user.clone(), ..Placement::default() };
                Operation::Copy(vec![Files::EmptyDirectory], placement)
            }
            Action::Copy(aenv_dockerfile::Copy { sources, destination, owner, mode }) => {
                let mut files = Vec::new();
                for source in sources {
                    files.push(match self.files(source).await? {
                        // What the URL gives today decides whether the step is cached.
                        Files::Download(download) if download.checksum.is_none() => {
                            self.session.download(disk, &download).await?
                        }
                        files => files,
                    });
                }
                let placement = Placement { destination, owner, mode, ..Placement::default() };
                Operation::Copy(files, placement)
            }
            Action::Run(run) => Operation::Run(self.run(run, defaults).await?),
        }))
    }

    async fn files(&mut self, source: Source) -> Outcome<Files> {
        Ok(match source {
            Source::Text { name, text } => Files::Text { name, text, mode: 0o644 },
            Source::Url { url, checksum, unpacks } => {
                Files::Download(Download { url, checksum, unpacks })
            }
            Source::Other { from, patterns, filter } => {
                Files::OnDisk { disk: self.origin(&from).await?.0, patterns, filter }
            }
            Source::Context { patterns, filter, unpacks } => {
                let missing = || Refusal::invalid("there is no context").hint(SEND_CONTEXT_HINT);
                let context = self.recipe.context.as_ref().ok_or_else(missing)?;
                let selection = context.select(&patterns, filter).map_err(|error| {
                    let hint = "sources start at the context's root; check .dockerignore too";
                    Failure { hint: Some(hint.into()), ..StepError::from(error).into() }
                })?;
                if selection.is_empty() {
                    self.session.log(LogKind::Warning, "nothing in the context matches");
                }
                Files::Uploaded { selection, unpacks }
            }
        })
    }

    async fn run(&mut self, written: aenv_dockerfile::Run, defaults: &Defaults) -> Outcome<Run> {
        let aenv_dockerfile::Run { command, script, env, mut proxies, mounts, network } = written;
        proxies.retain(|name, _| !env.contains_key(name));
        let mut run = Run {
            user: defaults.user.clone().unwrap_or_else(|| "0".into()),
            workdir: Some(defaults.workdir.clone().unwrap_or_else(|| "/".into())),
            uncached_env: proxies,
            offline: !network,
            command,
            env,
            ..Run::default()
        };
        if let Some(text) = script {
            let files = Files::Text { name: "script".into(), text, mode: 0o755 };
            run.mounts.push(Mount::Files { files, target: run.command.concat(), writable: false });
        }
        for mount in mounts {
            self.mount(mount, &mut run).await?;
        }
        Ok(run)
    }

    async fn mount(&mut self, mount: aenv_dockerfile::Mount, run: &mut Run) -> Outcome<()> {
        let (target, writable) = (mount.target.clone().unwrap_or_default(), mount.writable);
        run.mounts.push(match mount.kind {
            MountKind::Memory { size } => Mount::Memory { target, size },
            MountKind::Cache { id, exclusive, mode, uid, gid } => {
                Mount::Cache { id, target, writable, exclusive, mode, uid, gid }
            }
            MountKind::Bind { from, source } => {
                let (patterns, filter) = (vec![source], Filter::default());
                let source = match from {
                    Some(from) => Source::Other { from, patterns, filter },
                    None => Source::Context { patterns, filter, unpacks: false },
                };
                Mount::Files { files: self.files(source).await?, target, writable }
            }
            MountKind::Secret { id, variable, required, mode, uid, gid } => {
                let Some(value) = self.recipe.request.secrets.get(&id).cloned() else {
                    let missing = Refusal::invalid(format!("the secret `{id}` was not given"))
                        .hint(format!("pass --secret id={id},src=FILE"));
                    return if required { Err(missing.into()) } else { Ok(()) };
                };
                run.secret_env.extend(variable.map(|name| (name, value.clone())));
                if mount.target.is_none() {
                    return Ok(());
                }
                Mount::Secret { value, target, mode, uid, gid }
            }
        });
        Ok(())
    }
}
