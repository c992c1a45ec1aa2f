//! The transitions into the running state.

use std::sync::Arc;

use aenv_catalog::{Admission, Level};
use aenv_types::agent::Identity;
use aenv_types::agent::Purpose;
use aenv_types::checkpoint::Lineage;
use aenv_types::event::EventKind;
use aenv_types::network::Egress;
use aenv_types::sandbox::{LogLevel, Pause, Sandbox, Settings, State};
use aenv_types::{Machine, Manifest, SandboxId, SnapshotId, Team, TemplateId, causes, now};
use aenv_vmm::Binding;
use chrono::TimeDelta;

use super::CommandError;
use super::task::{Result, RunningPeriod, Task};
use crate::guest::{Guest, Start};
use crate::inspect::Inspector;
use crate::metrics::Phases;
use crate::{End, Live, RestoreError, placeholders};

/// A running period that traffic began lasts at least this long, as a short first timeout would end
/// it before the request that woke the sandbox.
const LEAST_WAKE_SECONDS: u32 = 300;

/// What a new sandbox's snapshot is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A fresh boot, so its guest may begin to run before it is asked for.
    Template,
    /// Somebody's state, or a template with drives of this sandbox's own.
    Snapshot,
    Fork,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum How {
    New(Origin),
    Resume,
    Reboot,
}

#[derive(Clone, Debug)]
pub struct NewSandbox {
    pub team: Team,
    pub origin: Origin,
    pub template: TemplateId,
    pub alias: Option<String>,
    pub manifest: Arc<Manifest>,
    /// The sandbox's size. It is the manifest's own, unless the manifest has no memory.
    pub machine: Machine,
    pub settings: Settings,
    pub lineage: Lineage,
    pub idempotency_key: Option<String>,
}

/// How to resume a paused sandbox. Its size can change only if it boots.
#[derive(Clone, Copy, Debug, Default)]
pub struct Resume {
    pub timeout_seconds: u32,
    /// Boot its disk even if its memory was kept.
    pub reboot: bool,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
}

#[derive(Debug)]
pub struct Connected {
    pub sandbox: Arc<Sandbox>,
    /// False if the sandbox was running already.
    pub resumed: bool,
}

pub(super) enum Created {
    New(Arc<Sandbox>),
    Repeats(SandboxId),
}

impl Task {
    pub(super) async fn create(&mut self, new: NewSandbox) -> Result<Created> {
        let phases = Phases::begin();
        let sandbox = Sandbox {
            id: self.id.clone(),
            team: new.team,
            template: new.template,
            alias: new.alias,
            state: State::Starting,
            snapshot: new.manifest.id.clone(),
            machine: new.machine,
            started_at: now(),
            end_at: now(),
            rollbacks: 0,
            returned_at: None,
            rolled_back_at: None,
            runtime: None,
            lineage: new.lineage,
            settings: new.settings,
        };
        let catalog = self.host.catalog();
        match catalog.sandboxes.add(&sandbox, new.idempotency_key.as_deref()).await? {
            Admission::Added => {}
            Admission::SnapshotGone => return Err(CommandError::SnapshotGone),
            Admission::VolumeGone(name) => return Err(CommandError::VolumeGone(name)),
            Admission::Repeats(id) => return Ok(Created::Repeats(id)),
        }
        let length = TimeDelta::seconds(sandbox.settings.timeout_seconds.into());
        let how = How::New(new.origin);
        let started = self.begin_period(sandbox, &new.manifest, how, Some(length), phases).await;
        if started.is_err() {
            Box::pin(self.record_loss(End::Killed)).await;
        }
        started.map(Created::New)
    }

    /// Resumes it if it is paused, and lets it run for at least the timeout.
    pub(super) async fn connect(&mut self, resume: Resume) -> Result<Connected> {
        let mut sandbox = Sandbox::clone(&*self.sandbox().await?);
        let machine = Machine {
            cpus: resume.cpus.unwrap_or(sandbox.machine.cpus),
            memory_mib: resume.memory_mib.unwrap_or(sandbox.machine.memory_mib),
            ..sandbox.machine
        };
        let boots = sandbox.pause().is_some_and(|pause| resume.reboot || !pause.memory);
        if machine != sandbox.machine && !boots {
            return Err(CommandError::Resize);
        }
        let length = TimeDelta::seconds(resume.timeout_seconds.into());
        if sandbox.pause().is_none() {
            let sandbox =
                self.change(|sandbox| sandbox.end_at = sandbox.end_at.max(now() + length)).await?;
            return Ok(Connected { sandbox, resumed: false });
        }
        sandbox.machine = machine;
        sandbox.settings.timeout_seconds = resume.timeout_seconds;
        let sandbox = self.resume(sandbox, resume.reboot, Some(length)).await?;
        Ok(Connected { sandbox, resumed: true })
    }

    /// The way in for traffic, after resuming the sandbox if it lets traffic do that.
    pub(super) async fn wake(&mut self) -> Result<Live> {
        let sandbox = self.sandbox().await?;
        match sandbox.pause() {
            None if sandbox.is_asleep() && sandbox.end_at <= now() => {
                self.act_when_due().await?;
                return Box::pin(self.wake()).await;
            }
            None if sandbox.is_asleep() => self.end_sleep().await?,
            Some(pause) if pause.by_shutdown => {
                self.go_on_after_shutdown(Sandbox::clone(&sandbox), pause.clone()).await?;
                return Box::pin(self.wake()).await;
            }
            Some(pause) if pause.memory && sandbox.settings.auto_resume => {
                let seconds = sandbox.settings.timeout_seconds.max(LEAST_WAKE_SECONDS);
                let length = TimeDelta::seconds(seconds.into());
                self.resume(Sandbox::clone(&sandbox), false, Some(length)).await?;
            }
            _ => {}
        }
        self.live.borrow().clone().and_then(Live::for_request).ok_or(CommandError::Paused)
    }

    /// Resumes what a shutdown paused, with the time that it had left, ends its retention, or
    /// times it out in its sleep.
    pub(super) async fn act_when_due(&mut self) -> Result<()> {
        let sandbox = Sandbox::clone(&*self.sandbox().await?);
        if sandbox.due_at().is_none_or(|due| due > now()) {
            // The two clocks may disagree by a little.
            self.asleep.send_replace(sandbox.is_asleep().then(|| Arc::new(sandbox)));
            return Ok(());
        }
        if sandbox.is_asleep() {
            return Box::pin(self.act_on_timeout(sandbox.settings.on_timeout)).await;
        }
        match sandbox.pause().cloned() {
            Some(pause) if pause.by_shutdown => self.go_on_after_shutdown(sandbox, pause).await,
            Some(_) => self.remove(End::TimedOut).await,
            None => Ok(()),
        }
    }

    /// Returns a sandbox to the state that it was in when the server stopped.
    async fn go_on_after_shutdown(&mut self, mut sandbox: Sandbox, pause: Pause) -> Result<()> {
        let left = sandbox.end_at - pause.at;
        // One whose memory cannot be loaded here must not sleep until its deadline deletes it.
        let fits = |it: Manifest| self.host.check_platform(it.memory.as_ref()).is_ok();
        if pause.asleep && self.manifest(&sandbox.snapshot).await.is_ok_and(fits) {
            let state = State::Paused(Pause { by_shutdown: false, ..pause });
            let sandbox = self.change(|it| (it.state, it.end_at) = (state, now() + left)).await?;
            self.announce(EventKind::Resumed, &sandbox).await;
            return Ok(());
        }
        let Err(error) = self.resume(sandbox.clone(), false, Some(left)).await else {
            return Ok(());
        };
        // A sandbox that can never resume becomes an ordinary paused one. Any other stays due, so the
        // next request or the next look for due sandboxes tries again.
        let is_hopeless = matches!(
            error,
            CommandError::Torn(_) | CommandError::Restore(RestoreError::Incompatible { .. })
        );
        if is_hopeless || sandbox.expires_at().is_some_and(|at| at <= now()) {
            sandbox.state = State::Paused(Pause { by_shutdown: false, asleep: false, ..pause });
            self.host.catalog().sandboxes.update(&sandbox).await?;
        }
        Err(error)
    }

    pub(super) async fn resume(
        &mut self,
        mut sandbox: Sandbox,
        reboot: bool,
        length: Option<TimeDelta>,
    ) -> Result<Arc<Sandbox>> {
        let (how, phases) = (if reboot { How::Reboot } else { How::Resume }, Phases::begin());
        let reserved = self.host.catalog().quotas.reserve(&sandbox).await?;
        let resumed = async {
            let mut manifest = self.whole_manifest(&mut sandbox).await?;
            if reboot && manifest.memory.is_some() {
                manifest = Box::pin(self.disk_to_boot(&sandbox.team, manifest)).await?;
            }
            self.begin_period(sandbox, &Arc::new(manifest), how, length, phases).await
        };
        let resumed = resumed.await.inspect_err(|error| self.report("cannot resume", error));
        if reserved && resumed.is_err() {
            // If this fails too, the reservation lapses by itself.
            let _ = self.host.catalog().quotas.unreserve(&self.id).await;
        }
        resumed
    }

    /// The disk of a capture with memory, together with the files that were only in that memory.
    async fn disk_to_boot(&self, team: &Team, capture: Manifest) -> Result<Manifest> {
        match (Inspector { host: Arc::clone(&self.host) }).settled_disk(team, &capture.id).await {
            // The capture holds its settled disk, and the sandbox holds the capture.
            Ok((settled, _hold)) => Ok(settled),
            // A boot is then the only way to reach any of a VM's files. Any other guest has them all
            // in its memory, and would silently boot its template.
            Err(error)
                if error.is_memorys_fault()
                    && capture.memory.as_ref().is_some_and(|it| it.platform.runtime.is_vm()) =>
            {
                let what = "it boots without the writes that its guest had not flushed";
                self.report(what, &CommandError::Settle(error));
                Ok(capture)
            }
            Err(error) => Err(CommandError::Settle(error)),
        }
    }

    pub(super) async fn manifest(&self, id: &SnapshotId) -> Result<Manifest> {
        let snapshot = self.host.catalog().snapshots.get(id).await?;
        let snapshot = snapshot.ok_or(CommandError::SnapshotGone)?;
        if snapshot.level == Level::Torn {
            return Err(CommandError::Torn(id.clone()));
        }
        Ok(snapshot.manifest)
    }

    /// Starts a guest. Without a `length`, the recorded start and deadline are kept.
    async fn begin_period(
        &mut self,
        mut sandbox: Sandbox,
        manifest: &Arc<Manifest>,
        how: How,
        length: Option<TimeDelta>,
        mut phases: Phases,
    ) -> Result<Arc<Sandbox>> {
        let catalog = self.host.catalog();
        // From here on, a change of the team's secrets or policy must reach this task too.
        self.team.get_or_init(|| sandbox.team.clone());
        let (egress, _) =
            placeholders::fill(catalog, &sandbox.team, &sandbox.settings.outbound.egress).await?;
        phases.ended("record");
        let mut defaults = manifest.defaults.clone();
        defaults.env.extend(sandbox.settings.env.clone());
        let memory = manifest.memory.as_ref().filter(|_| how != How::Reboot);
        let identity = Identity { sandbox: sandbox.id.clone(), template: sandbox.template.clone() };
        let is_bound_to_files =
            |it| self.host.loading(it).is_ok_and(|it| it.binding() == Binding::Files);
        let start = Start {
            snapshot: manifest,
            machine: sandbox.machine,
            memory,
            defaults,
            identity: Some(identity),
            team: Some(&sandbox.team),
            egress: &egress,
            mounts: &sandbox.settings.mounts,
            resumes: sandbox.state != State::Starting,
            purpose: Purpose::Sandbox,
            // A template has a pool of guests, so VMMs that fit it alone are not kept for its starts.
            pooled: how != How::New(Origin::Template) || !memory.is_some_and(is_bound_to_files),
        };
        let (guest, operation) = match self.adopt(manifest, how, &start, &mut phases).await {
            Some(guest) => (guest, "start_pooled"),
            None => {
                let operation = match how {
                    _ if memory.is_none() => "boot",
                    How::New(Origin::Fork) => "fork",
                    How::New(_) => "start",
                    _ if length.is_none() => "wake",
                    _ => "resume",
                };
                let mut started =
                    Box::pin(Guest::start_timed(&self.host, start, &mut phases)).await;
                if how != How::New(Origin::Template) {
                    started = started.map_err(RestoreError::of_used_guest);
                }
                (started?, operation)
            }
        };

        let event = match how {
            How::New(_) => Some(EventKind::Created),
            _ => sandbox.pause().map(|_| EventKind::Resumed),
        };
        let runtime = guest.platform.runtime;
        (sandbox.state, sandbox.runtime) = (State::Running, Some(runtime));
        if let Some(length) = length {
            sandbox.started_at = now();
            sandbox.end_at = sandbox.started_at + length;
        }
        let recorded = async {
            let noted = guest.leave_note(&self.id).map_err(aenv_vmm::StartError::Jail);
            noted.map_err(RestoreError::Vmm)?;
            Ok::<_, CommandError>(catalog.sandboxes.update(&sandbox).await?)
        };
        let vmm = Some((&sandbox, guest.process().killer()));
        if let Err(error) = self.host.killing_at_lapse(vmm, recorded).await {
            guest.end(End::PlatformFault(error.to_string()));
            return Err(error);
        }
        let how = if memory.is_some() { "restored" } else { "booted" };
        self.notes
            .log(LogLevel::Info, &format!("{how} from snapshot {} on {runtime}", manifest.id));
        tracing::info!(sandbox = %self.id, team = %sandbox.team, operation, %runtime, "running");
        let route = guest.route().clone();
        let sandbox = self.enter_running(sandbox, guest);
        self.host.forwards.attach(&sandbox, &route).await;
        if let Some(kind) = event {
            self.announce(kind, &sandbox).await;
        }
        phases.ended("publish");
        self.host.metrics.observe(operation, &phases);
        Ok(sandbox)
    }

    /// Makes `guest` the guest of a sandbox that is recorded as running, and lets traffic in.
    pub(super) fn enter_running(&mut self, sandbox: Sandbox, guest: Guest) -> Arc<Sandbox> {
        self.team.get_or_init(|| sandbox.team.clone());
        guest.watched.belongs_to(Some(&self.id));
        let (due, sandbox) = (sandbox.end_at, Arc::new(sandbox));
        let first_bytes = guest.process().meter().private_bytes();
        let (recorded, sampled_until) = (Arc::clone(&sandbox), Arc::default());
        self.period =
            Some(RunningPeriod { sandbox: recorded, guest, due, sampled_until, first_bytes });
        self.publish();
        self.asleep.send_replace(None);
        sandbox
    }

    /// Takes a guest from the template's pool. If that fails, the caller makes an ordinary start.
    async fn adopt(
        &self,
        manifest: &Arc<Manifest>,
        how: How,
        start: &Start<'_>,
        phases: &mut Phases,
    ) -> Option<Guest> {
        if how != How::New(Origin::Template)
            || start.memory.is_none()
            || self.host.runtime_for(start).is_err()
        {
            return None;
        }
        // Such a guest has fetched what its start reads.
        self.host.snapshots.stores.check_room().ok()?;
        let mut guest = self.host.pools.take_guest(manifest, *start.egress != Egress::default())?;
        phases.ended("admit");
        if let Err(error) = guest.adopt(start, phases).await {
            tracing::warn!(sandbox = %self.id, "a pooled guest failed: {}", causes(&error));
            guest.end(End::PlatformFault(error.to_string()));
            return None;
        }
        Some(guest)
    }
}
