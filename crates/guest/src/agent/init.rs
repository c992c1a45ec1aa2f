//! `/aenv/init`: the first thing that the host says after a boot or a restore.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use aenv_types::agent::{DriveMount, Init};

use super::connections::ConnectionId;
use super::{Agent, mirrors, open_files, sockets, trust, volumes};
use crate::context::Context;
use crate::step::Step;
use crate::wire::{Fault, Request, Result};
use crate::{additions, console, disks, gvisor, wire};

impl Agent {
    pub(super) async fn init(&self, request: Request, id: ConnectionId) -> Result<()> {
        let text = wire::read_all(&mut request.into_body()).await?;
        let init: Init = serde_json::from_slice(&text)
            .map_err(|error| Fault::invalid(format!("invalid Init: {error}")))?;
        let previous = self.context.borrow().clone();

        if init.restored {
            self.connections.drop_older_than(id);
        }
        // gVisor reads the host's clock and entropy, and a checkpoint has reset its connections.
        if gvisor::is_kernel() {
            gvisor::changes::thaw();
        } else if let Some(machine) = &self.machine {
            machine.refresh(&init)?;
            let has_run = || {
                previous.identity.is_some() || self.jobs.table.any_alive() || machine.has_orphans()
            };
            if init.restored && has_run() {
                let destroyed = sockets::destroy_outside_connections();
                console::tolerate(destroyed.step("end the connections from before the restore"));
            }
        }
        self.meter.restart();

        let Init { restored, identity, defaults, trust, mirrors, mounts, drives, purpose, .. } =
            init;
        let is_first = previous.mirrors.is_none();
        if is_first && self.machine.is_some() {
            additions::prepare(purpose);
        }
        let root = previous.root.clone();
        let trust_env = if trust == previous.trust {
            previous.trust_env.clone()
        } else {
            let (root, trust) = (root.clone(), trust.clone());
            wire::blocking(move || Ok(trust::install(&root, trust.as_deref())?)).await?
        };
        if previous.mirrors.as_ref() != Some(&mirrors) || trust != previous.trust {
            let roots = trust_env.iter().find(|(name, _)| *name == "PIP_CERT");
            mirrors::install(&root, &mirrors, roots.map(|(_, path)| path.as_str()));
        }
        let drive_count = drives.len();
        let attached = match previous.drives {
            done if done >= drive_count || self.machine.is_none() => Ok(()),
            done => wire::blocking(move || mount_drives(&drives, done)).await,
        };
        let mounted = if mounts == previous.mounts || self.machine.is_none() {
            Ok(())
        } else {
            let mounts = mounts.clone();
            wire::blocking(move || volumes::replace(&mounts)).await
        };
        if restored && !previous.mounts.is_empty() && self.machine.is_some() {
            wire::blocking(|| Ok(open_files::read_anew()?)).await?;
        }
        let (mirrors, drives) = (Some(mirrors), drive_count);
        let context = Context {
            root,
            identity,
            defaults,
            trust,
            trust_env,
            mirrors,
            mounts,
            drives,
            purpose,
        };
        // A sandbox whose owner put a file in its place must still resume.
        console::tolerate(make_workdir(&context));
        if let Some(machine) = &self.machine {
            console::tolerate(machine.publish_environment(&context));
        }
        self.context.replace(Arc::new(context));
        // Only an agent that dies needs it, so a guest too short of memory goes on without.
        console::tolerate(self.memory.write_all_at(&text, 0).step("keep the Init"));
        attached.and(mounted)
    }
}

fn mount_drives(drives: &[DriveMount], done: usize) -> Result<()> {
    let mount = |(index, drive)| disks::mount_drive(index, drive);
    let outcomes: Vec<_> = drives.iter().enumerate().skip(done).map(mount).collect();
    let outcome: Result<(), _> = outcomes.into_iter().collect();
    outcome.map_err(|error| Fault::already_exists(aenv_types::causes(&error)))
}

fn make_workdir(context: &Context) -> Result<()> {
    match &context.defaults.workdir {
        Some(dir) if !(dir.starts_with('/') && std::path::Path::new(dir).is_dir()) => {
            let caller = context.caller(None).or_else(|_| context.caller(Some("0")))?;
            caller.make_dirs(&caller.resolve("")?)
        }
        _ => Ok(()),
    }
}

/// The context that an earlier agent left, or the one of a fresh boot.
pub fn recall(root: PathBuf, memory: &File) -> Context {
    let size = memory.metadata().ok().and_then(|file| usize::try_from(file.len()).ok());
    let mut text = vec![0; size.unwrap_or(0)];
    // Only the first value counts: the tail of a longer, older Init may follow it.
    let init = memory.read_exact_at(&mut text, 0).ok().and_then(|()| {
        serde_json::Deserializer::from_slice(&text).into_iter::<Init>().next()?.ok()
    });
    // From the disk, which after a boot may hold the certificate of an earlier life.
    let trust = trust::installed(&root);
    let trust_env = trust.as_deref().map(|pem| trust::variables(&root, pem)).unwrap_or_default();
    let fresh = Context { root, trust, trust_env, ..Context::default() };
    let Some(Init { identity, defaults, mirrors, mounts, drives, purpose, .. }) = init else {
        return fresh;
    };
    Context {
        identity,
        defaults,
        mirrors: Some(mirrors),
        mounts,
        drives: drives.len(),
        purpose,
        ..fresh
    }
}
