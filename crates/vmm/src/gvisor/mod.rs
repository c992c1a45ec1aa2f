//! gVisor, whose kernel is a process of the host's and needs no KVM.
//!
//! `runsc create` would add a file server, a state directory and several processes to each guest.
//! So this starts the kernel itself, with `runsc boot`, and talks to it as `runsc` does. That
//! interface is not stable, so the server tries each version once before it relies on it.
//!
//! Each disk is a read-only directory. The guest mounts an overlay on it, whose upper layer gVisor
//! keeps in one file of the host's and writes into every checkpoint.

mod affinity;
mod agent_port;
mod checkpoint;
mod command;
mod control;
mod sentry;
mod state;

use std::path::PathBuf;

use aenv_types::{Machine, Platform, RuntimeKind};
use async_trait::async_trait;

pub use self::agent_port::AgentPort;
pub(crate) use self::sentry::Sentry;
use crate::{Binding, Boot, Files, Known, Runtime, Spec, StartError, Started, Vm, Waiting, cpu};

/// The [`Runtime`] that starts guests under one version of `runsc`.
#[derive(Debug)]
pub struct Gvisor {
    binary: PathBuf,
    platform: Platform,
}

impl Gvisor {
    /// A checkpoint restores only under the very `version` that saved it.
    pub fn new(binary: PathBuf, version: &str) -> Self {
        let platform = Platform {
            runtime: RuntimeKind::Gvisor,
            version: version.into(),
            cpu: cpu::host_model(),
            // gVisor compares the processors' features itself when it restores.
            host: Default::default(),
        };
        Self { binary, platform }
    }
}

#[async_trait]
impl Runtime for Gvisor {
    fn platform(&self) -> &Platform {
        &self.platform
    }

    async fn boot(&self, spec: &Spec<'_>, files: &Files<'_>, boot: &Boot) -> Started<dyn Vm> {
        let free =
            rustix::fs::statvfs(files.disk).map_err(|error| StartError::Files(error.into()))?;
        // What the guest writes must fit on its disk, for a capture without its memory.
        let room = (free.f_bavail * free.f_frsize).min(spec.machine.disk_bytes());
        let unborn =
            sentry::Unborn::spawn(self, spec, spec.machine.cpus, files.drives.len(), room).await?;
        Ok(Box::new(unborn.boot(files, boot.agent).await?))
    }

    async fn spawn(&self, spec: &Spec<'_>, known: Known<'_>) -> Started<dyn Waiting> {
        let drives =
            if let Known::Everything { files, .. } = known { files.drives.len() } else { 0 };
        // On one thread, each call to an idle kernel waits 10 ms for Go's scheduler.
        let threads = spec.machine.cpus.max(2);
        // A checkpoint has the room that its guest had.
        Ok(Box::new(sentry::Unborn::spawn(self, spec, threads, drives, 0).await?))
    }

    fn binding(&self) -> Binding {
        Binding::Size
    }

    fn takes_pages(&self) -> bool {
        false
    }

    fn least_reported_order(&self, _: Machine) -> u32 {
        0
    }
}
