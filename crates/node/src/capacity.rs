//! Whether the host takes another guest, going by the memory that is really in use.

use std::sync::Arc;
use std::time::Duration;

use aenv_types::server::Pressure;
use aenv_types::{Kind, MIB, Machine, Refusable, Team};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, SemaphorePermit};
use tokio_util::sync::CancellationToken;

use crate::fair_queue::FairQueue;

const LEAST_MEMORY_MIB: u32 = 128;
/// Firecracker's limit.
const MOST_CPUS: u32 = 32;
const DISK_MIB: std::ops::RangeInclusive<u32> = 64..=8 << 20;
/// What a start is taken to need until it has been measured. An emulator needs most.
pub(crate) const ALLOWANCE: u64 = 64 * MIB;
/// How long a sandbox that exists waits for others to make room for it.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum CapacityError {
    #[error("cannot give a sandbox {asked} vCPUs: this host allows 1 to {most}")]
    Cpus { asked: u32, most: u32 },
    #[error(
        "cannot give a sandbox {asked} MiB of memory: this host allows an even number from {LEAST_MEMORY_MIB} to {most}"
    )]
    Memory { asked: u32, most: u32 },
    #[error("cannot give a sandbox a disk of {0} MiB: it must be from 64 MiB to 8 TiB")]
    Disk(u32),
    // Clients such as Harbor wait for capacity only on these words.
    #[error("this host has reached its maximum number of concurrent sandboxes")]
    Full,
}

impl Refusable for CapacityError {
    fn kind(&self) -> Kind {
        if matches!(self, Self::Full) { Kind::Full } else { Kind::Invalid }
    }
}

/// Admits starts by the node's free memory, and limits how many are under way at once.
#[derive(Debug)]
pub struct Capacity {
    cpus: u32,
    /// All that the node may use.
    pub(crate) total: u64,
    /// The operator has set `total`, and the host itself may have more.
    pub(crate) limited: bool,
    ledger: Arc<Mutex<Ledger>>,
    measured: Notify,
    starting: Semaphore,
    /// Starts of new sandboxes that wait for memory.
    for_room: FairQueue,
    /// Starts that have their memory, and wait for a processor.
    for_cpu: FairQueue,
    closed: CancellationToken,
}

#[derive(Debug, Default)]
struct Ledger {
    /// The free bytes as last measured, less the starts that have ended since.
    free: u64,
    /// The bytes promised to starts under way, and to loans.
    promised: u64,
    /// The bytes wanted by resumes that wait for room.
    wanted: u64,
}

/// Room for one start. Once it is dropped, the guest counts by what it really uses.
#[derive(Debug)]
pub(crate) struct Reservation(Arc<Mutex<Ledger>>);

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut ledger = self.0.lock();
        ledger.promised -= ALLOWANCE;
        ledger.free = ledger.free.saturating_sub(ALLOWANCE);
    }
}

/// Memory that is used for a moment and then given back.
pub(crate) struct Loan {
    ledger: Arc<Mutex<Ledger>>,
    bytes: u64,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.ledger.lock().promised -= self.bytes;
    }
}

struct Wanting<'a>(&'a Mutex<Ledger>);

impl Drop for Wanting<'_> {
    fn drop(&mut self) {
        self.0.lock().wanted -= ALLOWANCE;
    }
}

impl Capacity {
    /// Measures this host. `limit` bounds the private memory of all VMMs together, in bytes.
    pub fn of_this_host(limit: Option<u64>) -> Self {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        let info = rustix::system::sysinfo();
        let host = info.totalram * u64::from(info.mem_unit);
        let total = limit.map_or(host, |limit| limit.min(host));
        Self { limited: total < host, ..Self::new(u32::try_from(cpus).unwrap_or(u32::MAX), total) }
    }

    fn new(cpus: u32, total: u64) -> Self {
        Self {
            cpus,
            total,
            limited: false,
            ledger: Arc::new(Mutex::new(Ledger { free: total, ..Ledger::default() })),
            measured: Notify::new(),
            // Enough to keep every core busy, and few enough that none of them times out.
            starting: Semaphore::new(4 * cpus as usize),
            for_room: FairQueue::default(),
            for_cpu: FairQueue::default(),
            closed: CancellationToken::new(),
        }
    }

    pub(crate) fn cpus(&self) -> usize {
        self.cpus as usize
    }

    /// Whether the host could ever run a guest of this size.
    pub fn check(&self, machine: Machine) -> Result<(), CapacityError> {
        let most = self.cpus.min(MOST_CPUS);
        if !(1..=most).contains(&machine.cpus) {
            return Err(CapacityError::Cpus { asked: machine.cpus, most });
        }
        let (asked, most) =
            (machine.memory_mib, u32::try_from(self.total / MIB).unwrap_or(u32::MAX));
        if !(LEAST_MEMORY_MIB..=most).contains(&asked) || !asked.is_multiple_of(2) {
            return Err(CapacityError::Memory { asked, most: most & !1 });
        }
        if !DISK_MIB.contains(&machine.disk_mib) {
            return Err(CapacityError::Disk(machine.disk_mib));
        }
        Ok(())
    }

    /// The free memory under which `pressure` begins.
    pub(crate) fn floor(&self, pressure: Pressure) -> u64 {
        let unit = (self.total / 25).min(4096 * MIB);
        match pressure {
            Pressure::None => self.total,
            Pressure::Tight => 6 * unit,
            Pressure::Full => 3 * unit,
            Pressure::Critical => 2 * unit,
        }
    }

    pub(crate) fn measure(&self, free: u64) {
        self.ledger.lock().free = free;
        self.measured.notify_waiters();
    }

    /// What is left once everybody who waits for room has had it.
    pub(crate) fn free(&self) -> u64 {
        let ledger = self.ledger.lock();
        ledger.free.saturating_sub(ledger.wanted)
    }

    pub(crate) fn pressure(&self) -> Pressure {
        let free = self.free();
        let levels = [Pressure::Critical, Pressure::Full, Pressure::Tight];
        levels.into_iter().find(|&level| free < self.floor(level)).unwrap_or(Pressure::None)
    }

    /// How many more new sandboxes it would admit at once.
    pub(crate) fn room(&self) -> u64 {
        let ledger = self.ledger.lock();
        ledger.free.saturating_sub(ledger.promised + self.floor(Pressure::Full)) / ALLOWANCE
    }

    /// Room for a start that would not bring about `pressure`.
    pub(crate) fn reserve(&self, pressure: Pressure) -> Result<Reservation, CapacityError> {
        let mut ledger = self.ledger.lock();
        if ledger.free < ledger.promised + ALLOWANCE + self.floor(pressure) {
            return Err(CapacityError::Full);
        }
        ledger.promised += ALLOWANCE;
        Ok(Reservation(Arc::clone(&self.ledger)))
    }

    /// Lends `bytes`, unless that would put the host under any pressure.
    pub(crate) fn lend(&self, bytes: u64) -> Option<Loan> {
        let mut ledger = self.ledger.lock();
        (ledger.free >= ledger.promised + bytes + self.floor(Pressure::Tight)).then(|| {
            ledger.promised += bytes;
            Loan { ledger: Arc::clone(&self.ledger), bytes }
        })
    }

    async fn reserve_when_free(&self, pressure: Pressure) -> Reservation {
        loop {
            let measured = self.measured.notified();
            match self.reserve(pressure) {
                Ok(reservation) => return reservation,
                Err(_) => measured.await,
            }
        }
    }

    async fn within(
        &self,
        limit: Duration,
        room: impl Future<Output = Reservation>,
    ) -> Result<Reservation, CapacityError> {
        tokio::select! {
            biased;
            room = room => Ok(room),
            () = self.closed.cancelled() => Err(CapacityError::Full),
            () = tokio::time::sleep(limit) => Err(CapacityError::Full),
        }
    }

    /// Waits for room for a new sandbox, fairly among teams. No other is put to sleep for it.
    pub(crate) async fn reserve_for_new(
        &self,
        team: Option<&Team>,
        limit: Duration,
    ) -> Result<Reservation, CapacityError> {
        let room = self.reserve_when_free(Pressure::Full);
        self.within(limit, self.for_room.wait_for(team, room)).await
    }

    /// Waits for room for a sandbox that resumes. Idler ones are put to sleep for it meanwhile.
    pub(crate) async fn reserve_for_resume(&self) -> Result<Reservation, CapacityError> {
        self.ledger.lock().wanted += ALLOWANCE;
        let _wanting = Wanting(&self.ledger);
        self.within(PATIENCE, self.reserve_when_free(Pressure::Critical)).await
    }

    /// Ends all waits for memory, now and later, as they would hold up a stop.
    pub(crate) fn close(&self) {
        self.closed.cancel();
    }

    /// How many starts wait for memory or for a processor.
    pub(crate) fn waiting(&self) -> usize {
        self.for_room.length() + self.for_cpu.length()
    }

    /// Whether a start that somebody waits for is under way.
    pub(crate) fn is_starting(&self) -> bool {
        self.starting.available_permits() < 4 * self.cpus()
    }

    pub(crate) async fn start_permit(&self, team: Option<&Team>) -> SemaphorePermit<'_> {
        let permit = self.for_cpu.wait_for(team, self.starting.acquire()).await;
        permit.expect("the semaphore is never closed")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn starts_under_way_count_until_a_measurement_has_seen_them() {
        let capacity = Capacity::new(2, 1000 * MIB);
        let held: Vec<_> = std::iter::from_fn(|| capacity.reserve(Pressure::Full).ok()).collect();
        assert_eq!(held.len(), 13);
        capacity.measure(1000 * MIB);
        assert!(capacity.reserve(Pressure::Full).is_err());
        drop(held);
        assert!(capacity.reserve(Pressure::Full).is_err());
        capacity.measure(900 * MIB);
        assert!(capacity.reserve(Pressure::Full).is_ok());
    }

    #[test]
    fn loans_together_leave_room_for_starts_and_come_back_whole() {
        let capacity = Capacity::new(2, 1000 * MIB);
        let loans: Vec<_> = std::iter::from_fn(|| capacity.lend(190 * MIB)).collect();
        assert_eq!(loans.len(), 4);
        assert_eq!(capacity.room(), 1);
        drop(loans);
        assert_eq!(capacity.room(), 13);
    }

    #[tokio::test]
    async fn a_sandbox_that_waits_for_room_raises_the_pressure_and_gets_it() {
        let capacity = Capacity::new(2, 1000 * MIB);
        capacity.measure(130 * MIB);
        assert_eq!(capacity.pressure(), Pressure::Tight);
        let make_room = async {
            assert_eq!(capacity.pressure(), Pressure::Critical);
            capacity.measure(200 * MIB);
        };
        assert!(tokio::join!(biased; capacity.reserve_for_resume(), make_room).0.is_ok());
    }
}
