//! The transitions that capture a sandbox.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_snapshots::Hold;
use aenv_types::disturbance::Kind;
use aenv_types::event::EventKind;
use aenv_types::sandbox::{LogLevel, Pause, Sandbox, State};
use aenv_types::{Manifest, causes, now};

use super::CommandError;
use super::task::{Keep, Result, Task};
use crate::metrics::Phases;
use crate::{CaptureError, End};

/// A stop that cannot pause a sandbox leaves it running, so that is tried more than once.
const TRIES_AT_STOP: u32 = 3;
/// A VMM hangs up a moment before it has gone, and how it ended says more than the call that failed.
const WAIT_FOR_CAUSE: Duration = Duration::from_secs(1);

/// A snapshot that stays at least until this is dropped.
#[derive(Debug)]
pub struct Captured {
    pub sandbox: Arc<Sandbox>,
    pub manifest: Arc<Manifest>,
    _hold: Hold,
}

impl Task {
    pub(super) async fn pause(&mut self, keep: Keep) -> Result<()> {
        if keep == Keep::Everything && self.sandbox().await?.is_asleep() {
            return self.stay_paused(false).await;
        }
        self.running().await?;
        let memory = keep == Keep::Everything;
        let pause = Pause { at: now(), memory, by_shutdown: false, asleep: false };
        self.pause_as(keep, pause).await.map(drop)
    }

    pub(super) async fn pause_as(&mut self, keep: Keep, pause: Pause) -> Result<Arc<Sandbox>> {
        self.host.snapshots.stores.check_room_for(aenv_store::Writer::Pause)?;
        // From here traffic waits in the queue, to find the sandbox paused or running again.
        self.live.send_replace(None);
        let (since, mut phases) = (Instant::now(), Phases::begin());
        let operation = if pause.asleep { "sleep" } else { "pause" };
        let spare = self.period.as_ref().and_then(|period| period.guest.spare_kind());
        let spare = spare.filter(|_| pause.memory);
        match self.capture(keep, State::Paused(pause), None, &mut phases).await {
            Ok(manifest) => {
                self.notes.log(LogLevel::Info, &format!("paused into snapshot {}", manifest.id));
                let sandbox = self.sandbox().await;
                self.retire_period(End::Paused).await;
                if let Some(sandbox) = sandbox.as_ref().ok().filter(|it| !it.is_asleep()) {
                    self.announce(EventKind::Paused, sandbox).await;
                }
                spare.into_iter().for_each(|kind| self.host.pools.expect_resume(kind));
                phases.ended("end");
                self.host.metrics.observe(operation, &phases);
                sandbox
            }
            Err(error) => {
                self.report("cannot pause", &error);
                self.proceed(since).await;
                Err(error)
            }
        }
    }

    /// Returns false if the sandbox could not be paused and is still running.
    pub(super) async fn pause_to_stop(&mut self) -> Result<bool> {
        let mut paused = Ok(());
        for _ in 0..TRIES_AT_STOP {
            if self.period.is_some() {
                let pause = Pause { at: now(), memory: true, by_shutdown: true, asleep: false };
                paused = self.pause_as(Keep::Everything, pause).await.map(drop);
                if paused.is_ok() {
                    let detail = "it was paused, as the server stopped";
                    self.host.watch.note(&self.id, Kind::Sleep, detail);
                }
            }
        }
        if let (Err(error), Some(_)) = (&paused, &self.period) {
            self.report("it is left running", error);
            return Ok(false);
        }
        // Whatever happens, the task must not go on waiting for its deadline.
        if self.asleep.send_replace(None).is_some() {
            self.stay_paused(true).await?;
        }
        paused.map(|()| true)
    }

    /// Captures the sandbox and lets it go on. A paused one gives the capture that it has, with
    /// its memory if that was kept, whatever `keep` says.
    pub(super) async fn snapshot(&mut self, keep: Keep) -> Result<Captured> {
        let hold = self.host.snapshots.queue.hold();
        let sandbox = self.sandbox().await?;
        if keep == Keep::Disk && sandbox.is_asleep() {
            // Only the guest can write out its disk.
            self.end_sleep().await?;
        }
        let manifest = if self.period.is_some() {
            self.host.snapshots.stores.check_room()?;
            let (since, mut phases) = (Instant::now(), Phases::begin());
            let captured = self.capture(keep, State::Running, Some(&hold), &mut phases).await;
            self.proceed(since).await;
            let manifest = captured.inspect_err(|error| self.report("cannot capture", error))?;
            phases.ended("proceed");
            self.host.metrics.observe("snapshot", &phases);
            self.notes.log(LogLevel::Info, &format!("captured into snapshot {}", manifest.id));
            manifest
        } else {
            let manifest = self.manifest(&sandbox.snapshot).await?;
            self.host.catalog().holds.hold_snapshot(&hold.holder, &manifest.id).await?;
            manifest
        };
        Ok(Captured { sandbox, manifest: Arc::new(manifest), _hold: hold })
    }

    /// Captures the guest and records the sandbox as being in `state`. The guest is left stopped.
    pub(super) async fn capture(
        &mut self,
        keep: Keep,
        state: State,
        hold: Option<&Hold>,
        phases: &mut Phases,
    ) -> Result<Manifest> {
        let period = self.period.as_mut().ok_or(CommandError::Paused)?;
        let manifest = period.guest.capture_timed(keep == Keep::Everything, phases).await?;
        let sandbox =
            Sandbox { state, snapshot: manifest.id.clone(), ..Sandbox::clone(&period.sandbox) };
        let (catalog, holder) = (self.host.catalog(), hold.map(|hold| &hold.holder));
        let boot_id = &self.host.snapshots.stores.boot_id;
        let recorded = catalog.sandboxes.record_capture(&sandbox, &manifest, boot_id, holder).await;
        recorded.map_err(CaptureError::Record)?;
        period.guest.recorded(&manifest);
        period.sandbox = Arc::new(sandbox);
        phases.ended("record");
        Ok(manifest)
    }

    pub(super) async fn proceed(&mut self, since: Instant) {
        let Some(period) = &mut self.period else { return };
        match period.guest.proceed(since).await {
            Ok(()) => self.publish(),
            Err(error) => {
                let end = tokio::time::timeout(WAIT_FOR_CAUSE, period.guest.stopped()).await;
                self.lose(end.unwrap_or_else(|_| End::PlatformFault(causes(&error)))).await;
            }
        }
    }
}
