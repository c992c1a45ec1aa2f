//! Shared files and recorders, used as the VMMs use them.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::{process, ptr, slice};

use aenv_disks::Export;
use aenv_types::MemoryRegion;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags};

use crate::fixture::{Daemon, PAGE, SIZE, noise, open, open_path, read, until};

const MAPPED: usize = 1024 * PAGE;

/// The start of a file, mapped privately.
struct Mapping(*mut u8);

impl Mapping {
    fn of(export: &Export) -> Self {
        Self::of_file(open(export))
    }

    fn of_file(file: File) -> Self {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let mapped = unsafe {
            rustix::mm::mmap(ptr::null_mut(), MAPPED, access, MapFlags::PRIVATE, file, 0)
        };
        Self(mapped.unwrap().cast())
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: this value alone owns the mapping.
        unsafe { slice::from_raw_parts_mut(self.0, MAPPED) }
    }

    /// How many of the file's pages are in the host's cache.
    fn cached(&self) -> usize {
        let mut pages = [0; MAPPED / PAGE];
        // SAFETY: there is a byte for each page of the mapping.
        assert_eq!(unsafe { nix::libc::mincore(self.0.cast(), MAPPED, pages.as_mut_ptr()) }, 0);
        pages.iter().filter(|&page| page & 1 == 1).count()
    }

    /// The frame of physical memory behind a page.
    fn frame(&mut self, page: usize) -> u64 {
        std::hint::black_box(self.bytes()[page * PAGE]);
        let entry = (self.0 as usize / PAGE + page) as u64 * 8;
        let entry = read(&File::open("/proc/self/pagemap").unwrap(), entry, 8);
        u64::from_le_bytes(entry.try_into().unwrap()) % (1 << 55)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: no borrow of the mapping outlives this value.
        unsafe { rustix::mm::munmap(self.0.cast(), MAPPED) }.unwrap();
    }
}

#[tokio::test]
async fn private_mappings_share_every_page_that_they_have_not_written() {
    let daemon = Daemon::start().await;
    let model = noise(1, MAPPED);
    let layers = daemon.layer(&[], 0, &model).await;
    let first = daemon.disks.shared(&layers, SIZE).await.unwrap();
    let second = daemon.disks.shared(&layers, SIZE).await.unwrap();
    assert_ne!(daemon.disks.shared(&layers, 2 * SIZE).await.unwrap().path(), first.path());

    let mut one = Mapping::of(&first);
    one.bytes()[0] ^= 1;
    assert_ne!(one.frame(1), 0);
    let mut other = Mapping::of(&second);
    assert_ne!(one.frame(0), other.frame(0));
    // The kernel may move a page between the two looks.
    until("both have the same frame", || one.frame(1) == other.frame(1)).await;
    first.release().await.unwrap();
    assert!(other.bytes() == model);
    drop((one, other));
    daemon.stop().await;
}

#[tokio::test]
async fn a_shared_file_and_its_cache_outlast_the_last_user() {
    let daemon = Daemon::start().await;
    let model = noise(1, PAGE);
    let layers = daemon.layer(&[], 0, &model).await;
    let shared = daemon.disks.shared(&layers, SIZE).await.unwrap();
    let path = shared.path().to_owned();
    assert!(read(&open(&shared), 0, PAGE) == model);
    shared.release().await.unwrap();

    let shared = daemon.disks.shared(&layers, SIZE).await.unwrap();
    assert_eq!(shared.path(), path);
    // From here on only the kernel's cache has the bytes.
    open_path(&daemon.scratch.blob(&layers[0])).set_len(0).unwrap();
    assert!(read(&open(&shared), 0, PAGE) == model);
    daemon.stop().await;
}

#[tokio::test]
async fn a_templates_memory_is_cached_once_and_a_resume_leaves_its_layers_warm() {
    let daemon = Daemon::start().await;
    let model = noise(1, MAPPED);
    let template = daemon.layer(&[], 0, &model).await;
    let paused = daemon.layer(&daemon.layer(&[], 0, &model).await, MAPPED as u64, b"own").await;
    let layer = |id| Mapping::of_file(open_path(&daemon.scratch.blob(id)));
    let (of_template, of_paused) = (layer(&template[0]), layer(&paused[0]));
    let mut guests = Vec::new();
    for layers in [&paused, &template] {
        let shared = daemon.disks.shared(layers, SIZE).await.unwrap();
        let mut guest = Mapping::of(&shared);
        assert!(guest.bytes() == model);
        guests.push((guest, shared));
    }

    // A large folio that also has the header may stay.
    let (all, most) = (MAPPED / PAGE, MAPPED / PAGE / 2);
    until("the template's layer has left the cache", || of_template.cached() <= most).await;
    assert_eq!((guests[1].0.cached(), of_paused.cached()), (all, all));
    drop(guests);
    daemon.stop().await;
}

#[tokio::test]
async fn a_shared_file_refuses_writes_and_ignores_holes() {
    let daemon = Daemon::start().await;
    let model = noise(1, MAPPED);
    let shared = daemon.disks.shared(&daemon.layer(&[], 0, &model).await, SIZE).await.unwrap();
    let (file, mut sibling) = (open(&shared), Mapping::of(&shared));
    sibling.bytes()[PAGE] ^= 1;
    fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, SIZE).unwrap();
    sibling.bytes()[PAGE] ^= 1;
    assert!(sibling.bytes() == model);

    assert!(file.set_len(0).is_err());
    assert!(file.write_at(&[1; PAGE], 0).is_err());
    until("the refused bytes leave the cache", || sibling.bytes() == model).await;
    assert!(read(&file, 0, MAPPED) == model);
    drop(sibling);
    daemon.stop().await;
}

#[tokio::test]
async fn a_recorder_takes_firecrackers_diffs_and_stores_only_news() {
    let daemon = Daemon::start().await;
    let mut model = noise(1, MAPPED);
    let base = daemon.layer(&[], 0, &model).await;
    let recorder = daemon.disks.recorder(&base, SIZE).await.unwrap();
    let dump = |model: &[u8]| {
        let mut options = File::options();
        let mut file = options.write(true).create(true).truncate(false).open(recorder.path());
        let file = file.as_mut().unwrap();
        file.set_len(SIZE).unwrap();
        file.seek(SeekFrom::Start(PAGE as u64)).unwrap();
        file.write_all(&model[PAGE..101 * PAGE]).unwrap();
        file.sync_all().unwrap();
    };

    model[PAGE..11 * PAGE].copy_from_slice(&noise(2, 10 * PAGE));
    model[11 * PAGE..101 * PAGE].fill(0);
    dump(&model);
    let first = recorder.seal().await.unwrap();
    assert_eq!(daemon.store.size(&first[1]).unwrap(), (10 + 3) * PAGE as u64);
    dump(&model);
    assert_eq!(recorder.seal().await.unwrap(), first);

    model[5 * PAGE] ^= 1;
    dump(&model);
    let second = recorder.seal().await.unwrap();
    assert_eq!(daemon.store.size(&second[2]).unwrap(), (1 + 3) * PAGE as u64);
    assert!(daemon.read(&second, 0, MAPPED).await == model);
    daemon.stop().await;
}

#[tokio::test]
async fn a_process_is_recorded_generation_after_generation() {
    let daemon = Daemon::start().await;
    let mut layers = daemon.layer(&[], 0, &noise(0, MAPPED)).await;
    let page = PAGE as u64;
    let short = (0..100).map(|run| 3 * run * page..(3 * run + 2) * page);
    let ranges: Vec<_> = short.chain(std::iter::once(400 * page..1000 * page)).collect();
    for generation in 1..5 {
        let shared = daemon.disks.shared(&layers, SIZE).await.unwrap();
        let recorder = daemon.disks.recorder(&layers, SIZE).await.unwrap();
        let mut guest = Mapping::of(&shared);
        for range in &ranges {
            let bytes = &mut guest.bytes()[range.start as usize..range.end as usize];
            bytes.copy_from_slice(&noise(range.start + generation, bytes.len()));
            bytes[generation as usize % 2 * PAGE..][..PAGE].fill(0);
        }
        recorder
            .record_process(process::id(), guest.0 as u64, &ranges, generation as usize)
            .await
            .unwrap();
        layers = recorder.seal().await.unwrap();
        assert!(daemon.read(&layers, 0, MAPPED).await == guest.bytes());

        recorder
            .record_process(process::id(), guest.0 as u64, &ranges, generation as usize)
            .await
            .unwrap();
        assert_eq!(recorder.seal().await.unwrap(), layers);
    }
    daemon.stop().await;
}

#[tokio::test]
async fn what_lies_above_a_mapped_file_is_written_in_zeros_too_and_not_stored_again() {
    let daemon = Daemon::start().await;
    let mut model = noise(0, MAPPED);
    let base = daemon.layer(&[], 0, &model).await;
    let shared = daemon.disks.shared(&base, SIZE).await.unwrap();
    let (pid, mut layers) = (process::id(), base.clone());
    let all = [0..PAGE as u64 * 900, PAGE as u64 * 950..MAPPED as u64];
    for generation in 1..5 {
        let recorder = daemon.disks.recorder(&layers, SIZE).await.unwrap();
        let mut guest = Mapping::of(&shared);
        let whole = MemoryRegion { offset: 0, length: SIZE, address: guest.0 as u64 };
        recorder.overlay_process(pid, vec![whole], base.len()).await.unwrap();
        assert!(guest.bytes() == model, "in generation {generation}");

        model[generation * 100 * PAGE..][..150 * PAGE].fill(0);
        model[generation * 90 * PAGE..][..20 * PAGE]
            .copy_from_slice(&noise(generation as u64, 20 * PAGE));
        guest.bytes().copy_from_slice(&model);
        recorder.record_process(pid, guest.0 as u64, &all, base.len()).await.unwrap();
        layers = recorder.seal().await.unwrap();
        let pages = daemon.store.size(layers.last().unwrap()).unwrap() / PAGE as u64;
        assert!(generation == 1 || pages < 30, "it stored {pages} pages");
        assert_eq!(recorder.bytes_above(base.len()).await.unwrap(), (MAPPED - 50 * PAGE) as u64);
    }
    daemon.stop().await;
}

#[tokio::test]
async fn each_page_is_written_into_the_region_that_maps_it_and_a_gap_is_refused() {
    let daemon = Daemon::start().await;
    let (old, new) = (noise(0, MAPPED), noise(1, MAPPED));
    let base = daemon.layer(&[], 0, &old).await;
    let shared = daemon.disks.shared(&base, SIZE).await.unwrap();
    let recorder = daemon.disks.recorder(&daemon.layer(&base, 0, &new).await, SIZE).await.unwrap();
    let (mut low, mut high, split) = (Mapping::of(&shared), Mapping::of(&shared), 333 * PAGE);
    let offset = split as u64;
    let below = MemoryRegion { offset: 0, length: offset, address: low.0 as u64 };
    let above = MemoryRegion { offset, length: SIZE - offset, address: high.0 as u64 + offset };

    for regions in [vec![], vec![below], vec![above], vec![below, below, above]] {
        let error = recorder.overlay_process(process::id(), regions, 1).await.unwrap_err();
        assert!(error.to_string().contains("exactly once"), "{error}");
    }
    recorder.overlay_process(process::id(), vec![above, below], 1).await.unwrap();

    assert!(low.bytes() == [&new[..split], &old[split..]].concat());
    assert!(high.bytes() == [&old[..split], &new[split..]].concat());
    drop((low, high));
    daemon.stop().await;
}

#[tokio::test]
async fn memory_that_cannot_be_read_is_an_error_and_never_zeros() {
    let daemon = Daemon::start().await;
    let base = daemon.layer(&[], 0, &noise(1, MAPPED)).await;
    let shared = daemon.disks.shared(&base, SIZE).await.unwrap();
    let recorder = daemon.disks.recorder(&base, SIZE).await.unwrap();
    let mut guest = Mapping::of(&shared);
    guest.bytes().fill(1);
    let (pid, address, closed) = (process::id(), guest.0 as u64, guest.0.wrapping_add(PAGE));
    // SAFETY: the page belongs to the mapping, which is not read again.
    unsafe { rustix::mm::mprotect(closed.cast(), PAGE, MprotectFlags::empty()) }.unwrap();

    let faults = [
        (&recorder, pid, 0..16384, format!("at {:#x}: Bad address", closed as u64)),
        (&recorder, u32::MAX >> 1, 0..4096, "No such process".into()),
        (&recorder, pid, 0..100, "not page-aligned".into()),
        (&recorder, pid, 0..2 * SIZE, "within".into()),
        (&shared, pid, 0..4096, "only a recorder".into()),
    ];
    for (export, pid, range, expected) in faults {
        let error = export.record_process(pid, address, &[range], 1).await.unwrap_err().to_string();
        assert!(error.contains(&expected), "{error}");
    }
    assert_eq!(recorder.seal().await.unwrap(), base);
    drop(guest);
    daemon.stop().await;
}
