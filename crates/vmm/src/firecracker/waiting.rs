//! A Firecracker that waits for a snapshot to load.

use std::{fs, io};

use aenv_types::MemoryRegion;
use async_trait::async_trait;
use hyper::Method;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use super::breakpoint::Breakpoint;
use super::files;
use super::vm::FirecrackerVm;
use crate::error::{CALL_LIMIT, within};
use crate::{CallError, Process, Restore, StartError, Started, Vm, Waiting};

const MEMORY: &str = "memory";
const INCOMING: &str = "incoming";
const LOAD: &str = "/snapshot/load";

#[derive(Debug)]
pub(super) struct WaitingFirecracker {
    vm: FirecrackerVm,
    /// Without one, it loads and runs its guest without stopping.
    breakpoint: Option<Breakpoint>,
    /// The reply to the call that loads the snapshot, once that call has been sent.
    loading: Option<JoinHandle<Result<Value, CallError>>>,
    drives: usize,
}

impl WaitingFirecracker {
    pub fn new(vm: FirecrackerVm, breakpoint: Option<Breakpoint>) -> Self {
        Self { vm, breakpoint, loading: None, drives: 0 }
    }

    async fn begin_load(&mut self) -> Result<(), CallError> {
        let load = json!({
            "snapshot_path": INCOMING,
            "mem_backend": {"backend_type": "File", "backend_path": MEMORY},
            "track_dirty_pages": true, "resume_vm": true,
        });
        let reply = self.vm.api.send(Method::PUT, LOAD, load).await?;
        let loading = self.loading.insert(tokio::spawn(reply));
        let Some(breakpoint) = &mut self.breakpoint else { return Ok(()) };
        // The reply comes first only if Firecracker refuses the saved state.
        tokio::select! {
            biased;
            reply = loading => {
                reply.map_err(io::Error::other)??;
                Err(CallError::refused(LOAD, "it created its VM without stopping"))
            }
            reached = breakpoint.reached() => Ok(reached?),
        }
    }

    async fn finish_load(&mut self) -> Result<(), CallError> {
        if let Some(breakpoint) = &mut self.breakpoint {
            breakpoint.release().await?;
        }
        let loading = self.loading.take().expect("`map` comes before `run`");
        loading.await.map_err(io::Error::other)??;
        self.vm.limit_disks(self.drives).await
    }
}

#[async_trait]
impl Waiting for WaitingFirecracker {
    fn process(&self) -> &Process {
        &self.vm.process
    }

    async fn map(&mut self, restore: Restore<'_>) -> Result<(), StartError> {
        let (process, uid) = (&self.vm.process, self.vm.uid);
        process.fit(restore.machine).map_err(StartError::Cgroup)?;
        process.jail.give(INCOMING, restore.devices).map_err(StartError::Jail)?;
        let memory = [(MEMORY, restore.memory)];
        files::give(process, uid, restore.files, &memory).await.map_err(StartError::Files)?;
        self.drives = restore.files.drives.len();
        let begun = within(CALL_LIMIT, LOAD, self.begin_load()).await;
        self.vm.process.explain(begun).await
    }

    fn memory_regions(&self) -> Result<Vec<MemoryRegion>, StartError> {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.vm.process.pid()));
        Ok(maps.map_err(StartError::Files)?.lines().filter_map(memory_region).collect())
    }

    async fn run(mut self: Box<Self>) -> Started<dyn Vm> {
        let finished = within(CALL_LIMIT, LOAD, self.finish_load()).await;
        self.vm.process.explain(finished).await?;
        files::unblock_disks(&self.vm.process, self.vm.uid).map_err(StartError::Files)?;
        Ok(Box::new(self.vm))
    }
}

/// Parses a line of `/proc/PID/maps`, if it is a mapping of the memory file. A guest of more than
/// 3 GiB has one mapping below the gap that is left for devices, and another above it.
fn memory_region(line: &str) -> Option<MemoryRegion> {
    let mut fields = line.strip_suffix(MEMORY)?.strip_suffix('/')?.split(' ');
    let number = |digits| u64::from_str_radix(digits, 16).ok();
    let (start, end) = fields.next()?.split_once('-')?;
    let (address, end, offset) = (number(start)?, number(end)?, number(fields.nth(1)?)?);
    Some(MemoryRegion { offset, length: end - address, address })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_memory_files_mappings_are_regions() {
        let maps = "7f0000000000-7f0040000000 rw-p c0000000 00:2f 7      /memory\n\
                    7f0040000000-7f0040021000 rw-p 00000000 00:00 0 \n\
                    7f0100000000-7f01c0000000 rw-p 00000000 00:2f 7      /memory\n\
                    7f0200000000-7f0200001000 r--p 00000000 00:30 9      /firecracker";
        let expected = [
            MemoryRegion { offset: 3 << 30, length: 1 << 30, address: 0x7f00_0000_0000 },
            MemoryRegion { offset: 0, length: 3 << 30, address: 0x7f01_0000_0000 },
        ];
        assert_eq!(Vec::from_iter(maps.lines().filter_map(memory_region)), expected);
    }
}
