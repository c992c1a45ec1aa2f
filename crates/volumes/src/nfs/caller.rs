//! The guest's user behind a call. The host's kernel applies the usual rules to that user.
//!
//! This keeps a guest's users apart. Its root may claim to be anybody, and owns the whole volume.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{Gid, Mode};
use rustix::thread::UnshareFlags;

use super::Result;
use super::xdr::{GARBAGE, Reader};

pub const AUTH_UNIX: u32 = 1;
const MOST_GROUPS: u32 = 16;
const NOBODY: u32 = 65534;

pub const READ: u32 = 4;
pub const WRITE: u32 = 2;
pub const EXECUTE: u32 = 1;

pub struct Caller {
    uid: u32,
    gid: u32,
    groups: Vec<Gid>,
}

/// While it lives, this thread uses files as the caller, and cannot open a file handle.
pub struct Acting(());

impl Caller {
    pub fn read(message: &mut Reader) -> Result<Self> {
        let (flavor, mut body) = (message.u32()?, Reader(message.bytes()?));
        if flavor != AUTH_UNIX {
            return Ok(Self { uid: NOBODY, gid: NOBODY, groups: Vec::new() });
        }
        let (_stamp, _machine) = (body.u32()?, body.bytes()?);
        let (uid, gid, count) = (body.u32()?, body.u32()?, body.u32()?);
        // The kernel would take -1 to mean "stay root".
        if count > MOST_GROUPS || uid == u32::MAX || gid == u32::MAX {
            return Err(GARBAGE.into());
        }
        let groups = (0..count).map(|_| body.u32().map(Gid::from_raw_unchecked));
        Ok(Self { uid, gid, groups: groups.collect::<Result<_>>()? })
    }

    pub fn act(&self) -> Result<Acting> {
        rustix::thread::set_thread_groups(&self.groups)?;
        set_ids(self.uid, self.gid);
        Ok(Acting(()))
    }

    /// Whether the file's mode gives the caller any of `rights`.
    pub fn may(&self, rights: u32, file: &Metadata) -> bool {
        let granted = if self.uid == 0 {
            READ | WRITE | u32::from(file.is_dir() || file.mode() & 0o111 != 0)
        } else if self.uid == file.uid() {
            file.mode() >> 6
        } else if self.gid == file.gid() || self.groups.iter().any(|g| g.as_raw() == file.gid()) {
            file.mode() >> 3
        } else {
            file.mode()
        };
        granted & rights != 0
    }

    /// The server never sees an `open`, so an owner may go on using a file whatever its mode.
    pub fn may_use(&self, rights: u32, file: &Metadata) -> bool {
        self.uid == file.uid() || self.may(rights, file)
    }
}

impl Drop for Acting {
    fn drop(&mut self) {
        set_ids(0, 0);
    }
}

fn set_ids(uid: u32, gid: u32) {
    // SAFETY: both take a number and change only the calling thread.
    unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
    }
}

/// Clears the umask of this thread alone, because the guest has applied its own.
pub fn clear_umask() -> Result<()> {
    // SAFETY: only unsharing the table of descriptors can break what other threads hold.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }?;
    rustix::process::umask(Mode::empty());
    Ok(())
}
