//! Making templates of images.

use std::sync::Arc;

use aenv_catalog::TemplateKind;
use aenv_image::Source;
use aenv_node::template::PullError;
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
        let usual = Machine::default();
        let machine = Machine {
            cpus: request.cpus.unwrap_or(usual.cpus),
            memory_mib: request.memory_mib.unwrap_or(usual.memory_mib),
            ..usual
        };
        let (events, receiver) = mpsc::channel(PROGRESS_BACKLOG);
        let (control, progress) = (self.clone(), events.clone());
        let report = Arc::new(move |event| drop(progress.try_send(event)));
        tokio::spawn(async move {
            let image = source.to_string();
            let pulled = async {
                let (manifest, _hold) = control
                    .node
                    .pull(source, request.credentials, machine, request.startup, report)
                    .await?;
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

impl From<PullError> for Refusal {
    fn from(error: PullError) -> Self {
        Self { kind: Kind::Invalid, message: causes(&error), hint: error.hint() }
    }
}
