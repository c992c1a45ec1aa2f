//! Taking over the sandboxes of a server that crashed, or left for an upgrade.
//!
//! The catalog says which should be running. A VMM that is none of theirs was in a pool, a build,
//! or a start that nobody had been told of, and is ended.

use std::collections::HashMap;
use std::time::Duration;

use aenv_catalog::CatalogError;
use aenv_disks::{Lease, Leased};
use aenv_types::sandbox::{LogLevel, Sandbox, State};
use aenv_types::{SandboxId, causes};
use aenv_vmm::{JailId, Jails, Leftover};
use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt, stream};

use super::CommandError;
use super::task::Task;
use crate::guest::{Guest, Note, Survivor};
use crate::host::Host;
use crate::sandbox::Sandboxes;
use crate::{End, placeholders};

const AT_ONCE: usize = 32;
/// Guests that are slower than this to answer do not hold up the server's start.
const GREETING_LIMIT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("cannot read the host's boot id")]
    BootId(#[source] std::io::Error),
    #[error(transparent)]
    Catalog(#[from] CatalogError),
    #[error("cannot prepare the store")]
    Store(#[source] Box<dyn std::error::Error + Send + Sync>),
    #[error("cannot ask the disk daemon what it serves")]
    Disks(#[from] aenv_disks::DisksError),
    #[error("a newer aenv has left sandboxes running (format {0}); only it can pause them")]
    NewerGuests(u64),
}

/// What the last server left. Dropping it harms nothing, so a start that fails loses nothing.
#[derive(Debug, Default)]
pub(crate) struct Recovery {
    running: Vec<(Sandbox, Survivor)>,
    asleep: Vec<SandboxId>,
    lost: Vec<(SandboxId, End)>,
    /// The disk daemon's exports that no survivor has claimed.
    leased: HashMap<Lease, Leased>,
}

impl Recovery {
    /// Finds the surviving guests and holds what they read. Call it before old holds are released.
    pub async fn survey(host: &Host) -> Result<Self, OpenError> {
        let config = &host.config;
        let leased = config.disks.leases().await?.into_iter();
        let leased = leased.map(|leased| (leased.lease.clone(), leased)).collect();
        let (mut found, mut notes) = (Self { leased, ..Self::default() }, notes(&config.jails)?);
        for id in config.catalog.sandboxes.unpaused().await? {
            match config.catalog.sandboxes.get(&id).await {
                Err(error @ CatalogError::Damaged { .. }) => {
                    tracing::error!(sandbox = %id, "it is set aside, without its guest: {error}");
                }
                Err(error) => return Err(error.into()),
                Ok(None) => {}
                Ok(Some(sandbox)) if sandbox.is_asleep() => found.asleep.push(id),
                Ok(Some(sandbox)) => {
                    match found.survivor(host, &sandbox, notes.remove(&id)).await? {
                        Ok(survivor) => found.running.push((sandbox, survivor)),
                        Err(fault) => found.lost.push((id, End::PlatformFault(fault))),
                    }
                }
            }
        }
        Ok(found)
    }

    /// Finds the guest that a sandbox was left with. The inner error says why it has none.
    async fn survivor(
        &mut self,
        host: &Host,
        sandbox: &Sandbox,
        noted: Option<(JailId, Note)>,
    ) -> Result<Result<Survivor, String>, CatalogError> {
        let catalog = host.catalog();
        if sandbox.state == State::Starting {
            return Ok(Err("the server ended while it was starting".into()));
        }
        let Some((jail, note)) = noted else {
            return Ok(Err("the server found no VMM for it, as after a reboot of the host".into()));
        };
        let egress = &sandbox.settings.outbound.egress;
        let egress = match placeholders::fill(catalog, &sandbox.team, egress).await {
            Err(error @ CatalogError::Damaged { .. }) => return Ok(Err(error.to_string())),
            filled => filled?.0,
        };
        let Some(files) = note.claim(&mut self.leased) else {
            return Ok(Err("the disk daemon died".into()));
        };
        let layers: Vec<_> = files.all().flat_map(|file| file.layers.clone()).collect();
        catalog.holds.hold_for_sandbox(&sandbox.id, &layers).await?;
        Ok(Ok(Survivor { jail, note, files, egress }))
    }

    /// Gives each sandbox its task, and ends whatever else the last server left.
    pub async fn take_over(self, sandboxes: &Sandboxes) {
        let Self { running, asleep, mut lost, leased } = self;
        let (config, tasks) = (&sandboxes.host.config, &sandboxes.tasks);
        let take_over = |(sandbox, survivor)| async move {
            (Box::pin(Guest::take_over(&sandboxes.host, &sandbox, survivor)).await, sandbox)
        };
        let mut taken = stream::iter(running).map(take_over).buffer_unordered(AT_ONCE);
        let (mut kept, mut greetings) = (Vec::new(), Vec::new());
        while let Some((guest, sandbox)) = taken.next().await {
            let id = sandbox.id.clone();
            match guest {
                Ok(guest) => {
                    guest.watched.belongs_to(Some(&id));
                    kept.push(guest.process().jail_id().clone());
                    greetings.push(tasks.call(&id, |task| task.take_over(sandbox, guest).boxed()));
                }
                Err(why) => lost.push((id, why)),
            }
        }
        sandboxes.host.watch.look_back().await;
        // VMMs go first: their files are in use, and their users come with their links.
        config.jails.end_leftovers(&kept).await;
        leased.into_values().for_each(|leased| drop(config.disks.adopt(leased)));
        if let Err(error) = config.network.remove_leftovers().await {
            tracing::warn!("cannot remove the last server's links: {}", causes(&error));
        }
        if !kept.is_empty() {
            tracing::info!("took over {} running sandboxes", kept.len());
        }
        let declare_lost = |(id, why): (SandboxId, End)| {
            tasks.call(&id, |task| task.declare_lost(why).map(Ok).boxed())
        };
        let declared: Vec<_> = lost.into_iter().map(declare_lost).collect();
        // This gives them the tasks that keep their deadlines.
        asleep.iter().for_each(|id| drop(sandboxes.act_when_due(id)));
        join_all(declared).await;
        let _ = tokio::time::timeout(GREETING_LIMIT, join_all(greetings)).await;
    }
}

/// The latest note of each sandbox.
fn notes(jails: &Jails) -> Result<HashMap<SandboxId, (JailId, Note)>, OpenError> {
    let mut notes = Vec::new();
    for Leftover { id, note, .. } in jails.leftovers() {
        let Some(text) = note else { continue };
        if let Some(version) = Note::too_new(&text) {
            return Err(OpenError::NewerGuests(version));
        }
        match serde_json::from_slice::<Note>(&text) {
            Ok(note) => notes.push((id, note)),
            Err(error) => tracing::error!("cannot read the note of VMM {}: {error}", id.as_str()),
        }
    }
    notes.sort_by_key(|(_, note)| note.written);
    Ok(notes.into_iter().map(|(jail, note)| (note.sandbox.clone(), (jail, note))).collect())
}

impl Task {
    async fn take_over(&mut self, sandbox: Sandbox, mut guest: Guest) -> Result<(), CommandError> {
        // The clock stands still during a capture, and the last server may have ended in one.
        guest.set_clock().await;
        self.notes.log(LogLevel::Info, "taken over by a new run of the server");
        self.enter_running(sandbox, guest);
        Ok(())
    }
}
