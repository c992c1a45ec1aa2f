//! A store that is a local directory alone.

use std::fs;
use std::io::Write;

use aenv_store::{CHUNK, Fault, OpenError, Store, StoreError};
use aenv_types::{BlobId, causes};
use tempfile::TempDir;

use crate::rig::{add, fault, flip, noise, scan, touch};

fn store() -> (TempDir, Store, BlobId) {
    let dir = TempDir::new().unwrap();
    let store = Store::open(dir.path()).unwrap();
    (dir, store, BlobId::random())
}

#[test]
fn a_blob_is_there_from_put_until_remove() {
    let (dir, store, id) = store();
    store.put(&id, b"devices").unwrap();
    store.sync(std::slice::from_ref(&id)).unwrap();

    let store = Store::open(dir.path()).unwrap();
    assert_eq!(store.get(&id).unwrap(), b"devices");
    assert_eq!(store.list().unwrap(), std::slice::from_ref(&id));
    assert_eq!(store.size(&id).unwrap(), store.open_blob(&id).unwrap().size());
    assert!(store.contains(&id));

    store.remove(&id).unwrap();
    store.remove(&id).unwrap();
    assert!(!store.contains(&id));
    assert!(matches!(store.get(&id), Err(StoreError::Missing(missing)) if missing == id));
    assert!(matches!(store.sync(&[id]), Err(StoreError::Missing(_))));
}

#[test]
fn every_cut_or_changed_byte_is_an_error_that_names_the_blob() {
    let (dir, store, id) = store();
    store.put(&id, b"devices").unwrap();
    let path = dir.path().join("blobs").join(id.as_str());
    let whole = fs::read(&path).unwrap();
    for at in 0..whole.len() {
        let mut changed = whole.clone();
        changed[at] ^= 1;
        for damaged in [&whole[..at], &changed] {
            fs::write(&path, damaged).unwrap();
            let error = store.get(&id).unwrap_err().to_string();
            assert!(error.contains(&format!("{id} is corrupt")), "{error}");
        }
    }
}

#[test]
fn an_unknown_format_is_refused_and_left_alone() {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("version"), "2\n").unwrap();
    let refused = Store::open(dir.path());
    assert!(matches!(refused, Err(OpenError::Version { found, .. }) if found == "2"));
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
}

#[test]
fn many_can_make_the_same_store_at_once() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("new");
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                let store = Store::open(&path).unwrap();
                store.sweep_staging().unwrap();
                store.put(&BlobId::random(), b"x").unwrap();
            });
        }
    });
    assert_eq!(Store::open(&path).unwrap().list().unwrap().len(), 8);
}

#[test]
fn without_its_directory_the_store_fails_and_loses_nothing() {
    let (dir, store, id) = store();
    let staged = store.stage().unwrap();
    staged.file().write_all(b"layer").unwrap();
    let (blobs, away) = (dir.path().join("blobs"), dir.path().join("away"));

    fs::rename(&blobs, &away).unwrap();
    assert!(causes(&store.commit(&staged, &id).unwrap_err()).contains("blobs: No such file"));
    assert!(matches!(store.put(&id, b"x"), Err(StoreError::Directory { .. })));
    assert!(matches!(store.remove(&id), Err(StoreError::Directory { .. })));
    assert!(store.list().is_err());

    fs::rename(&away, &blobs).unwrap();
    store.commit(&staged, &id).unwrap();
    drop(staged);
    assert_eq!(fs::read(blobs.join(id.as_str())).unwrap(), b"layer");
    assert_eq!(fs::read_dir(dir.path().join("staging")).unwrap().count(), 0);
}

#[test]
fn a_sweep_takes_only_the_files_of_dead_writers() {
    let (dir, store, id) = store();
    let orphan = dir.path().join("staging/orphan");
    fs::write(&orphan, "x").unwrap();
    let live = store.stage().unwrap();
    store.sweep_staging().unwrap();
    assert!(!orphan.exists());
    store.commit(&live, &id).unwrap();
}

#[test]
fn once_synced_a_blob_that_changes_fails_reads_and_verification() {
    let (dir, store, _) = store();
    let ids = [0, 1, 2].map(|seed| add(&store, &noise(seed, 3 * CHUNK + 5)));
    store.sync(&ids).unwrap();
    let path = |id: &BlobId| dir.path().join("blobs").join(id.as_str());
    flip(&path(&ids[0]), 2 * CHUNK as u64);
    fs::File::options().write(true).open(path(&ids[1])).unwrap().set_len(CHUNK as u64).unwrap();

    // Syncing again must not bless the damage.
    store.sync(&ids).unwrap();
    for id in &ids[..2] {
        let error = store.verify(id).unwrap_err();
        assert_eq!((error.fault(), error.blob()), (Some(Fault::Corrupt), Some(id)));
    }
    let damaged = store.open_blob(&ids[0]).unwrap();
    touch(&damaged, &noise(0, 3 * CHUNK), [0, 1, 1]);
    for at in [2 * CHUNK + 9000, 2 * CHUNK - 1] {
        assert_eq!(fault(&damaged, at), Fault::Corrupt);
    }
    assert!(damaged.read_exact_at(&mut vec![0; CHUNK], 2 * CHUNK as u64).is_err());
    assert_eq!(store.open_blob(&ids[1]).unwrap_err().fault(), Some(Fault::Corrupt));
    scan(&store.open_blob(&ids[2]).unwrap(), &noise(2, 3 * CHUNK + 5), 2 * CHUNK + 7);
    store.verify(&ids[2]).unwrap();
    store.remove_all(&ids).unwrap();
    assert_eq!(fs::read_dir(dir.path().join("sums")).unwrap().count(), 0);
    assert!(matches!(store.upload(&ids), Err(StoreError::NotShared)));
}
