//! One build's work: each step is found in the cache, awaited from another build, or run.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_cluster::WorkLock;
use aenv_image::{ImageConfig, Source};
use aenv_node::{CaptureError, PrepareError};
use aenv_snapshots::Hold;
use aenv_types::agent::Purpose;
use aenv_types::build::{LogKind, Tally};
use aenv_types::pull::{Credentials, LayerStage, PullEvent};
use aenv_types::{BuildId, Defaults, Machine, Manifest, SnapshotId, Team, TemplateId};
use serde_json::json;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::error::Result;
use super::guests::{Guests, RETRY_WHEN_FULL, is_full, manifest};
use super::perform::perform;
use super::{Builds, Disk, Download, Files, Log, Operation, StepError, UnderWay};
use crate::images::Report;

/// A step's time limit, so that one that hangs does not keep its build's slot for good.
const MOST_STEP_HOURS: u64 = 6;

/// One build on this node. It counts as under way until this is dropped.
pub struct BuildSession {
    builds: Arc<Builds>,
    team: Team,
    id: (TemplateId, BuildId),
    machine: Machine,
    log: Log,
    cancel: Cancel,
    guests: Guests,
    hold: Arc<Hold>,
    /// The lock of the latest step. It is kept until the next is taken, so that builds that wait
    /// for this one stay behind it, and boot nothing.
    lock: Option<WorkLock>,
    tally: Tally,
    _task: TaskTrackerToken,
}

impl fmt::Debug for BuildSession {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BuildSession").field("id", &self.id).finish_non_exhaustive()
    }
}

struct Cancel {
    build: CancellationToken,
    server: CancellationToken,
}

impl Cancel {
    /// Runs `work` unless cancelled. It is boxed, or each caller would copy a large future.
    fn unless<T, E: Into<StepError>>(
        &self,
        work: impl Future<Output = std::result::Result<T, E>>,
    ) -> impl Future<Output = Result<T>> {
        let work = Box::pin(work);
        async move {
            tokio::select! {
                biased;
                () = self.server.cancelled() => Err(StepError::Stopping),
                () = self.build.cancelled() => Err(StepError::Cancelled),
                result = work => result.map_err(Into::into),
            }
        }
    }
}

async fn limited<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let limited = tokio::time::timeout(Duration::from_hours(MOST_STEP_HOURS), Box::pin(work));
    limited.await.unwrap_or(Err(StepError::TooLong(MOST_STEP_HOURS)))
}

impl Builds {
    /// Begins a build. [`Self::news`] hands out `news`.
    pub fn begin(
        self: &Arc<Self>,
        team: Team,
        id: (TemplateId, BuildId),
        machine: Machine,
        log: Log,
        news: watch::Receiver<()>,
    ) -> BuildSession {
        let cancel = CancellationToken::new();
        let under_way = UnderWay { template: id.0.clone(), cancel: cancel.clone(), news };
        self.under_way.lock().insert(id.1.clone(), under_way);
        BuildSession {
            builds: self.clone(),
            cancel: Cancel { build: cancel, server: self.host.stopping.clone() },
            guests: Guests::new(self.clone(), team.clone(), machine, log.clone()),
            hold: Arc::new(self.host.snapshots.queue.hold()),
            lock: None,
            tally: Tally::default(),
            _task: self.host.tasks.token(),
            team,
            id,
            machine,
            log,
        }
    }
}

impl BuildSession {
    pub fn log(&self, kind: LogKind, text: impl Into<String>) {
        (self.log)(kind, text.into());
    }

    pub fn tally(&self) -> Tally {
        Tally { boots: self.tally.boots + self.guests.boots, ..self.tally }
    }

    /// Says what the build's guests are for, which decides what aenv adds to their disks. Call it
    /// before the first step. The default is a Dockerfile's steps, which get nothing added.
    pub fn set_purpose(&mut self, purpose: Purpose) {
        self.guests.purpose = purpose;
    }

    /// Declares that the steps from here on may have cache mounts.
    pub fn expect_cache_mounts(&mut self) {
        self.guests.release();
        self.guests.has_cache_mounts = true;
    }

    /// Has the steps from here on run under a real kernel.
    pub fn use_vms(&mut self) {
        self.guests.release();
        self.guests.needs_vms = true;
    }

    pub async fn scratch(&mut self) -> Result<Disk> {
        let mib = self.machine.disk_mib;
        let layers = self.cancel.unless(self.builds.puller.scratch_disk(mib, &self.hold)).await?;
        Ok(Disk::of_layers(layers, mib))
    }

    pub async fn image(
        &mut self,
        source: &Source,
        login: Option<Credentials>,
    ) -> Result<(Disk, ImageConfig)> {
        self.lock = None;
        let log = self.log.clone();
        let report: Report = Arc::new(move |event| {
            if let PullEvent::Layer { index, stage: LayerStage::Converted, bytes } = event {
                log(LogKind::Note, format!("pulled layer {} ({bytes} bytes)", index + 1));
            }
        });
        let (puller, team, hold) = (&self.builds.puller, &self.team, &self.hold);
        let pull = async {
            let image = puller.open_image(source, login, false).await?;
            puller.disk_of(team, image, None, hold, &report).await
        };
        let image = self.cancel.unless(pull).await?;
        Ok((Disk::of_layers(image.layers, image.disk_mib), image.config))
    }

    /// Starts from a template's disk, which must be whole without the snapshot's memory.
    pub async fn template(&mut self, snapshot: &Manifest) -> Result<Disk> {
        let holds = &self.builds.host.config.catalog.holds;
        if !holds.hold_snapshot(&self.hold.holder, &snapshot.id).await? {
            return Err(StepError::Gone);
        }
        self.cancel.unless(self.builds.host.snapshots.loader.obtain(snapshot)).await?;
        Ok(Disk::of_layers(snapshot.disk.clone(), snapshot.machine.disk_mib))
    }

    /// Downloads a file now, through a guest that has `disk`.
    pub async fn download(&mut self, disk: &Disk, download: &Download) -> Result<Files> {
        // Another build may need this one's lock before it gives up its slot.
        self.lock = None;
        let selection = self.cancel.unless(limited(download.fetch(&mut self.guests, disk))).await?;
        Ok(Files::Uploaded { selection, unpacks: download.unpacks })
    }

    /// Returns the disk that `operation` makes of `disk`. With `force`, a cached result is ignored.
    pub async fn apply(&mut self, disk: &Disk, operation: &Operation, force: bool) -> Result<Disk> {
        // gVisor lacks some of Linux, so what it has made of a step is not given to a VM's build.
        let (is_vm, work) = (self.guests.are_vms(), operation.describe());
        let key = disk.key(&self.team, &json!([is_vm, self.guests.purpose, work]));
        if let Some(result) = self.find_or_claim(&key, force).await? {
            self.tally.steps_cached += 1;
            return Ok(Disk::of_step(result));
        }
        self.cancel.unless(limited(perform(&mut self.guests, disk, operation))).await?;

        let (host, guest) = (&self.builds.host, self.guests.at(disk, disk).await?);
        let stopped = Instant::now();
        let result = Manifest { parent: None, ..Box::pin(guest.capture(false)).await? };
        let boot_id = &host.snapshots.stores.boot_id;
        host.config.catalog.snapshots.add(&result, boot_id, &self.hold.holder).await?;
        guest.recorded(&result);
        if is_vm {
            guest.proceed(stopped).await.map_err(CaptureError::Stop)?;
            if guest.is_behind() {
                guest.set_clock().await;
            }
        } else {
            // Its next capture would have this step's files again, and it boots in no time.
            self.guests.end_at(disk);
        }

        let sources = operation.files().into_iter().filter_map(|files| match files {
            Files::OnDisk { disk, .. } => Some(disk),
            _ => None,
        });
        self.remember(&key, &result.id, sources.chain([disk]).collect()).await?;
        let result = Disk::of_step(result);
        self.guests.moved(disk, &result);
        self.tally.steps_run += 1;
        Ok(result)
    }

    /// Makes the template's snapshot. Its memory is from a fresh boot, with nothing of any step.
    pub async fn finish(
        &mut self,
        disk: &Disk,
        defaults: Defaults,
        lazy: bool,
        force: bool,
    ) -> Result<SnapshotId> {
        self.guests.release();
        let key = disk.key(&self.team, &json!(["template", self.machine, defaults, lazy]));
        if let Some(known) = self.find_or_claim(&key, force).await? {
            return Ok(known.id);
        }
        let (host, mut template) = (&self.builds.host, manifest(disk, self.machine, defaults));
        if lazy {
            host.snapshots.queue.record(&template, &self.hold).await?;
        } else {
            template = self.cancel.unless(self.boot_and_capture(&template)).await?;
            self.tally.boots += 1;
        }
        self.remember(&key, &template.id, vec![disk]).await?;
        self.lock = None;
        Ok(template.id)
    }

    fn boot_and_capture(&self, image: &Manifest) -> impl Future<Output = Result<Manifest>> {
        let (variants, team, hold) = (&self.builds.puller.variants, &self.team, &self.hold);
        async move {
            loop {
                let defaults = image.defaults.clone();
                match variants.prepare(team, &image.disk, image.machine, defaults, hold).await {
                    Err(PrepareError::Boot(error)) if is_full(&error) => {
                        tokio::time::sleep(RETRY_WHEN_FULL).await;
                    }
                    prepared => return Ok(prepared?),
                }
            }
        }
    }

    /// Returns the cached result for `key`, or else takes the lock to make it.
    async fn find_or_claim(&mut self, key: &str, force: bool) -> Result<Option<Manifest>> {
        let (host, previous) = (Arc::clone(&self.builds.host), self.lock.take());
        if force {
            return Ok(None);
        }
        let find = || async {
            match host.config.catalog.results.reuse_step(key, &self.hold.holder).await? {
                Some(step) if host.snapshots.loader.obtain_unless_lost(&step.manifest).await? => {
                    Result::Ok(Some(step))
                }
                _ => Ok(None),
            }
        };
        let mut found = self.cancel.unless(find()).await?;
        if found.is_none() {
            let at_once = host.locks.try_lock(key).await?;
            drop(previous);
            let lock = match at_once {
                Some(lock) => lock,
                None => {
                    // The other build may need this one's slot.
                    self.guests.release();
                    self.log(LogKind::Note, "waiting for a build that is at the same step");
                    self.cancel.unless(host.locks.lock(key)).await?
                }
            };
            found = self.cancel.unless(find()).await?;
            self.lock = found.is_none().then_some(lock);
        }
        Ok(found.inspect(|_| self.log(LogKind::Note, "cached")).map(|found| found.manifest))
    }

    async fn remember(&mut self, key: &str, result: &SnapshotId, inputs: Vec<&Disk>) -> Result<()> {
        let inputs: Vec<_> =
            inputs.iter().flat_map(|disk| &disk.items).map(String::as_str).collect();
        let catalog = &self.builds.host.config.catalog;
        Ok(catalog.results.remember_step(key, result, &inputs, &self.hold.holder).await?)
    }

    /// Ends the build's guests. Its steps stay cached for a while, even if no template keeps them.
    pub fn close(&mut self) {
        self.guests.release();
        self.lock = None;
        if !self.cancel.server.is_cancelled() {
            self.builds.leftovers.insert(self.id.clone(), Arc::clone(&self.hold));
        }
    }
}

impl Drop for BuildSession {
    fn drop(&mut self) {
        self.builds.under_way.lock().remove(&self.id.1);
    }
}
