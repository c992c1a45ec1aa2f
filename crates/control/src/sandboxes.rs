//! What users do with sandboxes.

use std::sync::Arc;

use aenv_catalog::{Build, TemplateKind};
use aenv_node::{Connected, End, Hold, Keep, Live, NewSandbox, Origin, Resume};
use aenv_types::access::Need;
use aenv_types::agent::DriveMount;
use aenv_types::checkpoint::Lineage;
use aenv_types::sandbox::{Journal, Outbound, Sandbox, Settings};
use aenv_types::{Machine, Manifest, SandboxId, Team, random_hex};

use crate::{Control, DriveRequest, Kind, MountRequest, OutboundRequest, Refusal, Result};
use crate::{StartFrom, limits};

#[derive(Debug)]
pub struct Create {
    pub from: StartFrom,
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

pub(crate) fn with_new_tokens(mut settings: Settings) -> Settings {
    for token in [&mut settings.agent_token, &mut settings.ingress.token].into_iter().flatten() {
        *token = random_hex::<32>();
    }
    settings
}

/// The server replaces and expires the templates of images by itself. When that overtakes a start,
/// the caller has done nothing wrong, and a retry succeeds.
fn if_replaced(from: &StartFrom, refusal: Refusal) -> Refusal {
    match (from, refusal.kind) {
        (StartFrom::Image(_), Kind::NotFound) => {
            Refusal { kind: Kind::Unavailable, ..refusal }.hint("try again")
        }
        _ => refusal,
    }
}

impl Control {
    /// The only way from an id to a sandbox. Another team's is refused as if there were none.
    pub(crate) async fn on<T, E: Into<Refusal>, F: Future<Output = std::result::Result<T, E>>>(
        &self,
        id: &str,
        action: &str,
        work: impl FnOnce(SandboxId) -> F,
    ) -> Result<T> {
        self.plane
            .on(id, Some(self.team()), action, |id| async move {
                if self.plane.owner(&id).await? != *self.team() {
                    return Err(Refusal::from(aenv_node::CommandError::NotFound));
                }
                work(id).await.map_err(Into::into)
            })
            .await
    }

    pub async fn create(&self, create: Create) -> Result<Arc<Sandbox>> {
        let action = format!("start a sandbox from `{}`", create.from);
        let created = async {
            limits::settings(&create.settings)?;
            let outbound = self.check_outbound(create.outbound).await?;
            let mounts = self.check_mounts(create.mounts).await?;
            let (drives, _settled) = self.check_drives(create.drives, &mounts).await?;
            let sized = |usual: Machine| Machine {
                cpus: create.cpus.unwrap_or(usual.cpus),
                memory_mib: create.memory_mib.unwrap_or(usual.memory_mib),
                disk_mib: create.disk_mib.unwrap_or(usual.disk_mib),
            };
            let (own, build) = match &create.from {
                StartFrom::Template(name) => {
                    let build = self.resolve(name).await?;
                    (build.snapshot.manifest.machine, build)
                }
                StartFrom::Image(source) => {
                    let build = self.image_template(source, sized(Machine::default())).await?;
                    // The template has the vCPUs and the memory of whichever create came first,
                    // which must not become the default of later ones.
                    let disk_mib = build.snapshot.manifest.machine.disk_mib;
                    (Machine { disk_mib, ..Machine::default() }, build)
                }
            };
            let machine = sized(own);
            if machine.disk_mib < own.disk_mib {
                let message = format!("its disk has {} MiB, and can only grow", own.disk_mib);
                return Err(
                    Refusal::invalid(message).hint("`aenv pull --disk` makes a smaller one")
                );
            }
            // The quota is taken later. This only spares a boot in a size that could never start.
            self.catalog.quotas.check_size(self.team(), machine)?;
            let fitted =
                self.fit(&build.team, build.snapshot.manifest, build.kind, machine, drives);
            let (manifest, origin, _hold) =
                fitted.await.map_err(|it| if_replaced(&create.from, it))?;
            let new = NewSandbox {
                team: self.team().clone(),
                origin,
                manifest: Arc::new(manifest),
                template: build.template,
                alias: build.name,
                machine,
                settings: with_new_tokens(Settings { outbound, mounts, ..create.settings }),
                lineage: Lineage::default(),
                idempotency_key: create.idempotency_key,
            };
            self.plane.start(new).await.map_err(|it| if_replaced(&create.from, it))
        };
        created.await.map_err(|refusal: Refusal| refusal.cannot(action))
    }

    /// The snapshot to start from, in this size and with these drives. `owner` is the template's.
    async fn fit(
        &self,
        owner: &Team,
        manifest: Manifest,
        kind: TemplateKind,
        machine: Machine,
        drives: Vec<(Manifest, DriveMount)>,
    ) -> Result<(Manifest, Origin, Option<Hold>)> {
        match kind {
            TemplateKind::Image if drives.is_empty() => {
                Ok((self.node.variant(owner, manifest, machine).await?, Origin::Template, None))
            }
            TemplateKind::Image => {
                let (manifest, hold) =
                    self.node.with_drives(owner, manifest, machine, drives).await?;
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
        aenv_node::resolve_secrets(&self.catalog, self.team(), &outbound.egress).await?;
        Ok(outbound)
    }

    pub async fn snapshot(&self, id: &str, name: Option<&str>, keep: Keep) -> Result<Build> {
        self.on(id, "snapshot", async |id| {
            let name = match name {
                Some(name) => Some(self.check_name(name, TemplateKind::Snapshot).await?),
                None => None,
            };
            let captured = self.node.snapshot(&id, keep).await?;
            // A paused sandbox's newest files may be in its saved memory alone.
            let settled = match (keep, &captured.manifest.memory) {
                (Keep::Disk, Some(_)) => {
                    Some(self.node.settled_disk(self.team(), &captured.manifest.id).await?)
                }
                _ => None,
            };
            let manifest = settled.as_ref().map_or(&*captured.manifest, |(disk, _hold)| disk);
            let published = self.publish(
                name.as_ref(),
                TemplateKind::Snapshot,
                id.as_str(),
                &manifest.id,
                None,
            );
            published.await
        })
        .await
    }

    pub async fn connect(&self, id: &str, resume: Resume) -> Result<Connected> {
        limits::timeout(resume.timeout_seconds)?;
        self.on(id, "resume", async |id| self.node.connect(&id, resume).await).await
    }

    pub async fn pause(&self, id: &str, keep: Keep, healthy: bool) -> Result<()> {
        self.on(id, "pause", async |id| self.node.pause(&id, keep, healthy).await).await
    }

    pub async fn kill(&self, id: &str) -> Result<()> {
        self.on(id, "delete", async |id| {
            self.node.end(&id, End::Killed).await.map(|()| self.plane.forget_owner(&id))
        })
        .await
    }

    pub async fn set_timeout(&self, id: &str, seconds: u32) -> Result<()> {
        limits::timeout(seconds)?;
        self.on(id, "set the timeout of", async |id| self.node.set_timeout(&id, seconds).await)
            .await
    }

    pub async fn set_retention(&self, id: &str, seconds: Option<u32>) -> Result<()> {
        limits::retention(seconds)?;
        self.on(id, "set the retention of", async |id| self.node.set_retention(&id, seconds).await)
            .await
    }

    pub async fn set_outbound(&self, id: &str, request: OutboundRequest) -> Result<()> {
        let outbound = self.check_outbound(request).await?;
        self.on(id, "set the network of", async |id| self.node.set_outbound(&id, outbound).await)
            .await
    }

    /// With `usage`, a running sandbox is sampled from now on.
    pub async fn journal(&self, id: &str, usage: bool) -> Result<Journal> {
        let read = async |id| self.node.journal(&id, usage).await;
        let mut journal = self.on(id, "read the journal of", read).await?;
        // A command line may hold a secret, and a read-only key is shown no content.
        if !self.caller.may(Need::Use) {
            journal.log.retain(|entry| !entry.message.starts_with(Journal::COMMAND));
        }
        Ok(journal)
    }

    pub async fn sandbox(&self, id: &str) -> Result<Arc<Sandbox>> {
        self.on(id, "find", async |id| self.plane.record(&id).await).await
    }

    /// The way into a sandbox that is running, or that traffic may resume.
    pub async fn wake(&self, id: &str) -> Result<Live> {
        self.on(id, "reach", async |id| self.node.wake(&id).await).await
    }
}
