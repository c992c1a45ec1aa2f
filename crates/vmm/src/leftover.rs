//! The VMMs of earlier servers: adopting those that are wanted, and ending the rest.

use std::fs;
use std::path::Path;
use std::time::Duration;

use aenv_types::Platform;
use tokio::time::{Instant, timeout_at};

use crate::firecracker::FirecrackerVm;
use crate::gvisor::Sentry;
use crate::jail::{NOTE, RECORD, Record};
use crate::process::{exit_of, find_process, is_running, kill};
use crate::qemu::QemuVm;
use crate::{AdoptError, Ending, JailId, Jails, Process, Vm};

/// A VMM that waits for a disk daemon which does not answer cannot die until that has.
const END_LIMIT: Duration = Duration::from_secs(10);

/// A jail of an earlier server.
#[derive(Debug)]
pub struct Leftover {
    pub id: JailId,
    /// Its VMM has not ended.
    pub alive: bool,
    /// The last [`Process::note`].
    pub note: Option<Vec<u8>>,
}

/// A VMM that this server has taken over from an earlier one.
#[derive(Debug)]
pub struct Adopted {
    pub vm: Box<dyn Vm>,
    /// Its vCPUs are stopped, as they are during a capture.
    pub stopped: bool,
    /// The platform on which its saves load. It may differ from that of this server's runtime.
    pub platform: Platform,
}

impl Jails {
    pub fn leftovers(&self) -> Vec<Leftover> {
        let describe = |id: &JailId| Leftover {
            id: id.clone(),
            alive: find_process(&self.dir(id)).is_some_and(|(_, handle)| is_running(&handle)),
            note: fs::read(self.dir(id).join(NOTE)).ok(),
        };
        self.context().inherited.lock().iter().map(describe).collect()
    }

    /// Takes over a leftover of any runtime. Until [`Self::end_leftovers`], dropping the result
    /// leaves it running.
    pub async fn adopt(&self, id: &JailId) -> Result<Adopted, AdoptError> {
        if !self.context().inherited.lock().contains(id) {
            return Err(AdoptError::Ended(Ending::unseen(false)));
        }
        let dir = self.dir(id);
        let record = fs::read(dir.join(RECORD)).map_err(AdoptError::Record)?;
        let Record { platform, machine, root, memory_address, changes } =
            serde_json::from_slice(&record).map_err(|error| AdoptError::Record(error.into()))?;
        let mut jail = self.jail(id.clone(), &root);
        jail.holds_kernel = changes.is_some();
        jail.set_occupied(true);
        let Some((pid, handle)) = find_process(&dir) else {
            let for_memory = jail.cgroup().is_some_and(|group| group.had_oom_kill());
            return Err(AdoptError::Ended(Ending::unseen(for_memory)));
        };
        let process = Process::watch(pid, handle, jail, machine).map_err(AdoptError::Record)?;
        let (vm, stopped) = match (memory_address, changes) {
            (Some(address), _) => QemuVm::adopt(process, address).await?,
            (_, Some(changes)) => Sentry::adopt(process, changes).await?,
            _ => FirecrackerVm::adopt(process).await?,
        };
        Ok(Adopted { vm, stopped, platform })
    }

    /// Ends and removes the leftovers that are not in `keep`, which become this server's own.
    pub async fn end_leftovers(&self, keep: &[JailId]) {
        let mut unwanted = std::mem::take(&mut *self.context().inherited.lock());
        for id in keep {
            unwanted.remove(id);
        }
        let end = |id| {
            let jail = self.jail(id, Path::new(""));
            let handle = find_process(&jail.dir).map(|(_, handle)| handle);
            handle.iter().for_each(kill);
            (jail, handle)
        };
        let killed: Vec<_> = unwanted.into_iter().map(end).collect();
        let deadline = Instant::now() + END_LIMIT;
        for (jail, handle) in killed {
            if let Some(handle) = handle
                && timeout_at(deadline, exit_of(&handle)).await.is_err()
            {
                tracing::warn!("the VMM in {} has yet to end", jail.dir.display());
                // The next server will find it.
                jail.set_occupied(true);
            }
            let _ = tokio::task::spawn_blocking(move || drop(jail)).await;
        }
    }
}
