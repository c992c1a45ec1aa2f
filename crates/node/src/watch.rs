//! Watching whether guests are being run and served, and recording when they were not.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use aenv_catalog::{Catalog, CatalogError};
use aenv_disks::{Disks, Lease};
use aenv_services::{LinkId, Services};
use aenv_store::{is_full, is_greedy};
use aenv_types::disturbance::{Disturbance, Kind, Log};
use aenv_types::end::End;
use aenv_types::sandbox::Sandbox;
use aenv_types::{Blame, Refusable, SandboxId, Time, causes, now};
use aenv_vmm::Meter;
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::AgentError;
use crate::metrics::Metrics;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A daemon that takes longer than this many steps to answer has stalled. Steps are counted, and
/// not time, so that a server which was itself stopped does not blame a daemon.
const STEPS_TO_ANSWER: u32 = 20;
const STEP: Duration = Duration::from_millis(100);
/// A longer gap between two looks means that the server was not running.
const LONGEST_GAP: Duration = Duration::from_secs(6);
/// A connection to a guest breaks a moment before the end of its VMM is known.
const WAIT_FOR_CAUSE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Watch {
    catalog: Catalog,
    scratch: PathBuf,
    disks: Disks,
    services: Services,
    metrics: Metrics,
    guests: Mutex<Vec<Weak<Watched>>>,
    /// When the last look began, by both clocks. It is held during a look.
    looked: tokio::sync::Mutex<(Instant, Time)>,
    /// When this server was not there. That concerns every sandbox, awake or asleep.
    absences: Mutex<Log>,
    /// What the catalog does not have yet.
    unsaved: Mutex<HashMap<SandboxId, Log>>,
}

/// One guest, which is watched for as long as this exists.
#[derive(Debug)]
pub(crate) struct Watched {
    watch: Arc<Watch>,
    vmm: Meter,
    leases: Vec<Lease>,
    link: LinkId,
    /// The server itself has stopped the VMM, for want of room for its writes.
    pub is_held: AtomicBool,
    /// What the daemons saw before this time was another guest's matter.
    since: Time,
    log: Mutex<Log>,
    /// Absent before and after the time in which it is a sandbox's guest.
    sandbox: Mutex<Option<SandboxId>>,
}

/// `None` if `call` is not answered in time.
async fn answered<T>(call: impl Future<Output = T>) -> Option<T> {
    let patience = async {
        for _ in 0..STEPS_TO_ANSWER {
            sleep(STEP).await;
        }
    };
    tokio::select! {
        biased;
        answer = call => Some(answer),
        () = patience => None,
    }
}

impl Watch {
    pub fn new(config: &crate::Config, metrics: Metrics) -> Arc<Self> {
        let mut absences = Log::default();
        absences.note(Kind::ServerAway, "the server was restarted");
        Arc::new(Self {
            catalog: config.catalog.clone(),
            scratch: config.scratch.dir.clone(),
            disks: config.disks.clone(),
            services: config.services.clone(),
            metrics,
            guests: Mutex::default(),
            looked: (Instant::now(), Time::UNIX_EPOCH).into(),
            absences: absences.into(),
            unsaved: Mutex::default(),
        })
    }

    pub fn add(
        self: &Arc<Self>,
        vmm: Meter,
        leases: Vec<Lease>,
        link: LinkId,
        since: Time,
    ) -> Arc<Watched> {
        let (watch, (log, sandbox, is_held)) = (Arc::clone(self), Default::default());
        let watched = Arc::new(Watched { watch, vmm, leases, link, since, log, sandbox, is_held });
        let mut guests = self.guests.lock();
        guests.retain(|guest| guest.strong_count() > 0);
        guests.push(Arc::downgrade(&watched));
        watched
    }

    fn guests(&self) -> Vec<Arc<Watched>> {
        self.guests.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Asks the daemons for all that they remember, for the sake of guests that were taken over.
    pub async fn look_back(&self) {
        *self.looked.lock().await = (Instant::now() - STEP, Time::UNIX_EPOCH);
        self.look().await;
    }

    /// Looks and saves until it is dropped. A catalog that is away does not hold up the looks.
    pub async fn run(&self) {
        let look = async {
            loop {
                sleep(LOOK_EVERY).await;
                self.guests().iter().for_each(|guest| guest.look_at_vmm());
                self.look().await;
            }
        };
        let save = async {
            loop {
                sleep(LOOK_EVERY).await;
                self.save().await;
            }
        };
        tokio::join!(look, save);
    }

    /// Records all that has happened until now. Callers that ask at the same time share one look.
    pub async fn look(&self) {
        let asked = Instant::now();
        let mut looked = self.looked.lock().await;
        let (last, since) = *looked;
        if last >= asked {
            return;
        }
        let began = (Instant::now(), now());
        if last.elapsed() > LONGEST_GAP {
            let absence = Disturbance::at(began.1, Kind::ServerAway, "the server did not run");
            self.absences.lock().add(Disturbance { from: began.1 - last.elapsed(), ..absence });
        }
        let guests = self.guests();
        self.look_at_room(&guests, began.1 - last.elapsed());
        let (of_disks, of_services) = tokio::join!(
            answered(self.disks.disturbances(since)),
            answered(self.services.disturbances(since))
        );
        // A disk daemon of an older release refuses the request, and one that died ends its guests.
        let of_disks = of_disks.map(Result::unwrap_or_default);
        let of_services = of_services.and_then(Result::ok);
        let stall = |what: &str| Disturbance {
            until: now(),
            ..Disturbance::at(began.1, Kind::Stall, what)
        };
        for guest in guests {
            match &of_disks {
                Some(all) => guest.add_own(all, |lease| guest.leases.contains(lease)),
                None => guest.add(stall("the disk daemon did not answer")),
            }
            match &of_services {
                Some(all) => guest.add_own(all, |link| *link == guest.link),
                None => guest.add(stall("the services daemon did not answer")),
            }
        }
        // A daemon that was silent is asked about the same time again.
        *looked =
            (began.0, if of_disks.is_some() && of_services.is_some() { began.1 } else { since });
    }

    /// A guest whose writes bypass the disk daemon is stopped at the host's reserve. If something
    /// else takes that too, a write may fail before the guest is stopped.
    fn look_at_room(&self, guests: &[Arc<Watched>], from: Time) {
        let Some(space) = rustix::fs::statvfs(&self.scratch).ok().filter(is_full) else { return };
        let full = Disturbance::at(now(), Kind::DiskHeld, "the host's disk had no room for writes");
        for guest in guests {
            if guest.vmm.disk_bytes().is_some_and(|taken| !is_greedy(&space, taken)) {
                guest.add(Disturbance { from, ..full.clone() });
            }
        }
    }

    /// Records a disturbance that the sandbox's own task has caused.
    pub fn note(&self, sandbox: &SandboxId, kind: Kind, detail: &str) {
        self.metrics.count_disturbance(kind);
        self.unsaved.lock().entry(sandbox.clone()).or_default().note(kind, detail);
    }

    pub async fn save(&self) {
        let unsaved = self.unsaved.lock().clone();
        if unsaved.is_empty() {
            return;
        }
        let rows = unsaved.iter().flat_map(|(id, log)| log.all().map(move |it| (id, it)));
        match self.catalog.disturbances.add(&Vec::from_iter(rows)).await {
            Ok(()) => self.unsaved.lock().retain(|id, log| unsaved.get(id) != Some(log)),
            Err(error) => tracing::warn!("cannot record disturbances: {}", causes(&error)),
        }
    }

    /// The disturbances of `sandbox` that the catalog may not have.
    pub fn unsaved(&self, sandbox: &Sandbox) -> Vec<Disturbance> {
        let mut all = Vec::from_iter(self.absences.lock().since(sandbox.started_at));
        all.extend(self.unsaved.lock().get(&sandbox.id).into_iter().flat_map(Log::all));
        all.extend(sandbox.last_return());
        all
    }

    /// Every disturbance of `sandbox` until now, oldest first. `guest` is its guest, if it has one.
    pub async fn disturbances(
        &self,
        sandbox: &Sandbox,
        guest: Option<&Watched>,
    ) -> Result<Vec<Disturbance>, CatalogError> {
        if let Some(guest) = guest {
            guest.look().await;
            // The probe can take long, and tells nothing new if the daemon has stalled.
            if guest.log.lock().since(now() - LOOK_EVERY).next().is_none() {
                let _ = self.services.probe(guest.link).await;
            }
        }
        self.look().await;
        // In this order, nothing is missed that is saved in between.
        let mut all = self.unsaved(sandbox);
        all.extend(self.catalog.disturbances.list(&sandbox.id).await?);
        all.sort_by_key(|it| (it.from, it.kind.name(), std::cmp::Reverse(it.until)));
        all.dedup_by_key(|it| (it.from, it.kind));
        Ok(all)
    }
}

impl Watched {
    /// From now on its disturbances are recorded against `sandbox`, or against none.
    pub fn belongs_to(&self, sandbox: Option<&SandboxId>) {
        *self.sandbox.lock() = sandbox.cloned();
    }

    pub fn add(&self, disturbance: Disturbance) {
        if disturbance.until < self.since {
            return;
        }
        let (mut log, kind, until) = (self.log.lock(), disturbance.kind, disturbance.until);
        let is_new = log.add(disturbance);
        let Some(sandbox) = self.sandbox.lock().clone() else { return };
        // The joined entry is what is saved, so that a long disturbance stays one row.
        let Some(joined) = log.since(until).filter(|it| it.kind == kind).last() else { return };
        if is_new {
            tracing::warn!(%sandbox, kind = kind.name(), "{}", joined.detail);
            self.watch.metrics.count_disturbance(kind);
        }
        self.watch.unsaved.lock().entry(sandbox).or_default().add(joined);
    }

    fn add_own<K>(&self, all: &[(K, Disturbance)], is_own: impl Fn(&K) -> bool) {
        all.iter().filter(|(key, _)| is_own(key)).for_each(|(_, it)| self.add(it.clone()));
    }

    fn look_at_vmm(&self) {
        if !self.is_held.load(Ordering::Relaxed) && self.vmm.is_stopped() {
            self.add(Disturbance::at(now(), Kind::Stall, "its VMM was stopped by a signal"));
        }
    }

    /// Records all that has happened to this guest until now.
    pub async fn look(&self) {
        self.look_at_vmm();
        self.watch.look().await;
    }

    /// A failure of the guest is its own only if it has been run and served ever since `began`.
    /// `ended` resolves if the guest ends.
    pub async fn judge(
        &self,
        error: AgentError,
        began: Time,
        ended: impl Future<Output = End>,
    ) -> AgentError {
        if error.kind().blame() != Blame::Agent {
            return error;
        }
        if let Ok(end) = tokio::time::timeout(WAIT_FOR_CAUSE, ended).await
            && end.blame() != Blame::Agent
        {
            return AgentError::Ended(end);
        }
        self.look().await;
        let mut seen = Vec::from_iter(self.log.lock().all());
        seen.extend(self.watch.absences.lock().all());
        let hindrance = seen.into_iter().find(|it| it.until >= began || it.is_lasting(None));
        hindrance.map_or(error, |it| AgentError::Disturbed(it.detail))
    }
}
