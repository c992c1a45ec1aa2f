//! A `Diff` save's memory file on the jail's tmpfs, from which the disk daemon takes the pages.
//!
//! Firecracker makes one write for each range of changed pages. A write to a tmpfs costs a fraction
//! of one through FUSE, and the file's holes then say which pages have not changed.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use aenv_types::{MIB, PAGE_SIZE};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags};

/// Creates the file for Firecracker to write, or returns `None` if its holes cannot be trusted.
///
/// A tmpfs with huge pages would show the unchanged pages around a changed one as written, with
/// zeros. Such a file reports a huge page as its block size once it is large enough to hold one.
pub(super) fn create(path: &Path) -> io::Result<Option<File>> {
    // The VMM can write in this directory, so nothing that is there already may be opened.
    let _ = fs::remove_file(path);
    let file = File::create_new(path)?;
    file.set_permissions(fs::Permissions::from_mode(0o666))?;
    file.set_len(128 * MIB)?;
    Ok((file.metadata()?.blksize() == PAGE_SIZE).then_some(file))
}

/// Changed pages that are mapped in this process. Dropping this frees them.
#[derive(Debug)]
pub struct Dump {
    /// Where the file is mapped. Only other processes read it, through the kernel, so a VMM that
    /// truncates the file causes an error there and no signal here.
    pub address: u64,
    /// The byte offsets of the pages.
    pub ranges: Vec<Range<u64>>,
    length: usize,
    /// While this file exists, the next save writes all of the memory.
    in_doubt: PathBuf,
}

impl Dump {
    /// Blocks while it finds the pages that have been written to `file`.
    pub(super) fn of(file: &File, in_doubt: PathBuf) -> io::Result<Self> {
        let mut ranges: Vec<Range<u64>> = Vec::new();
        loop {
            match seek(file, SeekFrom::Data(ranges.last().map_or(0, |last| last.end))) {
                Ok(start) => ranges.push(start..seek(file, SeekFrom::Hole(start))?.max(start + 1)),
                Err(Errno::NXIO) => break,
                Err(error) => return Err(error.into()),
            }
        }
        let length = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
        let null = std::ptr::null_mut();
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let mapped =
            unsafe { rustix::mm::mmap(null, length, ProtFlags::READ, MapFlags::SHARED, file, 0) };
        Ok(Self { address: mapped? as u64, ranges, length, in_doubt })
    }

    /// Notes that the pages are stored, so that the next save need not write them again.
    pub fn stored(&self) -> io::Result<()> {
        fs::remove_file(&self.in_doubt)
    }
}

impl Drop for Dump {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own, and nothing in this process refers to it.
        let _ = unsafe { rustix::mm::munmap(self.address as *mut _, self.length) };
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::Jails;

    #[test]
    fn exactly_the_written_pages_are_found_those_of_zeros_too() {
        let dir = tempfile::tempdir().unwrap();
        let _jails = Jails::mount(dir.path()).unwrap();
        let file = create(&dir.path().join("dump")).unwrap().unwrap();
        let written = [0..4096, 8192..20_480, 3 * MIB..7 * MIB + 4096, 128 * MIB - 4096..128 * MIB];
        for (range, byte) in written.iter().zip([1, 0, 2, 3]) {
            let length = usize::try_from(range.end - range.start).unwrap();
            file.write_all_at(&vec![byte; length], range.start).unwrap();
        }

        let dump = Dump::of(&file, PathBuf::new()).unwrap();

        assert_eq!(dump.ranges, written);
        let (memory, mut page) = (File::open("/proc/self/mem").unwrap(), [0; 4096]);
        memory.read_exact_at(&mut page, dump.address + 7 * MIB).unwrap();
        assert_eq!(page, [2; 4096]);
    }

    #[test]
    fn a_tmpfs_with_huge_pages_is_not_used() {
        let dir = tempfile::tempdir().unwrap();
        let flags = rustix::mount::MountFlags::empty();
        rustix::mount::mount("huge", dir.path(), "tmpfs", flags, c"huge=within_size").unwrap();
        let is_used = create(&dir.path().join("dump")).map(|file| file.is_some());
        rustix::mount::unmount(dir.path(), rustix::mount::UnmountFlags::DETACH).unwrap();
        assert!(!is_used.unwrap());
    }
}
