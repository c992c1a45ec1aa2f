//! Starting a new sandbox from a template, a snapshot or an image.

use std::sync::Arc;

use aenv_catalog::TemplateKind;
use aenv_node::{Inspector, Origin, Variants};
use aenv_snapshots::Hold;
use aenv_types::agent::{DriveMount, MOST_DRIVES};
use aenv_types::checkpoint::Lineage;
use aenv_types::e2b::{Drive, NewSandbox};
use aenv_types::sandbox::{Ingress, Mount, OnTimeout, Sandbox, Settings};
use aenv_types::{Kind, Machine, Manifest, Refusal, Team};

use crate::all_sandboxes::{AllSandboxes, with_new_tokens};
use crate::image_templates::ImageTemplates;
use crate::sandboxes::Sandboxes;
use crate::start_from::StartFrom;
use crate::templates::Templates;
use crate::volumes::{Volumes, check_path};
use crate::{Result, limits};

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

/// What the request chooses, but for the outbound policy and the mounts, which need the catalog.
/// A token that is wanted is left empty, to be made when the sandbox starts.
fn settings(new: &NewSandbox, ingress: Ingress) -> Result<Settings> {
    if new.mcp.is_some() {
        // The SDKs' own words for a gateway that does not come up, which programs look for.
        let message = "Failed to start MCP gateway: `mcp` is not supported by aenv";
        return Err(Refusal::invalid(message).hint("start the MCP server as a command"));
    }
    if new.iam.is_some() {
        return Err(Refusal::unsupported("iam", "a network rule can inject a secret as a header"));
    }
    let on_timeout = match (new.auto_pause == Some(true), new.auto_pause_memory != Some(false)) {
        (false, true) => OnTimeout::Kill,
        (false, false) => {
            return Err(Refusal::invalid("`autoPauseMemory: false` needs `autoPause`"));
        }
        (true, true) => OnTimeout::Pause,
        (true, false) => OnTimeout::PauseDisk,
    };
    Ok(Settings {
        metadata: new.metadata.clone().unwrap_or_default(),
        env: new.env_vars.clone().unwrap_or_default(),
        note: new.note.clone(),
        timeout_seconds: new.timeout.unwrap_or_default(),
        on_timeout,
        on_fault: new.on_fault.unwrap_or_default(),
        auto_resume: new.auto_resume.as_ref().is_some_and(|resume| resume.enabled),
        retention_seconds: new.paused_retention_seconds,
        idle_seconds: new.idle_pause_seconds,
        agent_token: new.secure.unwrap_or(true).then(String::new),
        ingress,
        ..Settings::default()
    })
}

subject! {
    /// Creates sandboxes for the caller.
    pub struct Starts {
        templates: Templates,
        image_templates: ImageTemplates,
        volumes: Volumes,
        sandboxes: Sandboxes,
        variants: Variants,
        inspector: Inspector,
        all: AllSandboxes,
    }
}

impl Starts {
    /// A repeat under the same `idempotency_key` gives the sandbox that the first request made.
    pub async fn create(
        &self,
        mut new: NewSandbox,
        idempotency_key: Option<String>,
    ) -> Result<Arc<Sandbox>> {
        let (ingress, outbound) =
            new.network.take().unwrap_or_default().split(new.allow_internet_access);
        let (settings, from) = (settings(&new, ingress)?, StartFrom::of_create(&new)?);
        let action = format!("start a sandbox from `{from}`");
        let created = async {
            limits::settings(&settings)?;
            let outbound = self.sandboxes.check_outbound(outbound).await?;
            let mounts = self.volumes.check_mounts(new.volume_mounts.unwrap_or_default()).await?;
            let (drives, _settled) =
                self.check_drives(new.drives.unwrap_or_default(), &mounts).await?;
            let sized = |usual: Machine| Machine {
                cpus: new.cpu_count.unwrap_or(usual.cpus),
                memory_mib: new.memory_mb.unwrap_or(usual.memory_mib),
                disk_mib: new.disk_size_mb.unwrap_or(usual.disk_mib),
            };
            let (own, build) = match &from {
                StartFrom::Template(name) => {
                    let build = self.templates.resolve(name).await?;
                    (build.snapshot.manifest.machine, build)
                }
                StartFrom::Image(source) => {
                    let size = sized(Machine::default());
                    let build = self.image_templates.image_template(source, size).await?;
                    // The template has the vCPUs and the memory of whichever create came first,
                    // which must not become the default of later ones.
                    let disk_mib = build.snapshot.manifest.machine.disk_mib;
                    (Machine { disk_mib, ..Machine::default() }, build)
                }
            };
            let machine = sized(own);
            if machine.disk_mib < own.disk_mib {
                let message = format!("its disk has {} MiB, and can only grow", own.disk_mib);
                let hint = "`aenv pull --disk` makes a smaller one";
                return Err(Refusal::invalid(message).hint(hint));
            }
            // The quota is taken later. This only spares a boot in a size that could never start.
            self.catalog.quotas.check_size(self.team(), machine)?;
            let fitted = self.fit(
                &build.team,
                build.snapshot.manifest,
                build.kind,
                machine,
                !mounts.is_empty(),
                drives,
            );
            let (manifest, origin, _hold) = fitted.await.map_err(|it| if_replaced(&from, it))?;
            let new = aenv_node::NewSandbox {
                team: self.team().clone(),
                origin,
                manifest: Arc::new(manifest),
                template: build.template,
                alias: build.name,
                machine,
                settings: with_new_tokens(Settings { outbound, mounts, ..settings }),
                lineage: Lineage::default(),
                idempotency_key,
            };
            self.all.start(new).await.map_err(|it| if_replaced(&from, it))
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
        has_volumes: bool,
        drives: Vec<(Manifest, DriveMount)>,
    ) -> Result<(Manifest, Origin, Option<Hold>)> {
        match kind {
            TemplateKind::Image if drives.is_empty() => Ok((
                self.variants.fitting(owner, manifest, machine, has_volumes).await?,
                Origin::Template,
                None,
            )),
            TemplateKind::Image => {
                let (manifest, hold) = self
                    .variants
                    .with_drives(owner, manifest, machine, has_volumes, drives)
                    .await?;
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

    async fn check_drives(
        &self,
        requests: Vec<Drive>,
        volumes: &[Mount],
    ) -> Result<(Vec<(Manifest, DriveMount)>, Vec<Hold>)> {
        if requests.len() > MOST_DRIVES {
            let message = format!("a sandbox may have {MOST_DRIVES} drives at most");
            return Err(Refusal::invalid(message));
        }
        let mut drives: Vec<(Manifest, DriveMount)> = Vec::new();
        let mut holds = Vec::new();
        for Drive { template, checkpoint, path, writable } in requests {
            let ((Some(name), None) | (None, Some(name))) = (&template, &checkpoint) else {
                return Err(Refusal::invalid("a drive has either `template` or `checkpoint`"));
            };
            let check = async {
                let taken = volumes.iter().map(|volume| &volume.path);
                let taken = taken.chain(drives.iter().map(|(_, mount)| &mount.path));
                check_path(&path, taken.map(String::as_str)).map_err(|why| {
                    Refusal::invalid(format!("it cannot be mounted at {path:?}: {why}"))
                })?;
                let snapshot = match checkpoint {
                    Some(_) => self.find_checkpoint(name).await?.snapshot,
                    None => match self.templates.resolve(name).await? {
                        build if build.kind == TemplateKind::Snapshot => build.snapshot.manifest.id,
                        // An image's disk was written out before its memory was saved.
                        build => {
                            return Ok((build.snapshot.manifest, DriveMount { path, writable }));
                        }
                    },
                };
                let (settled, hold) = self.inspector.settled_disk(self.team(), &snapshot).await?;
                holds.push(hold);
                Result::Ok((settled, DriveMount { path, writable }))
            };
            let checked =
                check.await.map_err(|refusal| refusal.cannot(format_args!("attach `{name}`")))?;
            drives.push(checked);
        }
        Ok((drives, holds))
    }
}
