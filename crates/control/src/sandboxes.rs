//! What users do with sandboxes.

use std::sync::Arc;

use aenv_catalog::{Build, Page, PageRequest, SandboxFilter, TemplateKind};
use aenv_node::{Connected, Hold, Keep, Live, NewSandbox, Origin, Resume};
use aenv_types::agent::DriveMount;
use aenv_types::sandbox::{Journal, Outbound, Sandbox, Settings, State};
use aenv_types::{Machine, Manifest, SandboxId, Time, random_hex};
use futures_util::future::join_all;

use crate::{Control, DriveRequest, MountRequest, OutboundRequest, Refusal, Result, limits};

#[derive(Debug)]
pub struct Create {
    pub template: String,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
    pub drives: Vec<DriveRequest>,
    /// Tokens that are present here are replaced with new ones, and the policy with `outbound`.
    pub settings: Settings,
    pub outbound: OutboundRequest,
    pub mounts: Vec<MountRequest>,
    pub idempotency_key: Option<String>,
}

#[derive(Debug, Default)]
pub struct Listing {
    /// `Some(true)` for running ones only, `Some(false)` for paused ones only.
    pub running: Option<bool>,
    pub template: Option<String>,
    pub started_from: Option<Time>,
    pub metadata: Vec<(String, String)>,
}

fn with_new_tokens(mut settings: Settings) -> Settings {
    for token in [&mut settings.agent_token, &mut settings.ingress.token].into_iter().flatten() {
        *token = random_hex::<32>();
    }
    settings
}

/// Runs `work` on the sandbox that `id` names, and says in a refusal what could not be done to it.
async fn on<T, E: Into<Refusal>, F: Future<Output = std::result::Result<T, E>>>(
    id: &str,
    action: &str,
    work: impl FnOnce(SandboxId) -> F,
) -> Result<T> {
    let result = match id.parse() {
        Ok(id) => work(id).await.map_err(Into::into),
        Err(_) => Err(aenv_node::CommandError::NotFound.into()),
    };
    result.map_err(|refusal| refusal.cannot(format_args!("{action} sandbox {id}")))
}

impl Control {
    pub async fn create(&self, create: Create) -> Result<Arc<Sandbox>> {
        let action = format!("start a sandbox from `{}`", create.template);
        let created = async {
            limits::settings(&create.settings)?;
            let outbound = self.check_outbound(create.outbound).await?;
            let mounts = self.check_mounts(create.mounts).await?;
            let drives = self.check_drives(create.drives, &mounts).await?;
            let build = self.resolve(&create.template).await?;
            let own = build.snapshot.manifest.machine;
            let machine = Machine {
                cpus: create.cpus.unwrap_or(own.cpus),
                memory_mib: create.memory_mib.unwrap_or(own.memory_mib),
                disk_mib: create.disk_mib.unwrap_or(own.disk_mib),
            };
            if machine.disk_mib < own.disk_mib {
                let message = format!("its disk has {} MiB, and can only grow", own.disk_mib);
                return Err(
                    Refusal::invalid(message).hint("`aenv pull --disk` makes a smaller one")
                );
            }
            let (manifest, origin, _hold) =
                self.fit(build.snapshot.manifest, build.kind, machine, drives).await?;
            let new = NewSandbox {
                origin,
                manifest: Arc::new(manifest),
                template: build.template,
                alias: build.name,
                machine,
                settings: with_new_tokens(Settings { outbound, mounts, ..create.settings }),
                idempotency_key: create.idempotency_key,
            };
            Ok(self.node.create(new).await?)
        };
        created.await.map_err(|refusal: Refusal| refusal.cannot(action))
    }

    /// The snapshot to start from, in this size and with these drives.
    async fn fit(
        &self,
        manifest: Manifest,
        kind: TemplateKind,
        machine: Machine,
        drives: Vec<(Manifest, DriveMount)>,
    ) -> Result<(Manifest, Origin, Option<Hold>)> {
        match kind {
            TemplateKind::Image if drives.is_empty() => {
                Ok((self.node.variant(manifest, machine).await?, Origin::Template, None))
            }
            TemplateKind::Image => {
                let (manifest, hold) = self.node.with_drives(manifest, machine, drives).await?;
                Ok((manifest, Origin::Snapshot, Some(hold)))
            }
            TemplateKind::Snapshot if !drives.is_empty() => {
                Err(Refusal::invalid("a snapshot starts only with the drives that it had"))
            }
            TemplateKind::Snapshot if manifest.memory.is_some() && manifest.machine != machine => {
                Err(Refusal::invalid("a snapshot with memory starts only in its own size")
                    .hint("one taken with `memory: false` starts in any"))
            }
            TemplateKind::Snapshot => Ok((manifest, Origin::Snapshot, None)),
        }
    }

    async fn check_outbound(&self, request: OutboundRequest) -> Result<Outbound> {
        let outbound = request.check()?;
        aenv_node::resolve_secrets(&self.catalog, &outbound.egress).await?;
        Ok(outbound)
    }

    /// Captures once, and gives the outcome of each child.
    pub async fn fork(
        &self,
        id: &str,
        count: u32,
        timeout_seconds: u32,
    ) -> Result<Vec<Result<Arc<Sandbox>>>> {
        limits::forks(count)?;
        limits::timeout(timeout_seconds)?;
        let captured =
            on(id, "fork", async |id| self.node.snapshot(&id, Keep::Everything).await).await?;
        let parent = &captured.sandbox;
        let children = (0..count).map(|_| {
            on(id, "fork", async |_| {
                let new = NewSandbox {
                    origin: Origin::Fork,
                    template: parent.template.clone(),
                    alias: parent.alias.clone(),
                    manifest: Arc::clone(&captured.manifest),
                    machine: captured.manifest.machine,
                    settings: with_new_tokens(Settings {
                        timeout_seconds,
                        ..parent.settings.clone()
                    }),
                    idempotency_key: None,
                };
                self.node.create(new).await
            })
        });
        Ok(join_all(children).await)
    }

    pub async fn snapshot(&self, id: &str, name: Option<&str>, keep: Keep) -> Result<Build> {
        on(id, "snapshot", async |id| {
            let name = match name {
                Some(name) => Some(self.check_name(name, TemplateKind::Snapshot).await?),
                None => None,
            };
            let captured = self.node.snapshot(&id, keep).await?;
            self.publish(name.as_ref(), TemplateKind::Snapshot, id.as_str(), &captured.manifest.id)
                .await
        })
        .await
    }

    pub async fn connect(&self, id: &str, resume: Resume) -> Result<Connected> {
        limits::timeout(resume.timeout_seconds)?;
        on(id, "resume", async |id| self.node.connect(&id, resume).await).await
    }

    pub async fn pause(&self, id: &str, keep: Keep, healthy: bool) -> Result<()> {
        on(id, "pause", async |id| self.node.pause(&id, keep, healthy).await).await
    }

    pub async fn kill(&self, id: &str) -> Result<()> {
        on(id, "delete", async |id| self.node.kill(&id).await).await
    }

    pub async fn set_timeout(&self, id: &str, seconds: u32) -> Result<()> {
        limits::timeout(seconds)?;
        on(id, "set the timeout of", async |id| self.node.set_timeout(&id, seconds).await).await
    }

    pub async fn set_retention(&self, id: &str, seconds: Option<u32>) -> Result<()> {
        limits::retention(seconds)?;
        on(id, "set the retention of", async |id| self.node.set_retention(&id, seconds).await).await
    }

    pub async fn set_outbound(&self, id: &str, request: OutboundRequest) -> Result<()> {
        let outbound = self.check_outbound(request).await?;
        on(id, "set the network of", async |id| self.node.set_outbound(&id, outbound).await).await
    }

    /// With `usage`, a running sandbox is sampled from now on.
    pub async fn journal(&self, id: &str, usage: bool) -> Result<Journal> {
        on(id, "read the journal of", async |id| self.node.journal(&id, usage).await).await
    }

    pub async fn sandbox(&self, id: &str) -> Result<Arc<Sandbox>> {
        on(id, "find", async |id| {
            if let Some(live) = self.node.live(&id) {
                return Ok(live.sandbox);
            }
            let sandbox =
                self.catalog.sandbox(&id).await?.filter(|sandbox| sandbox.state != State::Starting);
            sandbox.map(Arc::new).ok_or(aenv_node::CommandError::NotFound)
        })
        .await
    }

    /// The way into a sandbox that is running, or that traffic may resume.
    pub async fn wake(&self, id: &str) -> Result<Live> {
        on(id, "reach", async |id| self.node.wake(&id).await).await
    }

    /// The way into a sandbox only if it is running.
    pub fn live(&self, id: &SandboxId) -> Option<Live> {
        self.node.live(id)
    }

    /// The sandboxes that their owners see as running.
    pub fn unpaused(&self) -> Vec<Arc<Sandbox>> {
        self.node.unpaused()
    }

    pub async fn sandboxes(&self, listing: Listing, page: &PageRequest) -> Result<Page<Sandbox>> {
        let template = match &listing.template {
            None => None,
            // Sandboxes outlive their template, and are then still found by its id.
            Some(text) => {
                match self.template(text).await?.map(|build| build.template).or(text.parse().ok()) {
                    None => return Ok(Page { items: Vec::new(), next: None }),
                    template => template,
                }
            }
        };
        let Listing { running, started_from, metadata, .. } = listing;
        limits::metadata(&metadata.iter().cloned().collect())?;
        Ok(self
            .catalog
            .sandboxes(&SandboxFilter { running, template, started_from, metadata }, page)
            .await?)
    }
}
