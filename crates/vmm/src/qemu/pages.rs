//! Which pages of a private mapping a process has written.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use aenv_types::PAGE_SIZE;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_PAGE: u64 = 1 << 61;
const ENTRY_BYTES: u64 = 8;
const BATCH_BYTES: u64 = 64 * 1024;

/// Byte ranges, counted from `address`, whose pages are the process's own and not the file's.
pub(super) fn written(pid: u32, address: u64, length: u64) -> io::Result<Vec<Range<u64>>> {
    let pagemap = File::open(format!("/proc/{pid}/pagemap"))?;
    let mut ranges: Vec<Range<u64>> = Vec::new();
    let mut batch = Vec::new();
    let mut offset = 0;
    while offset < length {
        let bytes = ((length - offset).div_ceil(PAGE_SIZE) * ENTRY_BYTES).min(BATCH_BYTES);
        batch.resize(usize::try_from(bytes).map_err(io::Error::other)?, 0);
        let page = address.checked_add(offset).ok_or(io::ErrorKind::InvalidInput)? / PAGE_SIZE;
        pagemap.read_exact_at(&mut batch, page * ENTRY_BYTES)?;
        for entry in batch.as_chunks().0 {
            if is_written(u64::from_ne_bytes(*entry)) {
                match ranges.last_mut() {
                    Some(last) if last.end == offset => last.end += PAGE_SIZE,
                    _ => ranges.push(offset..offset + PAGE_SIZE),
                }
            }
            offset += PAGE_SIZE;
        }
    }
    Ok(ranges)
}

fn is_written(entry: u64) -> bool {
    entry & SWAPPED != 0 || entry & (PRESENT | FILE_PAGE) == PRESENT
}

#[cfg(test)]
mod tests {
    use rustix::mm::{MapFlags, ProtFlags};

    use super::*;

    #[test]
    fn a_swapped_page_counts_as_written() {
        assert!(is_written(SWAPPED));
    }

    #[test]
    fn only_written_pages_of_a_private_mapping_are_found() {
        const PAGES: usize = 20_000;
        let file = tempfile::tempfile().unwrap();
        file.set_len(PAGES as u64 * PAGE_SIZE).unwrap();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, is never unmapped, and every access lies inside it.
        let base = unsafe {
            let null = std::ptr::null_mut();
            let base = rustix::mm::mmap(null, PAGES * 4096, access, MapFlags::PRIVATE, &file, 0);
            let base = base.unwrap().cast::<u8>();
            base.add(5 * 4096).read_volatile();
            for page in [0, 8191, 8192, PAGES - 1] {
                base.add(page * 4096).write_volatile(1);
            }
            base
        };
        let found = written(std::process::id(), base as u64, PAGES as u64 * PAGE_SIZE).unwrap();
        let pages: Vec<_> = found.iter().map(|r| r.start / PAGE_SIZE..r.end / PAGE_SIZE).collect();
        assert_eq!(pages, [0..1, 8191..8193, 19_999..20_000]);
    }
}
