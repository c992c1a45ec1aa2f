//! Making templates of images, and images of templates.

use std::sync::Arc;

use aenv_builder::Builder;
use aenv_builder::images::{Pull, Push};
use aenv_catalog::{Build, Level, TemplateKind};
use aenv_image::Source;
use aenv_types::pull::{PullEvent, PullRequest, PushEvent, PushRequest};
use aenv_types::{Machine, Refusal};
use tokio::sync::mpsc;

use crate::Result;
use crate::jobs::{Job, Jobs};
use crate::sources::Sources;
use crate::templates::Templates;

/// Progress is dropped, not queued, for a reader that is this far behind.
const PROGRESS_BACKLOG: usize = 1024;

subject! {
    /// Pulls and pushes for the caller.
    pub struct Images { jobs: Jobs, sources: Sources, templates: Templates, builder: Arc<Builder> }
}

impl Images {
    /// Makes a template from an image. Once accepted, it goes on whether or not anybody listens.
    pub async fn pull(&self, request: PullRequest) -> Result<mpsc::Receiver<PullEvent>> {
        let name = self.templates.check_name(&request.name, TemplateKind::Image).await?;
        let (source, slot) = (self.sources.source(&request.image)?, self.jobs.begin(Job::Build)?);
        let (usual, image) = (Machine::default(), source.to_string());
        let pull = Pull {
            team: self.team().clone(),
            source,
            credentials: request.credentials,
            cpus: request.cpus.unwrap_or(usual.cpus),
            memory_mib: request.memory_mib.unwrap_or(usual.memory_mib),
            disk_mib: request.disk_mib,
            startup: request.startup,
            plain: request.plain,
            vm: request.vm,
        };
        let (events, receiver) = mpsc::channel(PROGRESS_BACKLOG);
        let (control, progress) = (self.clone(), events.clone());
        let report = Arc::new(move |event| drop(progress.try_send(event)));
        tokio::spawn(async move {
            let pulled = async {
                if request.if_missing
                    && let Some(build) = control.find(&name).await?
                    && is_result_of(&build, &pull)
                {
                    report(PullEvent::Kept);
                    return Ok(build);
                }
                let pulled = control.builder.puller.pull(pull, report).await?;
                let (templates, snapshot) = (&control.templates, &pulled.snapshot);
                templates.publish(Some(&name), TemplateKind::Image, &image, snapshot, None).await
            };
            let last = match pulled.await.map_err(|refusal| refusal.cannot(format!("pull {image}")))
            {
                Ok(build) => PullEvent::Done {
                    template: build.template,
                    build: build.id,
                    name: request.name.to_lowercase(),
                },
                Err(Refusal { kind, message, hint, .. }) => {
                    PullEvent::Failed { message, hint, fault: Some(kind.blame()) }
                }
            };
            drop(slot);
            let _ = events.send(last).await;
        });
        Ok(receiver)
    }

    /// Writes a template or a snapshot to a registry. Once accepted, it goes on as a pull does.
    pub async fn push(&self, request: PushRequest) -> Result<mpsc::Receiver<PushEvent>> {
        let action = format!("push `{}`", request.template);
        let push = self.check_push(request).await.map_err(|refusal| refusal.cannot(&action))?;
        let slot = self.jobs.begin(Job::Build)?;
        let (events, receiver) = mpsc::channel(PROGRESS_BACKLOG);
        let (builder, progress) = (self.builder.clone(), events.clone());
        let report = Arc::new(move |event| drop(progress.try_send(event)));
        tokio::spawn(async move {
            let last = match builder.pusher.push(push, report).await {
                Ok(image) => PushEvent::Done { image: image.to_string() },
                Err(error) => {
                    let Refusal { message, hint, .. } = Refusal::from(error).cannot(action);
                    PushEvent::Failed { message, hint }
                }
            };
            drop(slot);
            let _ = events.send(last).await;
        });
        Ok(receiver)
    }

    async fn check_push(&self, request: PushRequest) -> Result<Push> {
        let PushRequest { template, image, credentials, referrer } = request;
        let reference = match self.sources.source(&image)? {
            Source::Registry(reference) if referrer || !reference.has_digest() => reference,
            _ => {
                let refusal = Refusal::invalid("an image is pushed to a registry, under a tag");
                return Err(refusal.hint("write [HOST/]NAME[:TAG]"));
            }
        };
        let Build { snapshot, kind, .. } = self.templates.resolve(&template).await?;
        let is_flushed = kind != TemplateKind::Snapshot;
        let team = self.team().clone();
        Ok(Push { team, snapshot: snapshot.manifest, is_flushed, reference, credentials, referrer })
    }
}

fn is_result_of(build: &Build, pull: &Pull) -> bool {
    let (machine, defaults) = (build.snapshot.manifest.machine, &build.snapshot.manifest.defaults);
    build.snapshot.level != Level::Torn
        && build.source == pull.source.to_string()
        && (machine.cpus, machine.memory_mib) == (pull.cpus, pull.memory_mib)
        && pull.disk_mib.is_none_or(|asked| asked == machine.disk_mib)
        && (defaults.vm || !pull.vm)
        && (pull.startup.is_none() || pull.startup == defaults.startup)
}
