//! File handles: a volume's id, the host filesystem's own handle, and a signature of that.
//!
//! The filesystem's handle names an inode for as long as it exists, through renames and restarts.
//! It would open anything on the disk, so only those that this volume has signed are opened.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;

use hmac::{Hmac, KeyInit, Mac};
use rustix::io::Errno;
use sha2::Sha256;

use super::{Result, Service};
use crate::Volume;

/// With the 20 bytes of the id and the 4 of the type, these fill the 64 that NFS allows.
const SIGNATURE_BYTES: usize = 16;
const MOST_KERNEL_BYTES: u32 = 24;

/// The kernel's `file_handle`.
#[repr(C)]
struct KernelHandle {
    length: u32,
    kind: i32,
    bytes: [u8; MOST_KERNEL_BYTES as usize],
}

/// An inode of a volume. Its descriptor may be good only for naming it.
pub struct Object<'a> {
    pub volume: &'a Volume,
    pub file: File,
    /// The inode's metadata at the time when it was opened.
    pub metadata: Metadata,
}

impl<'a> Object<'a> {
    pub fn new(volume: &'a Volume, file: File) -> Result<Self> {
        Ok(Self { volume, metadata: file.metadata()?, file })
    }

    pub fn handle(&self) -> Result<Vec<u8>> {
        // The root's needs no inode number, so a mount outlives a copy of the data directory.
        let is_root = self.metadata.ino() == self.volume.root_inode;
        let inode = if is_root { Vec::new() } else { inode_name(&self.file)? };
        let signature = signer(self.volume, &inode).finalize().into_bytes();
        Ok([self.volume.id.as_str().as_bytes(), &signature[..SIGNATURE_BYTES], &inode].concat())
    }
}

impl Service {
    pub fn open(&self, handle: &[u8]) -> Result<Object<'_>> {
        let signed = self.volumes.iter().find_map(|volume| {
            let rest = handle.strip_prefix(volume.id.as_str().as_bytes())?;
            let (signature, inode) = rest.split_at_checked(SIGNATURE_BYTES)?;
            signer(volume, inode).verify_truncated_left(signature).ok()?;
            Some((volume, inode))
        });
        let (volume, inode) = signed.ok_or(Errno::STALE)?;
        let root = &volume.root;
        let file = if inode.is_empty() { root.try_clone()? } else { open_inode(root, inode)? };
        Object::new(volume, file)
    }
}

/// Fails if the filesystem of `dir`, or this process, cannot use handles.
pub(crate) fn check_handles(dir: &File) -> Result<()> {
    open_inode(dir, &inode_name(dir)?).map(drop)
}

fn signer(volume: &Volume, inode: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(&volume.key).expect("HMAC takes a key of any length").chain_update(inode)
}

pub(crate) fn inode_name(file: &File) -> Result<Vec<u8>> {
    let mut handle = KernelHandle { length: MOST_KERNEL_BYTES, kind: 0, bytes: [0; _] };
    let (file, mut mount) = (file.as_raw_fd(), 0);
    // SAFETY: `handle` has the kernel's layout and room for the `length` that it states.
    let status = unsafe {
        let handle = (&raw mut handle).cast();
        libc::name_to_handle_at(file, c"".as_ptr(), handle, &raw mut mount, libc::AT_EMPTY_PATH)
    };
    if status != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok([&handle.kind.to_be_bytes(), &handle.bytes[..handle.length as usize]].concat())
}

pub(crate) fn open_inode(root: &File, inode: &[u8]) -> Result<File> {
    let (kind, bytes) = inode.split_first_chunk().ok_or(Errno::STALE)?;
    let length = u32::try_from(bytes.len()).map_err(|_| Errno::STALE)?;
    let mut handle = KernelHandle { length, kind: i32::from_be_bytes(*kind), bytes: [0; _] };
    handle.bytes.get_mut(..bytes.len()).ok_or(Errno::STALE)?.copy_from_slice(bytes);
    let flags = libc::O_PATH | libc::O_CLOEXEC;
    // SAFETY: `handle` has the kernel's layout and holds the `length` that it states.
    match unsafe { libc::open_by_handle_at(root.as_raw_fd(), (&raw mut handle).cast(), flags) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, and nothing else owns it.
        descriptor => Ok(unsafe { File::from_raw_fd(descriptor) }),
    }
}
