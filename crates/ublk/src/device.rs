//! A device, from its making to its removal.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::abi::{self, Description, Parameters, SECTOR};
use crate::control::{self, Control};
use crate::queue::{DEPTH, Queue};
use crate::{Request, UblkError};

const LARGEST_REQUEST: u32 = 1 << 20;
/// 1 GiB, so that the length of every request fits its answer.
const MOST_ZEROED_SECTORS: u32 = 1 << 21;

/// A mark that the kernel keeps on a device, by which a later process finds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner(pub u64);

/// A block device. Dropping it removes it, and whoever still has it open gets errors.
#[derive(Debug)]
pub struct Device {
    path: PathBuf,
    // The queue must have closed the character device before that is deleted.
    _queue: Queue,
    added: Added,
}

/// A character device, which has no block device until it is started. Dropping it deletes it.
#[derive(Debug)]
struct Added(u32);

impl Added {
    fn new(control: &mut Control, owner: Owner) -> Result<(Self, File), UblkError> {
        let description = control.add(Description {
            queues: 1,
            depth: DEPTH,
            largest_request: LARGEST_REQUEST,
            flags: abi::FLAG_USER_COPY | abi::FLAG_NO_PARTITION_SCAN,
            owner: owner.0,
            ..Description::default()
        })?;
        let added = Self(description.number);
        if description.flags & abi::FLAG_USER_COPY == 0 {
            return Err(UblkError::TooOld);
        }
        let file = control::open(format!("/dev/ublkc{}", added.0).as_ref())?;
        Ok((added, file))
    }
}

impl Drop for Added {
    fn drop(&mut self) {
        if let Err(error) = Control::open().and_then(|mut control| control.delete(self.0)) {
            tracing::error!("ublk device {} is left behind: {error:?}", self.0);
        }
    }
}

impl Device {
    /// A device of `size` bytes, whose thread calls `serve` for each request. It has no cache of
    /// its own, so it gets no flushes. The kernel does not look for partitions on it.
    pub fn start(
        size: u64,
        owner: Owner,
        serve: impl FnMut(Request) + Send + 'static,
    ) -> Result<Self, UblkError> {
        if !size.is_multiple_of(SECTOR) {
            return Err(UblkError::Size(size));
        }
        let mut control = Control::open()?;
        let (added, file) = Added::new(&mut control, owner)?;
        let number = added.0;
        let queue = Queue::start(file, serve).map_err(UblkError::Queue)?;
        let device = Self { path: format!("/dev/ublkb{number}").into(), _queue: queue, added };
        control.set(number, parameters(size))?;
        control.start(number)?;
        Ok(device)
    }

    /// Returns the device's path, which may name another device once this one is removed.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // Ending the queue stops the device too, but by failing its requests.
        if let Err(error) = Control::open().and_then(|mut control| control.stop(self.added.0)) {
            tracing::error!("cannot stop {}: {error:?}", self.path.display());
        }
    }
}

fn parameters(size: u64) -> Parameters {
    Parameters {
        length: abi::PARAMETERS_BYTES,
        parts: abi::BASIC_AND_DISCARD,
        block_shifts: [9, 12, 12, 9],
        most_sectors: LARGEST_REQUEST >> 9,
        sectors: size / SECTOR,
        discard_granularity: 4096,
        most_discarded_sectors: MOST_ZEROED_SECTORS,
        most_zeroed_sectors: MOST_ZEROED_SECTORS,
        most_discarded_ranges: 1,
        ..Parameters::default()
    }
}

/// Says why this process cannot make devices, if it cannot.
pub fn probe() -> Result<(), UblkError> {
    let (added, file) = Added::new(&mut Control::open()?, Owner(0))?;
    drop((file, added));
    allow_many();
    Ok(())
}

/// The driver allows 64 devices by default, and each guest takes at least one.
fn allow_many() {
    const SETTING: &str = "/sys/module/ublk_drv/parameters/ublks_max";
    const WANTED: u32 = 65_536;
    let most = fs::read_to_string(SETTING).ok().and_then(|it| it.trim().parse::<u32>().ok());
    if let Some(most) = most.filter(|most| *most < WANTED)
        && fs::write(SETTING, WANTED.to_string()).is_err()
    {
        tracing::warn!(
            "ublk allows {most} disks; for more, load `ublk_drv` with `ublks_max={WANTED}`"
        );
    }
}

/// Removes the devices that a dead process made as `owner`. Without the driver there are none.
pub fn remove_all(owner: Owner) -> Result<(), UblkError> {
    if !Path::new(control::PATH).exists() {
        return Ok(());
    }
    let nodes =
        fs::read_dir("/dev").map_err(|source| UblkError::Open { path: "/dev".into(), source })?;
    let number =
        |node: fs::DirEntry| node.file_name().to_str()?.strip_prefix("ublkc")?.parse().ok();
    let mut control = Control::open()?;
    for device in nodes.flatten().filter_map(number) {
        // Others' devices come and go meanwhile.
        if control.describe(device).is_ok_and(|description| description.owner == owner.0) {
            control.delete(device)?;
        }
    }
    Ok(())
}
