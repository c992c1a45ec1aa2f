//! The VMMs of earlier servers: adopting those that are wanted, and ending the rest.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aenv_types::{Machine, Platform};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use crate::firecracker::FirecrackerVm;
use crate::jail::{CONSOLE, Jail, NOTE};
use crate::process::{exit_of, kill, open, runs};
use crate::qemu::QemuVm;
use crate::{AdoptError, Ending, JailId, Jails, Process, Vm};

const PID: &str = "pid";
const STARTED: &str = "started";
const RECORD: &str = "record.1";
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

#[derive(Debug)]
pub struct Adopted {
    pub vm: Box<dyn Vm>,
    /// Its vCPUs are stopped, as they are during a capture.
    pub stopped: bool,
    /// What its saves need in order to load, which this server's own runtime may not be.
    pub platform: Platform,
}

/// What is known of a VMM that has come up. The file's name has the version of this format.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub platform: Platform,
    pub machine: Machine,
    pub root: PathBuf,
    /// Where QEMU has the guest's memory. Firecracker has none.
    pub memory_address: Option<u64>,
}

impl Record {
    pub fn keep(&self, jail: &Jail) -> io::Result<()> {
        jail.keep(RECORD, &serde_json::to_vec(self)?)
    }
}

/// Notes the process by its number and its time of birth, as the number may come round again.
pub(crate) fn note_process(jail: &Jail, pid: u32) -> io::Result<()> {
    jail.keep(STARTED, started(pid).unwrap_or_default().as_bytes())?;
    jail.keep(PID, pid.to_string().as_bytes())
}

fn started(pid: u32) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(") ")?.1.split(' ').nth(19)?.to_owned())
}

fn find_process(dir: &Path) -> Option<(u32, OwnedFd)> {
    let Ok(pid) = fs::read_to_string(dir.join(PID)) else { return find_by_console(dir) };
    let pid = pid.parse().ok()?;
    let handle = open(pid).ok()?;
    (started(pid)? == fs::read_to_string(dir.join(STARTED)).ok()?).then_some((pid, handle))
}

/// For a server that died between starting a VMM and noting it.
fn find_by_console(dir: &Path) -> Option<(u32, OwnedFd)> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let console = identity(&dir.join(CONSOLE))?;
    fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
        let pid = process.file_name().to_str()?.parse().ok()?;
        let (handle, output) = (open(pid).ok()?, process.path().join("fd/2"));
        // The name first: another program's output may be on a filesystem that hangs.
        let is_ours = fs::read_link(&output).ok()?.ends_with(CONSOLE);
        (is_ours && identity(&output)? == console).then_some((pid, handle))
    })
}

impl Jails {
    pub fn leftovers(&self) -> Vec<Leftover> {
        let describe = |id: &JailId| Leftover {
            id: id.clone(),
            alive: find_process(&self.dir(id)).is_some_and(|(_, handle)| runs(&handle)),
            note: fs::read(self.dir(id).join(NOTE)).ok(),
        };
        self.site().inherited().iter().map(describe).collect()
    }

    /// Takes over a leftover of either runtime. Until [`Self::end_leftovers`], dropping the result
    /// leaves it running.
    pub async fn adopt(&self, id: &JailId) -> Result<Adopted, AdoptError> {
        if !self.site().inherited().contains(id) {
            return Err(AdoptError::Ended(Ending::unseen(false)));
        }
        let dir = self.dir(id);
        let record = fs::read(dir.join(RECORD)).map_err(AdoptError::Record)?;
        let Record { platform, machine, root, memory_address } =
            serde_json::from_slice(&record).map_err(|error| AdoptError::Record(error.into()))?;
        let jail = self.jail(id.clone(), &root);
        jail.set_occupied(true);
        let Some((pid, handle)) = find_process(&dir) else {
            let for_memory = jail.cgroup().is_some_and(|group| group.had_oom_kill());
            return Err(AdoptError::Ended(Ending::unseen(for_memory)));
        };
        let process = Process::watch(pid, handle, jail, machine).map_err(AdoptError::Record)?;
        let (vm, stopped): (Box<dyn Vm>, _) = match memory_address {
            Some(address) => {
                let (vm, stopped) = QemuVm::adopt(process, address, machine).await?;
                (Box::new(vm), stopped)
            }
            None => {
                let (vm, stopped) = FirecrackerVm::adopt(process).await?;
                (Box::new(vm), stopped)
            }
        };
        Ok(Adopted { vm, stopped, platform })
    }

    /// Ends and removes the leftovers that are not in `keep`, which become this server's own.
    pub async fn end_leftovers(&self, keep: &[JailId]) {
        let mut unwanted = std::mem::take(&mut *self.site().inherited());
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
