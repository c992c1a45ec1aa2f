//! What the cache keeps, fetches and forgets.

use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::sync::Barrier;
use std::{fs, slice, thread};

use aenv_store::{CHUNK, Mode, OpenError, Store, with_mode};
use proptest::prelude::*;
use proptest::sample::Index;

use crate::rig::{MIB, PAGE, Random, Rig, check, cut, flip, mixed, noise, scan, seeded, touch};

#[derive(Clone, Debug)]
enum Step {
    Read {
        blob: Index,
        at: Index,
        length: usize,
    },
    Add {
        seed: u64,
        length: usize,
    },
    Remove(Index),
    Warm(Index),
    /// A restart, after which the cache's files may have been harmed.
    Crash {
        file: &'static str,
        at: Index,
        harm: u8,
    },
}

fn step() -> impl Strategy<Value = Step> {
    let file = prop::sample::select(&["chunks", "records-1"]);
    prop_oneof![
        8 => (any::<Index>(), any::<Index>(), 1..5 * CHUNK).prop_map(|(blob, at, length)| Step::Read { blob, at, length }),
        2 => (any::<u64>(), 1..MIB).prop_map(|(seed, length)| Step::Add { seed, length }),
        1 => any::<Index>().prop_map(Step::Remove),
        1 => any::<Index>().prop_map(Step::Warm),
        2 => (file, any::<Index>(), 0..3_u8).prop_map(|(file, at, harm)| Step::Crash { file, at, harm }),
    ]
}

fn harm(rig: &Rig, file: &str, at: Index, harm: u8) {
    let path = rig.path("local/cache").join(file);
    let length = fs::metadata(&path).map_or(0, |file| file.len() as usize);
    match harm {
        0 if length > 0 => flip(&path, at.index(length) as u64),
        1 if length > 0 => cut(&path, at.index(length)),
        _ => {}
    }
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn any_history_reads_right_within_the_bound(steps in prop::collection::vec(step(), 0..60)) {
        let mut rig = Rig::new(MIB);
        let first = noise(0, 2 * MIB);
        let mut blobs = vec![(rig.uploaded(&first), first)];
        for step in steps {
            match step {
                Step::Read { blob, at, length } => {
                    let (id, bytes) = blob.get(&blobs);
                    let at = at.index(bytes.len());
                    check(&rig.open_blob(id).unwrap(), bytes, at, length.min(bytes.len() - at));
                }
                Step::Add { seed, length } => {
                    let bytes = mixed(seed, length);
                    blobs.push((rig.uploaded(&bytes), bytes));
                }
                Step::Remove(blob) if blobs.len() > 1 => {
                    rig.remove_all(&[blobs.remove(blob.index(blobs.len())).0]).unwrap();
                }
                Step::Remove(_) => {}
                Step::Warm(blob) => drop(rig.warm(slice::from_ref(&blob.get(&blobs).0))),
                Step::Crash { file, at, harm: how } => {
                    rig = rig.restart_after(|rig| harm(rig, file, at, how));
                }
            }
            prop_assert!(rig.cache_space() <= MIB && rig.usage().unwrap().cache_bytes <= MIB as u64);
        }
        for (id, bytes) in &blobs {
            scan(&rig.open_blob(id).unwrap(), bytes, MIB);
        }
    }
}

#[test]
fn blobs_of_ten_times_the_cache_are_read_in_turn_and_at_once() {
    for cache in [MIB, 4 * MIB] {
        let rig = Rig::new(cache);
        let blobs: Vec<_> = (0..10).map(|seed| noise(seed, cache)).collect();
        let blobs: Vec<_> = blobs
            .iter()
            .map(|bytes| (rig.open_blob(&rig.uploaded(bytes)).unwrap(), bytes))
            .collect();
        blobs.iter().for_each(|(blob, bytes)| scan(blob, bytes, 100_000));
        thread::scope(|scope| {
            for reader in 0..32 {
                let (rig, blobs, mut random) = (&rig, &blobs, Random(reader));
                scope.spawn(move || {
                    for _ in 0..100 {
                        // Half of them fight over a few chunks, which the others keep evicting.
                        let hot = reader % 2 == 0;
                        let (blob, bytes) = &blobs[if hot { 0 } else { random.below(10) }];
                        let at = random.below(if hot { 12 * CHUNK } else { cache - 2 * CHUNK });
                        check(blob, bytes, at, 1 + random.below(2 * CHUNK));
                    }
                    assert!(rig.cache_space() <= cache);
                });
            }
        });
        assert!((cache / 2..=cache).contains(&rig.cache_space()));
    }
}

#[test]
fn neither_a_scan_nor_an_upload_flushes_what_is_hot() {
    let (rig, hot, large) = (Rig::new(4 * MIB), noise(1, 2 * MIB), noise(2, 16 * MIB));
    let ids = [rig.uploaded(&hot), rig.uploaded(&large)];
    let rig = rig.cold();
    let [hot_blob, large_blob] = ids.map(|id| rig.open_blob(&id).unwrap());
    scan(&hot_blob, &hot, PAGE);
    scan(&hot_blob, &hot, PAGE);

    // In small pieces, so that each chunk is touched many times.
    scan(&large_blob, &large, 5000);
    rig.uploaded(&large);
    let misses = rig.usage().unwrap().misses;
    scan(&hot_blob, &hot, PAGE);
    assert_eq!(rig.usage().unwrap().misses, misses);
}

#[test]
fn readers_that_miss_together_fetch_once_and_neighbours_are_one_request() {
    let (rig, bytes) = (Rig::new(16 * MIB), noise(1, 4 * MIB));
    let id = rig.uploaded(&bytes);
    let (rig, start) = (rig.cold(), Barrier::new(16));
    let read = || {
        start.wait();
        check(&rig.open_blob(&id).unwrap(), &bytes, MIB + 1, MIB - 1);
    };
    // Held, as a reader that comes late would otherwise open it anew.
    let _blob = rig.open_blob(&id).unwrap();
    let cost = rig.cost(|| thread::scope(|scope| (0..16).for_each(|_| drop(scope.spawn(read)))));
    assert_eq!(cost, (1, MIB));
}

#[test]
fn only_a_sequential_reader_is_run_ahead_of() {
    let (rig, bytes) = (Rig::new(256 * MIB), noise(1, 24 * MIB));
    let id = rig.uploaded(&bytes);
    let rig = rig.cold();
    let blob = rig.open_blob(&id).unwrap();
    let scattered = || (1..30).for_each(|at| check(&blob, &bytes, at * 11 * CHUNK, PAGE));
    assert_eq!(rig.cost(scattered), (29, 29 * CHUNK));

    let rig = rig.cold();
    let blob = rig.open_blob(&id).unwrap();
    let read =
        || (0..16 * MIB).step_by(CHUNK / 4).for_each(|at| check(&blob, &bytes, at, CHUNK / 4));
    let (requests, fetched) = rig.cost(read);
    assert!(requests < 40 && fetched <= 24 * MIB, "{requests} requests for {fetched} bytes");
}

#[test]
fn it_is_warm_after_a_restart_and_fetches_only_what_was_damaged() {
    let (rig, bytes) = (Rig::new(8 * MIB), noise(1, 2 * MIB));
    let id = rig.uploaded(&bytes);
    let read = |rig: &Rig| rig.cost(|| scan(&rig.open_blob(&id).unwrap(), &bytes, 30_000));
    assert_eq!(read(&rig), (0, 0));
    let rig = rig.restart_after(|_| {});
    assert_eq!(read(&rig), (0, 0));

    // As when a slot's record reached the disk and its bytes did not.
    let mut rig = rig.restart_after(|rig| {
        let chunks = fs::File::options().write(true).open(rig.path("local/cache/chunks")).unwrap();
        chunks.write_all_at(&[0; PAGE], 5 * CHUNK as u64).unwrap();
    });
    assert_eq!(read(&rig), (1, CHUNK));
    assert_eq!(read(&rig), (0, 0));

    rig.cache_size = MIB;
    let rig = rig.restart_after(|_| {});
    assert!(rig.cache_space() <= MIB);
    read(&rig);
    rig.remove_all(&[id]).unwrap();
    assert_eq!(rig.usage().unwrap().cache_bytes, 0);
    assert!(rig.cache_space() < CHUNK);
}

#[test]
fn a_cache_that_cannot_be_written_still_serves_reads() {
    let (rig, bytes) = (Rig::new(8 * MIB), mixed(1, 2 * MIB));
    let id = rig.uploaded(&bytes);
    let rig = rig.cold();
    fs::write(rig.path("local/cache"), "in the way").unwrap();
    scan(&rig.open_blob(&id).unwrap(), &bytes, 50_000);
    assert_eq!(rig.usage().unwrap().cache_bytes, 0);

    fs::remove_file(rig.path("local/cache")).unwrap();
    scan(&rig.open_blob(&id).unwrap(), &bytes, 50_000);
    assert!(rig.usage().unwrap().cache_bytes > 0);
}

#[test]
fn a_reader_that_may_not_wait_is_refused_only_what_is_not_here() {
    let (rig, bytes) = (Rig::new(8 * MIB), noise(1, 2 * MIB));
    let id = rig.uploaded(&bytes);
    let (rig, hasty) = (rig.cold(), Mode { wait: false, keep_cached: false });
    assert!(with_mode(hasty, || rig.open_blob(&id)).is_err());
    let blob = rig.open_blob(&id).unwrap();
    touch(&blob, &bytes, [3]);
    let refused = || {
        touch(&blob, &bytes, [3]);
        for at in [4 * CHUNK - 1, 9 * CHUNK] {
            let error = blob.read_exact_at(&mut [0; 2], at as u64).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::WouldBlock);
        }
    };
    assert_eq!(rig.cost(|| with_mode(hasty, refused)), (0, 0));
    touch(&blob, &bytes, [9]);
}

#[test]
fn a_cache_that_is_too_small_or_in_use_is_refused() {
    let rig = Rig::new(MIB);
    rig.uploaded(b"so that the cache exists");
    let open = |size| Store::open_with(&rig.path("local"), Some(&rig.shared), size);
    assert!(matches!(open(1000), Err(OpenError::CacheSize(1000))));
    assert!(matches!(open(MIB as u64), Err(OpenError::Io { .. })));
}
