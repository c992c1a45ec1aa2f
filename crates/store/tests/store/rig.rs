//! A store with a directory as its shared store.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Deref;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use aenv_store::{Blob, CHUNK, Fault, Location, SharedStore, Store, StoreError};
use aenv_types::BlobId;
use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;

pub const MIB: usize = 1 << 20;
pub const PAGE: usize = 4096;

pub struct Rig {
    store: Store,
    pub shared: SharedStore,
    pub cache_size: usize,
    pub dir: TempDir,
}

impl Rig {
    pub fn new(cache_size: usize) -> Self {
        let dir = TempDir::new().unwrap();
        let shared = SharedStore::new(Location::Directory(dir.path().join("shared")), "me".into());
        Self::with(dir, shared, cache_size)
    }

    pub fn with(dir: TempDir, shared: SharedStore, cache_size: usize) -> Self {
        let store = Store::open_with(&dir.path().join("local"), Some(&shared), cache_size as u64);
        Self { store: store.unwrap(), shared, cache_size, dir }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn object(&self, id: &BlobId) -> PathBuf {
        self.path("shared/packed").join(id.as_str())
    }

    /// Nothing is flushed on closing, so this is also what follows a crash.
    pub fn restart_after(self, meanwhile: impl FnOnce(&Self)) -> Self {
        self.store.close();
        meanwhile(&self);
        Self::with(self.dir, self.shared, self.cache_size)
    }

    pub fn cold(self) -> Self {
        self.restart_after(|rig| drop(fs::remove_dir_all(rig.path("local/cache"))))
    }

    /// Restarts with so little patience that a test can wait for its end.
    pub fn impatient(mut self) -> Self {
        self.shared.patience = Duration::from_millis(600);
        self.restart_after(|_| {})
    }

    pub fn uploaded(&self, bytes: &[u8]) -> BlobId {
        let id = add(self, bytes);
        self.upload(std::slice::from_ref(&id)).unwrap();
        id
    }

    /// The disk space that the cache's files really take.
    pub fn cache_space(&self) -> usize {
        let files = fs::read_dir(self.path("local/cache")).into_iter().flatten();
        files.map(|file| file.unwrap().metadata().unwrap().blocks() as usize * 512).sum()
    }

    /// The requests that `work` makes, and the bytes that they fetch.
    pub fn cost(&self, work: impl FnOnce()) -> (u64, usize) {
        let before = self.usage().unwrap();
        work();
        let after = self.usage().unwrap();
        (after.requests - before.requests, (after.fetched_bytes - before.fetched_bytes) as usize)
    }
}

impl Deref for Rig {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.store
    }
}

pub fn add(store: &Store, bytes: &[u8]) -> BlobId {
    let (staged, id) = (store.stage().unwrap(), BlobId::random());
    staged.file().write_all(bytes).unwrap();
    store.commit(&staged, &id).unwrap();
    id
}

/// Asserts that the blob has these of `all` its bytes.
#[track_caller]
pub fn check(blob: &Blob, all: &[u8], offset: usize, length: usize) {
    let mut bytes = vec![0xEE; length];
    blob.read_exact_at(&mut bytes, offset as u64).unwrap();
    assert!(bytes == all[offset..offset + length], "wrong bytes in {length} at {offset}");
}

#[track_caller]
pub fn scan(blob: &Blob, all: &[u8], step: usize) {
    assert_eq!(blob.size(), all.len() as u64);
    for at in (0..all.len()).step_by(step) {
        check(blob, all, at, step.min(all.len() - at));
    }
}

/// Reads a page of each of these chunks.
#[track_caller]
pub fn touch(blob: &Blob, all: &[u8], chunks: impl IntoIterator<Item = usize>) {
    for chunk in chunks {
        check(blob, all, chunk * CHUNK + PAGE, PAGE);
    }
}

/// The fault of a read that must fail and name its blob.
#[track_caller]
pub fn fault(blob: &Blob, offset: usize) -> Fault {
    let error = blob.read_exact_at(&mut [0; PAGE], offset as u64).unwrap_err();
    assert!(error.to_string().contains(blob.id().as_str()), "{error}");
    StoreError::within(&error).and_then(StoreError::fault).unwrap()
}

pub fn flip(path: &Path, offset: u64) {
    let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[!byte[0]], offset).unwrap();
}

pub fn cut(path: &Path, length: usize) {
    File::options().write(true).open(path).unwrap().set_len(length as u64).unwrap();
}

pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        mixed ^ (mixed >> 27)
    }

    pub fn below(&mut self, end: usize) -> usize {
        (self.next() >> 8) as usize % end
    }
}

/// Bytes that do not compress within a chunk, and differ by seed and by chunk.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut random = Random(seed << 32);
    let pool: Vec<_> = (0..CHUNK / 4).flat_map(|_| random.next().to_le_bytes()).collect();
    let mut bytes = Vec::with_capacity(length + CHUNK);
    while bytes.len() < length {
        bytes.extend_from_slice(&pool[random.below(CHUNK)..][..CHUNK]);
    }
    bytes.truncate(length);
    bytes
}

/// Runs of noise, of zeros, and of bytes that compress.
pub fn mixed(seed: u64, length: usize) -> Vec<u8> {
    let (mut bytes, mut random) = (noise(seed, length), Random(seed));
    for run in bytes.chunks_mut(CHUNK * 5 / 2) {
        if let fill @ 0..2 = random.below(3) {
            run.copy_from_slice(&vec![fill as u8; run.len()]);
        }
    }
    bytes
}

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}
