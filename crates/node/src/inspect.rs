//! Reading the files of a snapshot. The host mounts no guest's disk: a helper guest does, whose
//! only program is our agent, so nothing that the snapshot holds gets to run there.

use std::sync::Arc;

use aenv_catalog::CatalogError;
use aenv_snapshots::Hold;
use aenv_types::agent::{Compare, Identity};
use aenv_types::checkpoint::Diff;
use aenv_types::{
    Blame, Defaults, Drive, Kind, Machine, Manifest, Refusable, SandboxId, SnapshotId, Team,
    TemplateId, Time,
};

use crate::guest::{Guest, Start};
use crate::host::Host;
use crate::variants::find_variant;
use crate::{AgentError, CaptureError, End, PrepareError, RestoreError};

/// The name under which a snapshot's settled disk is remembered as its variant.
const SETTLED: &str = "settled with its drives";
const HELPER_MEMORY_MIB: u32 = 256;
const MOUNTS: [&str; 2] = ["/dev/.aenv/before", "/dev/.aenv/after"];
/// More than a guest's clock is ever behind.
const RECENT_SECONDS: i64 = 60;

#[derive(Debug, thiserror::Error)]
pub enum InspectError {
    #[error("the checkpoint was deleted")]
    Gone,
    #[error(transparent)]
    Restore(#[from] RestoreError),
    #[error("cannot write out the files that were in its memory")]
    Settle(#[from] CaptureError),
    #[error("cannot read its disk")]
    Read(#[from] AgentError),
    #[error(transparent)]
    Prepare(#[from] PrepareError),
}

impl Refusable for InspectError {
    fn kind(&self) -> Kind {
        match self {
            Self::Gone => Kind::NotFound,
            Self::Restore(error) => error.kind(),
            Self::Settle(error) => error.kind(),
            Self::Read(error) => error.kind(),
            Self::Prepare(error) => error.kind(),
        }
    }
}

impl InspectError {
    /// Whether the snapshot's memory is the cause: this host cannot load it, or its guest fails.
    pub(crate) fn is_memorys_fault(&self) -> bool {
        matches!(self, Self::Restore(RestoreError::Incompatible { .. }))
            || self.kind().blame() == Blame::Agent
    }
}

impl From<CatalogError> for InspectError {
    fn from(error: CatalogError) -> Self {
        PrepareError::from(error).into()
    }
}

type Result<T> = std::result::Result<T, InspectError>;

/// A helper guest, which is ended when this is dropped.
#[derive(Debug)]
pub struct Helper(Option<Guest>);

impl Helper {
    async fn start(host: &Arc<Host>, start: Start<'_>) -> Result<Self> {
        Ok(Self(Some(Guest::start(host, start).await.map_err(RestoreError::of_used_guest)?)))
    }
}

impl std::ops::Deref for Helper {
    type Target = Guest;

    fn deref(&self) -> &Guest {
        self.0.as_ref().expect("it is taken only when the helper is dropped")
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|guest| guest.end(End::Killed));
    }
}

/// Reads the files of snapshots through helper guests.
#[derive(Clone, Debug)]
pub struct Inspector {
    pub(crate) host: Arc<Host>,
}

impl Inspector {
    /// A snapshot without memory whose disk has every file of `id`, those that were still in its
    /// page cache too. It is made once, and lasts at least as long as the hold.
    pub async fn settled_disk(&self, team: &Team, id: &SnapshotId) -> Result<(Manifest, Hold)> {
        let (catalog, hold) = (self.host.catalog(), self.host.snapshots.queue.hold());
        if !catalog.holds.hold_snapshot(&hold.holder, id).await? {
            return Err(InspectError::Gone);
        }
        let whole = catalog.snapshots.get(id).await?.ok_or(InspectError::Gone)?.manifest;
        if whole.memory.is_none() {
            self.host.snapshots.loader.obtain(&whole).await.map_err(PrepareError::from)?;
            return Ok((whole, hold));
        }
        let _only_maker = self.host.locks.lock(&format!("{id} {SETTLED}")).await?;
        if let Some(settled) = find_variant(&self.host, &whole, SETTLED).await? {
            return Ok((settled, hold));
        }
        // It may have had volumes, which only a sandbox is told are gone.
        let sandbox = SandboxId::random();
        let identity = Some(Identity { sandbox: sandbox.clone(), template: TemplateId::random() });
        let start = Start { identity, team: Some(team), ..Start::anonymous(&whole) };
        let mut helper = Helper::start(&self.host, start).await?;
        let frozen = helper.settle().await;
        self.host.config.volumes.forget(&sandbox);
        frozen.map_err(CaptureError::Flush)?;
        let guest = helper.0.as_mut().ok_or(InspectError::Gone)?;
        let settled = guest.capture(false).await?;
        catalog.snapshots.add(&settled, &self.host.snapshots.stores.boot_id, &hold.holder).await?;
        guest.recorded(&settled);
        catalog.results.remember_variant(id, SETTLED, &settled.id).await?;
        Ok((settled, hold))
    }

    /// Boots a copy of `root`, which must be settled and held.
    pub async fn helper(&self, team: &Team, root: &Manifest, drives: Vec<Drive>) -> Result<Helper> {
        let manifest = Manifest {
            id: SnapshotId::random(),
            machine: Machine { cpus: 1, memory_mib: HELPER_MEMORY_MIB, ..root.machine },
            defaults: Defaults { vm: root.defaults.needs_vm(), ..Defaults::default() },
            drives,
            prefetch: None,
            ..root.clone()
        };
        let start = Start { team: Some(team), ..Start::anonymous(&manifest) };
        Helper::start(&self.host, start).await
    }

    /// How the root disks of two snapshots differ. Neither was taken before `earlier`.
    pub async fn diff(
        &self,
        team: &Team,
        [before, after]: [&SnapshotId; 2],
        below: &str,
        earlier: Time,
    ) -> Result<Diff> {
        let (before, after) =
            tokio::try_join!(self.settled_disk(team, before), self.settled_disk(team, after))?;
        let drive = |(disk, path): (&Manifest, &str)| Drive {
            layers: disk.disk.clone(),
            path: path.to_owned(),
            writable: false,
        };
        let drives = [&before.0, &after.0].into_iter().zip(MOUNTS).map(drive).collect();
        let helper = self.helper(team, &before.0, drives).await?;
        let [before, after] = MOUNTS.map(str::to_owned);
        let recent = earlier.timestamp() - RECENT_SECONDS;
        Ok(helper.compare(&Compare { before, after, below: below.to_owned(), recent }).await?)
    }
}
