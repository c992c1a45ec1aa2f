//! The transitions that capture a sandbox.

use std::sync::Arc;
use std::time::Instant;

use aenv_types::sandbox::{LogLevel, Pause, Sandbox, State};
use aenv_types::{Manifest, SnapshotId, causes, now};

use super::CommandError;
use super::task::{Result, Task};
use crate::{CaptureError, End, Hold};

/// A stop that cannot pause a sandbox loses it, so that is tried more than once.
const TRIES_AT_STOP: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    Everything,
    Disk,
}

/// A snapshot that stays at least until this is dropped.
#[derive(Debug)]
pub struct Captured {
    pub sandbox: Arc<Sandbox>,
    pub manifest: Arc<Manifest>,
    _hold: Hold,
}

impl Task {
    pub(super) async fn pause(&mut self, keep: Keep, by_shutdown: bool) -> Result<()> {
        self.running().await?;
        // From here traffic waits in the queue, to find the sandbox paused or running again.
        self.view.send_replace(None);
        let since = Instant::now();
        let paused =
            State::Paused(Pause { at: now(), memory: keep == Keep::Everything, by_shutdown });
        match self.capture(keep, paused, None).await {
            Ok(manifest) => {
                self.notes.log(LogLevel::Info, &format!("paused into snapshot {}", manifest.id));
                self.end_run(End::Paused);
                Ok(())
            }
            Err(error) => {
                self.report("cannot pause", &error);
                self.proceed(since).await;
                Err(error)
            }
        }
    }

    pub(super) async fn pause_to_stop(&mut self) -> Result<()> {
        let mut tries = 0;
        while self.run.is_some() {
            tries += 1;
            match self.pause(Keep::Everything, true).await {
                Err(error) if tries == TRIES_AT_STOP || self.run.is_none() => {
                    self.lose(End::PlatformFault(causes(&error))).await;
                    return Err(error);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Captures the sandbox and lets it go on. A paused one gives the capture that it has.
    pub(super) async fn snapshot(&mut self, keep: Keep) -> Result<Captured> {
        let hold = self.parts.keeper.hold();
        let sandbox = self.sandbox().await?;
        let manifest = if self.run.is_some() {
            let since = Instant::now();
            let captured = self.capture(keep, State::Running, Some(&hold)).await;
            self.proceed(since).await;
            let manifest = captured.inspect_err(|error| self.report("cannot capture", error))?;
            self.notes.log(LogLevel::Info, &format!("captured into snapshot {}", manifest.id));
            manifest
        } else {
            self.share_pause(&sandbox, keep, &hold).await?
        };
        Ok(Captured { sandbox, manifest: Arc::new(manifest), _hold: hold })
    }

    async fn share_pause(&self, sandbox: &Sandbox, keep: Keep, hold: &Hold) -> Result<Manifest> {
        let catalog = &self.parts.config.catalog;
        let manifest = self.manifest(&sandbox.snapshot).await?;
        if keep == Keep::Everything || manifest.memory.is_none() {
            catalog.hold_snapshot(&hold.holder, &manifest.id).await?;
            return Ok(manifest);
        }
        let parent = Some(manifest.id.clone());
        let manifest = Manifest { id: SnapshotId::random(), parent, memory: None, ..manifest };
        catalog.add_snapshot(&manifest, &self.parts.boot_id, &hold.holder).await?;
        self.parts.keeper.sync(manifest.id.clone());
        Ok(manifest)
    }

    /// Captures the guest and records the sandbox as being in `state`. The guest is left stopped.
    async fn capture(&mut self, keep: Keep, state: State, hold: Option<&Hold>) -> Result<Manifest> {
        let run = self.run.as_mut().ok_or(CommandError::Paused)?;
        let manifest = run.guest.capture(keep == Keep::Everything).await?;
        let sandbox =
            Sandbox { state, snapshot: manifest.id.clone(), ..Sandbox::clone(&run.sandbox) };
        let (catalog, holder) = (&self.parts.config.catalog, hold.map(|hold| &hold.holder));
        let recorded =
            catalog.record_capture(&sandbox, &manifest, &self.parts.boot_id, holder).await;
        recorded.map_err(CaptureError::Record)?;
        run.guest.recorded(&manifest);
        run.sandbox = Arc::new(sandbox);
        Ok(manifest)
    }

    async fn proceed(&mut self, since: Instant) {
        let Some(run) = &mut self.run else { return };
        match run.guest.proceed(since).await {
            Ok(()) => self.publish(),
            Err(error) => self.lose(End::PlatformFault(causes(&error))).await,
        }
    }
}
