//! Traces, and filling the cache ahead of reads.

use std::{fs, slice};

use aenv_store::{CHUNK, Fault, Store};
use aenv_types::BlobId;

use crate::rig::{MIB, Rig, add, noise, scan, touch};

/// Forty pairs of chunks, with one between them.
fn used() -> impl Iterator<Item = usize> {
    (0..40).flat_map(|pair| [pair * 6, pair * 6 + 2])
}

#[test]
fn a_prefetch_brings_what_a_trace_saw_in_fewer_requests_and_then_costs_none() {
    let (rig, bytes) = (Rig::new(64 * MIB), noise(1, 16 * MIB));
    let ids = [add(&rig, &bytes), add(&rig, &bytes[..MIB]), BlobId::random()];
    let early = rig.open_blob(&ids[0]).unwrap();
    touch(&early, &bytes, [200, 250]);
    let (trace, saved) = (rig.start_trace(&ids).unwrap(), BlobId::random());
    touch(&early, &bytes, used());
    touch(&rig.open_blob(&ids[1]).unwrap(), &bytes, [1]);
    trace.finish(&saved).unwrap();
    assert_eq!(rig.cost(|| rig.prefetch(&saved).unwrap()), (0, 0));
    rig.upload(&[ids[0].clone(), saved.clone()]).and(rig.remove_all(&ids[1..])).unwrap();

    let rig = rig.cold();
    let (requests, fetched) = rig.cost(|| rig.prefetch(&saved).unwrap());
    assert!(requests <= 63 && (80..=103).contains(&(fetched / CHUNK)), "{requests}, {fetched}");
    assert_eq!(rig.cost(|| touch(&rig.open_blob(&ids[0]).unwrap(), &bytes, used())), (0, 0));
    assert_eq!(rig.cost(|| rig.prefetch(&saved).unwrap()), (0, 0));
}

#[test]
fn prefetched_chunks_last_until_they_are_read_in_a_cache_that_is_full_of_hot_ones() {
    let (rig, bytes) = (Rig::new(8 * MIB), noise(1, 8 * MIB));
    let (old, new, saved) = (rig.uploaded(&bytes), rig.uploaded(&bytes), BlobId::random());
    let trace = rig.start_trace(slice::from_ref(&new)).unwrap();
    touch(trace.blobs().next().unwrap(), &bytes, 0..50);
    trace.finish(&saved).unwrap();

    let rig = rig.cold();
    touch(&rig.open_blob(&old).unwrap(), &bytes, (0..128).flat_map(|chunk| [chunk; 2]));
    let new = rig.open_blob(&new).unwrap();
    assert_eq!(rig.cost(|| rig.prefetch(&saved).unwrap()), (1, 50 * CHUNK));
    assert_eq!(rig.cost(|| touch(&new, &bytes, 0..50)), (0, 0));
}

#[test]
fn warming_fetches_whole_blobs_unless_they_cannot_fit() {
    let (rig, bytes) = (Rig::new(8 * MIB), noise(1, 5 * MIB));
    let ids = [rig.uploaded(&bytes), rig.uploaded(&bytes)];
    let rig = rig.cold();
    assert_eq!(rig.warm(&ids).unwrap_err().fault(), Some(Fault::Full));
    assert_eq!(rig.cost(|| rig.warm(&[ids[0].clone(), ids[0].clone()]).unwrap()).0, 2);
    assert_eq!(rig.cost(|| scan(&rig.open_blob(&ids[0]).unwrap(), &bytes, MIB)), (0, 0));

    let rig = rig.cold();
    fs::write(rig.path("local/cache"), "in the way").unwrap();
    assert_eq!(rig.warm(&ids[..1]).unwrap_err().fault(), Some(Fault::Full));
}

#[test]
fn a_trace_is_not_trusted() {
    let (rig, saved) = (Rig::new(8 * MIB), BlobId::random());
    let id = rig.uploaded(&noise(1, MIB));
    let rig = rig.cold();
    let prefetch = |store: &Store, text: &str| {
        store.put(&saved, text.as_bytes()).and_then(|()| store.prefetch(&saved))
    };
    let runs = format!("[9,3],[4,6],[5,7],[1,2],[12,{0}],[{0},{0}]", u64::MAX);
    prefetch(&rig, &format!(r#"{{"chunks-1":[["{id}",[{runs}]]]}}"#)).unwrap();
    assert_eq!(prefetch(&rig, "other").unwrap_err().fault(), Some(Fault::Corrupt));
}
