//! Uploading to a shared store, and what can go wrong with one.

use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, slice, thread};

use aenv_store::{CHUNK, Fault, Location, OpenError, SharedStore, Store, StoreError};
use aenv_types::BlobId;
use rustix::fs::{CWD, FileType, Mode, mknodat};

use crate::rig::{
    MIB, Random, Rig, add, check, cut, fault, flip, mixed, noise, scan, touch, until,
};

fn files(rig: &Rig, dir: &str) -> usize {
    fs::read_dir(rig.path(dir)).unwrap().count()
}

#[test]
fn an_open_blob_moves_to_the_shared_store_unnoticed() {
    let (rig, bytes) = (Rig::new(MIB), noise(1, 20 * MIB + 7));
    let ids = [add(&rig, &bytes)];
    let (blob, done) = (rig.open_blob(&ids[0]).unwrap(), AtomicBool::new(false));
    rig.sync(&ids).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut random = Random(1);
            while !done.load(Ordering::Relaxed) {
                check(&blob, &bytes, random.below(19 * MIB), CHUNK);
                thread::sleep(std::time::Duration::from_millis(1));
            }
        });
        let uploads = [(); 3].map(|()| scope.spawn(|| rig.upload(&ids)));
        let uploads = uploads.map(|upload| upload.join());
        done.store(true, Ordering::Relaxed);
        uploads.into_iter().for_each(|upload| upload.unwrap().unwrap());
    });
    let stored = fs::metadata(rig.object(&ids[0])).unwrap().len();
    assert_eq!(rig.usage().unwrap().uploaded_bytes, stored);
    assert_eq!(
        files(&rig, "local/blobs") + files(&rig, "local/sums") + files(&rig, "shared/drafts"),
        0
    );
    assert_eq!(rig.stamp(&ids[0]).unwrap(), blob.stamp());
    assert!(rig.cost(|| scan(&blob, &bytes, MIB)).1 > 19 * MIB);

    let rig = rig.cold();
    rig.sync(&ids).and(rig.upload(&ids)).and(rig.verify(&ids[0])).unwrap();
    assert_eq!(rig.usage().unwrap().uploaded_bytes, 0);
}

#[test]
fn blobs_are_listed_where_they_are_and_removed_everywhere() {
    let rig = Rig::new(MIB);
    let mut ids = [(); 3].map(|()| BlobId::random());
    ids.sort();
    ids.iter().for_each(|id| rig.put(id, id.as_str().as_bytes()).unwrap());
    rig.upload(&ids[1..2]).and(rig.upload_copy(&ids[2..])).unwrap();
    let places = |rig: &Rig| {
        let listed = rig.list_all().unwrap().into_iter();
        listed
            .map(|blob| (blob.local_bytes.is_some(), blob.stored_bytes.is_some()))
            .collect::<Vec<_>>()
    };
    assert_eq!(places(&rig), [(true, false), (false, true), (true, true)]);

    let rig = rig.cold();
    assert_eq!(rig.cost(|| assert_eq!(rig.get(&ids[1]).unwrap(), ids[1].as_str().as_bytes())).0, 1);
    rig.remove_stored(&ids[2..]).unwrap();
    assert_eq!(places(&rig), [(true, false), (false, true), (true, false)]);
    rig.remove_all(&ids).and(rig.remove_all(&ids)).unwrap();
    assert_eq!(places(&rig), []);
    for outcome in [rig.get(&ids[1]).map(drop), rig.upload(&ids[..1]), rig.sync(&ids[..1])] {
        assert!(matches!(outcome, Err(StoreError::Missing(_))));
    }
}

#[test]
fn a_blob_that_is_removed_during_its_upload_leaves_nothing() {
    let (rig, bytes) = (Rig::new(MIB), noise(1, 30 * MIB));
    let ids = [add(&rig, &bytes)];
    thread::scope(|scope| {
        let upload = scope.spawn(|| rig.upload(&ids));
        until("it is under way", || files(&rig, "shared/drafts") > 0 || upload.is_finished());
        rig.remove_all(&ids).unwrap();
        assert!(matches!(upload.join().unwrap(), Ok(()) | Err(StoreError::Missing(_))));
    });
    assert_eq!(rig.list_all().unwrap(), []);
    assert_eq!((files(&rig, "shared/drafts"), rig.usage().unwrap().cache_bytes), (0, 0));
}

#[test]
fn a_damaged_local_blob_is_not_uploaded() {
    let rig = Rig::new(MIB);
    let ids = [add(&rig, &noise(1, 10 * MIB))];
    rig.sync(&ids).unwrap();
    flip(&rig.path("local/blobs").join(ids[0].as_str()), 9 * MIB as u64);
    assert_eq!(rig.upload(&ids).unwrap_err().fault(), Some(Fault::Corrupt));
    assert_eq!(files(&rig, "shared/packed") + files(&rig, "shared/drafts"), 0);
    assert!(rig.contains(&ids[0]));
}

#[test]
fn a_damaged_cut_or_lost_object_is_an_error_that_names_it() {
    let (rig, bytes) = (Rig::new(8 * MIB), noise(1, 2 * MIB));
    let id = rig.uploaded(&bytes);
    flip(&rig.object(&id), 5 * CHUNK as u64 + 9);
    // The cache has good bytes, which must not hide that the store does not.
    assert_eq!(rig.verify(&id).unwrap_err().fault(), Some(Fault::Corrupt));

    let rig = rig.cold();
    let blob = rig.open_blob(&id).unwrap();
    assert_eq!(fault(&blob, 5 * CHUNK - 1), Fault::Corrupt);
    touch(&blob, &bytes, [4, 6]);
    cut(&rig.object(&id), MIB);
    assert_eq!(fault(&blob, 20 * CHUNK), Fault::Corrupt);
    let truncated = rig.verify(&id).unwrap_err().to_string();
    assert!(truncated.contains(id.as_str()) && truncated.contains("truncated"), "{truncated}");
    fs::remove_file(rig.object(&id)).unwrap();
    assert_eq!(fault(&blob, 20 * CHUNK), Fault::Missing);
}

#[test]
fn a_store_that_is_away_is_unavailable_and_loses_nothing() {
    let (rig, bytes) = (Rig::new(8 * MIB), noise(1, MIB));
    let (stored, local) = (rig.uploaded(&bytes), [add(&rig, &bytes)]);
    let rig = rig.cold();
    touch(&rig.open_blob(&stored).unwrap(), &bytes, [2]);

    // As a mount point is without its filesystem.
    let (shared, away) = (rig.path("shared"), rig.path("away"));
    fs::rename(&shared, &away).and_then(|()| fs::create_dir(&shared)).unwrap();
    let mut rig = rig.impatient();
    let blob = rig.open_blob(&stored).unwrap();
    touch(&blob, &bytes, [2]);
    assert_eq!(fault(&blob, 0), Fault::Unavailable);
    for outcome in
        [rig.upload(&local), rig.list_all().map(drop), rig.remove_all(&[BlobId::random()])]
    {
        assert_eq!(outcome.unwrap_err().fault(), Some(Fault::Unavailable));
    }
    assert!(rig.contains(&local[0]) && files(&rig, "shared") == 0);

    rig.shared.patience *= 100;
    let rig = rig.restart_after(|_| {});
    thread::scope(|scope| {
        scope.spawn(|| scan(&rig.open_blob(&stored).unwrap(), &bytes, MIB));
        until("the read has tried twice", || rig.usage().unwrap().requests > 2);
        fs::rename(&away, &shared).unwrap();
    });
    rig.upload(&local).unwrap();
}

#[test]
fn a_fetch_that_hangs_holds_up_nothing_else_and_ends_when_the_store_closes() {
    let (rig, bytes) = (Rig::new(8 * MIB), noise(1, MIB));
    let ids = [rig.uploaded(&bytes), rig.uploaded(&bytes)];
    let rig = rig.cold();
    let stuck = rig.open_blob(&ids[0]).unwrap();
    touch(&stuck, &bytes, [7]);
    // Opening a FIFO that has no writer never returns.
    fs::remove_file(rig.object(&ids[0])).unwrap();
    mknodat(CWD, rig.object(&ids[0]), FileType::Fifo, Mode::RWXU, 0).unwrap();
    let misses = rig.usage().unwrap().misses;
    thread::scope(|scope| {
        let reader = scope.spawn(|| fault(&stuck, 0));
        until("the read has missed", || rig.usage().unwrap().misses > misses);
        touch(&stuck, &bytes, [7]);
        scan(&rig.open_blob(&ids[1]).unwrap(), &bytes, MIB);
        rig.remove_all(&[rig.uploaded(&bytes)]).unwrap();
        assert!(!reader.is_finished());
        rig.close();
        assert_eq!(reader.join().unwrap(), Fault::Unavailable);
    });
}

#[test]
fn a_table_of_any_length_takes_at_most_two_requests() {
    let (rig, id) = (Rig::new(8 * MIB), BlobId::random());
    let (staged, end) = (rig.stage().unwrap(), mixed(3, MIB));
    std::os::unix::fs::FileExt::write_all_at(staged.file(), &end, 1 << 30).unwrap();
    rig.commit(&staged, &id).and_then(|_| rig.upload(slice::from_ref(&id))).unwrap();
    assert!(fs::metadata(rig.object(&id)).unwrap().len() < 2 * MIB as u64);

    let rig = rig.cold();
    assert_eq!(rig.cost(|| drop(rig.open_blob(&id).unwrap())).0, 2);
    let mut bytes = vec![1; 2 * MIB];
    let read = || rig.open_blob(&id).unwrap().read_exact_at(&mut bytes, 1023 << 20).unwrap();
    assert_eq!(rig.cost(read).0, 1);
    assert!(bytes == [vec![0; MIB], end].concat());
}

#[test]
fn a_shared_store_has_one_owner_and_a_data_directory_one_store() {
    let rig = Rig::new(MIB);
    let open = |local: &str, shared: Option<&str>, owner: &str| {
        let at = |name| SharedStore::new(Location::Directory(rig.path(name)), owner.into());
        Store::open_with(&rig.path(local), shared.map(at).as_ref(), MIB as u64)
    };
    let refused = open("other", Some("shared"), "them").unwrap_err();
    assert!(matches!(refused, OpenError::Owner(_)) && refused.hint().is_some());
    for shared in [None, Some("empty")] {
        assert!(matches!(open("local", shared, "me"), Err(OpenError::Moved { .. })));
    }
    assert!(matches!(open("other", Some("no/parent"), "me"), Err(OpenError::Shared { .. })));

    // Either directory can be lost or moved.
    open("rebuilt", Some("shared"), "me").unwrap();
    fs::rename(rig.path("shared"), rig.path("moved")).unwrap();
    open("local", Some("moved"), "me").unwrap();

    fs::write(rig.path("moved/aenv-store.json"), r#"{"format":2}"#).unwrap();
    let newer = open("other", Some("moved"), "me").unwrap_err().to_string();
    assert!(newer.contains("format `2`"), "{newer}");
}

#[test]
fn a_location_is_a_bucket_or_a_directory() {
    for (text, shown) in
        [("s3://b", "s3://b"), ("s3://b/x/y/", "s3://b/x/y"), ("/mnt/x/", "/mnt/x")]
    {
        assert_eq!(text.parse::<Location>().unwrap().to_string(), shown);
    }
    for text in ["", "s3://", "s3://a b", "s3://../x", "s3://b/../x", "s3://b/x//y", "gs://b"] {
        assert!(text.parse::<Location>().is_err(), "{text}");
    }
}
