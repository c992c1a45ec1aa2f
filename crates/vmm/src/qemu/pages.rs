//! Which pages of a private mapping a process has written.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use aenv_types::PAGE_SIZE;
use rustix::ioctl::opcode;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_PAGE: u64 = 1 << 61;
const ENTRY_BYTES: u64 = 8;
const BATCH_BYTES: u64 = 64 * 1024;

/// Byte ranges, counted from `address`, whose pages are the process's own and not the file's.
pub(super) fn written(pid: u32, address: u64, length: u64) -> io::Result<Vec<Range<u64>>> {
    let pagemap = File::open(format!("/proc/{pid}/pagemap"))?;
    match scan(&pagemap, address, length) {
        Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => read(&pagemap, address, length),
        scanned => scanned,
    }
}

/// The kernel's `pm_scan_arg`.
#[repr(C)]
#[derive(Default)]
struct Scan {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    regions: u64,
    region_count: u64,
    most_pages: u64,
    inverted: u64,
    all_of: u64,
    any_of: u64,
    returned: u64,
}

/// Uses `PAGEMAP_SCAN` (Linux 6.7), which skips unmapped pages, so it costs what the guest touched.
fn scan(pagemap: &File, address: u64, length: u64) -> io::Result<Vec<Range<u64>>> {
    const PAGEMAP_SCAN: libc::Ioctl = opcode::read_write::<Scan>(b'f', 16) as libc::Ioctl;
    const IS_FILE: u64 = 1 << 2;
    const IS_PRESENT_OR_SWAPPED: u64 = 1 << 3 | 1 << 4;
    // Each is a start, an end and its categories.
    let mut regions = vec![[0_u64; 3]; 2048];
    let mut scan = Scan {
        size: size_of::<Scan>() as u64,
        start: address,
        end: address.checked_add(length).ok_or(io::ErrorKind::InvalidInput)?,
        regions: regions.as_mut_ptr() as u64,
        region_count: regions.len() as u64,
        inverted: IS_FILE,
        all_of: IS_FILE,
        any_of: IS_PRESENT_OR_SWAPPED,
        returned: IS_PRESENT_OR_SWAPPED,
        ..Scan::default()
    };
    let mut ranges: Vec<Range<u64>> = Vec::new();
    while scan.start < scan.end {
        // SAFETY: the kernel writes to `scan`, and to no more regions than it is told there are.
        let found = unsafe { libc::ioctl(pagemap.as_raw_fd(), PAGEMAP_SCAN, &raw mut scan) };
        let found = usize::try_from(found).map_err(|_| io::Error::last_os_error())?;
        for [start, end, _] in &regions[..found] {
            // The kernel can report an end of its walk that lies before regions that it has given.
            match ranges.last_mut() {
                Some(last) if last.end >= start - address => last.end = last.end.max(end - address),
                _ => ranges.push(start - address..end - address),
            }
        }
        scan.start = scan.walk_end.max(ranges.last().map_or(0, |last| last.end + address));
    }
    Ok(ranges)
}

fn read(pagemap: &File, address: u64, length: u64) -> io::Result<Vec<Range<u64>>> {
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
            for page in [0, 8191, 8192, PAGES - 1].into_iter().chain((9000..19_000).step_by(2)) {
                base.add(page * 4096).write_volatile(1);
            }
            base
        };
        let length = PAGES as u64 * PAGE_SIZE;
        let found = written(std::process::id(), base as u64, length).unwrap();
        assert_eq!(
            found,
            read(&File::open("/proc/self/pagemap").unwrap(), base as u64, length).unwrap()
        );
        let pages: Vec<_> = found.iter().map(|r| r.start / PAGE_SIZE..r.end / PAGE_SIZE).collect();
        let many = (9000..19_000).step_by(2).map(|page| page..page + 1);
        let last = std::iter::once(19_999..20_000);
        assert_eq!(pages, Vec::from_iter([0..1, 8191..8193].into_iter().chain(many).chain(last)));
    }
}
