//! How many guests the host takes, and how many may start at once.

use std::sync::Arc;

use aenv_types::{MIB, Machine};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

/// A guest holds only the pages that it has written, which is usually a small part of its size.
const OVERCOMMIT: usize = 8;
const LEAST_MEMORY_MIB: u32 = 128;
/// Firecracker's limit.
const MOST_CPUS: u32 = 32;

#[derive(Debug, thiserror::Error)]
pub enum CapacityError {
    #[error("cannot give a sandbox {asked} vCPUs: this host allows 1 to {most}")]
    Cpus { asked: u32, most: u32 },
    #[error(
        "cannot give a sandbox {asked} MiB of memory: this host allows an even number from {LEAST_MEMORY_MIB} to {most}"
    )]
    Memory { asked: u32, most: u32 },
    // Clients such as Harbor wait for capacity only on these words.
    #[error("this host has reached its maximum number of concurrent sandboxes")]
    Full,
}

#[derive(Debug)]
pub struct Capacity {
    cpus: u32,
    memory_mib: u32,
    granted_mib: Arc<Semaphore>,
    starting: Semaphore,
}

impl Capacity {
    pub fn of_this_host() -> Self {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        let info = rustix::system::sysinfo();
        let memory_mib = info.totalram * u64::from(info.mem_unit) / MIB;
        Self::new(
            u32::try_from(cpus).unwrap_or(u32::MAX),
            u32::try_from(memory_mib).unwrap_or(u32::MAX),
        )
    }

    fn new(cpus: u32, memory_mib: u32) -> Self {
        Self {
            cpus: cpus.min(MOST_CPUS),
            memory_mib,
            granted_mib: Arc::new(Semaphore::new(memory_mib as usize * OVERCOMMIT)),
            // Enough to keep every core busy, and few enough that none of them times out.
            starting: Semaphore::new(4 * cpus as usize),
        }
    }

    /// Whether the host could ever run a guest of this size.
    pub fn check(&self, machine: Machine) -> Result<(), CapacityError> {
        if !(1..=self.cpus).contains(&machine.cpus) {
            return Err(CapacityError::Cpus { asked: machine.cpus, most: self.cpus });
        }
        let asked = machine.memory_mib;
        if !(LEAST_MEMORY_MIB..=self.memory_mib).contains(&asked) || !asked.is_multiple_of(2) {
            return Err(CapacityError::Memory { asked, most: self.memory_mib & !1 });
        }
        Ok(())
    }

    pub(crate) fn reserve(&self, machine: Machine) -> Result<OwnedSemaphorePermit, CapacityError> {
        self.check(machine)?;
        let granted = Arc::clone(&self.granted_mib);
        granted.try_acquire_many_owned(machine.memory_mib).map_err(|_| CapacityError::Full)
    }

    pub(crate) async fn turn_to_start(&self) -> SemaphorePermit<'_> {
        self.starting.acquire().await.expect("the semaphore is never closed")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn capacity_is_held_from_the_reservation_until_it_is_dropped() {
        let capacity = Capacity::new(2, 512);
        let mut held: Vec<_> =
            (0..OVERCOMMIT).map(|_| capacity.reserve(Machine::default()).unwrap()).collect();
        assert!(matches!(capacity.reserve(Machine::default()), Err(CapacityError::Full)));
        held.pop();
        assert!(capacity.reserve(Machine::default()).is_ok());
    }
}
