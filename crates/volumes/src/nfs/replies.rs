//! The latest replies to calls that must not run twice.
//!
//! A pause can fall between a rename and its reply, and the resumed guest then asks again, perhaps
//! of another server process. So the replies are in a file, which is a ring of slots.
//! The file's time of modification says when the sandbox was last served.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

use aenv_types::Time;
use rustix::fs::{Timespec, Timestamps, UTIME_NOW};
use sha2::{Digest, Sha256};

use super::Result;
use super::xdr::{Reader, Writer};

const SLOTS: usize = 128;
/// The longest of these replies, to a CREATE, takes about 300 bytes.
const SLOT_BYTES: usize = 512;

pub type Key = [u8; 32];

pub fn key(xid: u32, procedure: u32, arguments: &[u8]) -> Key {
    let numbers = Sha256::new().chain_update(xid.to_be_bytes());
    numbers.chain_update(procedure.to_be_bytes()).chain_update(arguments).finalize().into()
}

pub struct Replies {
    file: File,
    /// The file's contents, once it is locked. A slot has a serial number, a key and a reply.
    ring: Vec<u8>,
    serial: u64,
}

impl Replies {
    pub fn open(path: &Path) -> Result<Self> {
        let is_new = !path.try_exists()?;
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        if is_new {
            file.set_modified(SystemTime::UNIX_EPOCH)?;
        }
        Ok(Self { file, ring: Vec::new(), serial: 0 })
    }

    /// Waits until the server of the sandbox's previous running period has finished its last call.
    /// Only the first call of this method returns the time at which that was.
    pub fn take_over(&mut self) -> Result<Option<Time>> {
        if !self.ring.is_empty() {
            return Ok(None);
        }
        self.file.lock()?;
        (&self.file).read_to_end(&mut self.ring)?;
        self.ring.resize(SLOTS * SLOT_BYTES, 0);
        let serials = self.ring.chunks(SLOT_BYTES).filter_map(|slot| Reader(slot).u64().ok());
        self.serial = serials.max().unwrap_or(0);
        Ok(Some(self.file.metadata()?.modified()?.into()))
    }

    pub fn find(&self, key: &Key) -> Option<&[u8]> {
        let mut slots = self.ring.chunks(SLOT_BYTES);
        slots.find_map(|slot| Reader(slot[size_of::<u64>()..].strip_prefix(key)?).bytes().ok())
    }

    pub fn keep(&mut self, key: &Key, reply: &[u8]) {
        self.serial += 1;
        let mut slot = Writer::default();
        slot.u64(self.serial).raw(key).bytes(reply);
        slot.0.resize(SLOT_BYTES, 0);
        let at = usize::try_from(self.serial).unwrap_or(0) % SLOTS * SLOT_BYTES;
        self.ring[at..at + SLOT_BYTES].copy_from_slice(&slot.0);
        // On a full disk the guest must still be able to delete files.
        let _ = self.file.write_all_at(&slot.0, at as u64);
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        if !self.ring.is_empty() {
            // The filesystem's own clock, as this is compared with the times of its files.
            let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
            let times = Timestamps { last_access: now, last_modification: now };
            let _ = rustix::fs::futimens(&self.file, &times);
        }
    }
}
