//! Making templates of images.

use std::sync::Arc;

use aenv_catalog::{Build, Level, TemplateKind};
use aenv_image::Source;
use aenv_node::template::{Pull, PullError};
use aenv_types::pull::{PullEvent, PullRequest};
use aenv_types::{Machine, causes};
use tokio::sync::mpsc;

use crate::{Control, Kind, Refusal, Result};

/// Progress is dropped, not queued, for a reader that is this far behind.
const PROGRESS_BACKLOG: usize = 1024;

impl Control {
    /// Makes a template from an image. Once accepted, it goes on whether or not anybody listens.
    pub async fn pull(&self, request: PullRequest) -> Result<mpsc::Receiver<PullEvent>> {
        let name = self.check_name(&request.name, TemplateKind::Image).await?;
        let source: Source =
            request.image.parse().map_err(|error| Refusal::invalid(causes(&error)))?;
        let (usual, image) = (Machine::default(), source.to_string());
        let pull = Pull {
            source,
            credentials: request.credentials,
            cpus: request.cpus.unwrap_or(usual.cpus),
            memory_mib: request.memory_mib.unwrap_or(usual.memory_mib),
            disk_mib: request.disk_mib,
            startup: request.startup,
            plain: request.plain,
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
                let (manifest, _hold) = control.node.pull(pull, report).await?;
                control.publish(Some(&name), TemplateKind::Image, &image, &manifest.id).await
            };
            let last = match pulled.await.map_err(|refusal| refusal.cannot(format!("pull {image}")))
            {
                Ok(build) => PullEvent::Done {
                    template: build.template,
                    build: build.id,
                    name: request.name.to_lowercase(),
                },
                Err(Refusal { message, hint, .. }) => PullEvent::Failed { message, hint },
            };
            let _ = events.send(last).await;
        });
        Ok(receiver)
    }
}

fn is_result_of(build: &Build, pull: &Pull) -> bool {
    let (machine, defaults) = (build.snapshot.manifest.machine, &build.snapshot.manifest.defaults);
    build.snapshot.level != Level::Torn
        && build.source == pull.source.to_string()
        && (machine.cpus, machine.memory_mib) == (pull.cpus, pull.memory_mib)
        && pull.disk_mib.is_none_or(|asked| asked == machine.disk_mib)
        && (pull.startup.is_none() || pull.startup == defaults.startup)
}

impl From<PullError> for Refusal {
    fn from(error: PullError) -> Self {
        Self { kind: Kind::Invalid, message: causes(&error), hint: error.hint() }
    }
}
