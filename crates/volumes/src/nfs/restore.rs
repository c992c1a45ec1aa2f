//! Refusing the writes that a restored guest makes from a stale cache.
//!
//! The agent drops what the guest has cached of its open files as soon as it is told of a restore.
//! The guest's programs are already running by then, so until the agent has answered, a write to a
//! file that has changed since the capture gets `ESTALE`.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;

use aenv_types::Time;
use parking_lot::Mutex;
use rustix::io::Errno;

use super::Result;
use super::handle::Object;

#[derive(Debug, Default)]
pub struct Restore(Mutex<Option<Cached>>);

#[derive(Debug)]
struct Cached {
    /// The guest knows of every change up to this time.
    as_of: Time,
    /// The inodes that were unchanged until the guest itself changed them.
    own: HashSet<u64>,
}

impl Restore {
    /// `as_of` is absent for a guest whose cache can be trusted.
    pub fn new(as_of: Option<Time>) -> Self {
        Self(Mutex::new(as_of.map(|as_of| Cached { as_of, own: HashSet::new() })))
    }

    pub fn finish(&self) {
        *self.0.lock() = None;
    }

    /// The calls that a guest had sent before a pause may be carried out a little after its capture.
    pub fn was_served_until(&self, time: Time) {
        self.0.lock().iter_mut().for_each(|cached| cached.as_of = cached.as_of.max(time));
    }

    /// Comes before a change to a file, and fails if the guest may know only an older state of it.
    pub fn check(&self, object: &Object) -> Result<()> {
        let mut cached = self.0.lock();
        let Some(Cached { as_of, own }) = &mut *cached else { return Ok(()) };
        // A rename moves only the second of these times, and any user can set the first.
        let file = &object.metadata;
        let changed = (file.mtime(), file.mtime_nsec()).min((file.ctime(), file.ctime_nsec()));
        let known = (as_of.timestamp(), as_of.timestamp_subsec_nanos().into());
        if changed > known && !own.contains(&file.ino()) {
            return Err(Errno::STALE.into());
        }
        own.insert(file.ino());
        Ok(())
    }

    /// Allows writes to a file that the guest has just made or emptied, and so cannot have cached.
    pub fn trust(&self, object: &Object) {
        self.0.lock().iter_mut().for_each(|cached| _ = cached.own.insert(object.metadata.ino()));
    }
}
