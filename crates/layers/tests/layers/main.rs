//! The formats and the disk, through the public interface.
#![cfg(test)]
#![expect(clippy::cast_possible_truncation, reason = "the disks here are small")]

mod disk;
mod formats;
mod model;
mod samples;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use aenv_layers::{Disk, Identity, Layer, ReadAt, Stack};
use proptest::test_runner::{Config, RngSeed};

const UUID: &str = "0a1b2c3d-0000-4000-a000-0123456789ab";

fn identity() -> Identity {
    Identity::new(UUID, None).unwrap()
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Bytes that do not compress, and differ by seed.
fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut state = seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1;
    let mut bytes = Vec::with_capacity(length + 8);
    while bytes.len() < length {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        bytes.extend_from_slice(&state.to_le_bytes());
    }
    bytes.truncate(length);
    bytes
}

fn disk(stack: Stack, size: usize) -> Disk<File> {
    Disk::new(stack, size as u64, tempfile::tempfile).unwrap()
}

fn contents(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}

/// The sealed top's bytes, if it made a layer.
fn seal(disk: &Disk<File>) -> Option<Vec<u8>> {
    let mut blob = None;
    disk.seal(identity(), |file| contents(file).inspect(|bytes| blob = Some(bytes.clone())))
        .unwrap();
    blob
}

fn stack(blobs: &[Vec<u8>]) -> Stack {
    let layers = blobs.iter().map(|blob| Arc::new(Layer::open(blob.clone()).unwrap()));
    layers.fold(Stack::default(), |stack, layer| stack.with(layer))
}

/// The buffer starts dirty, so that a read which skips a part is caught.
fn read(stack: &Stack, offset: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0xEE; length];
    stack.read_at(&mut bytes, offset).unwrap();
    bytes
}

/// A layer whose index can be read, and whose data cannot.
struct IndexOnly(Vec<u8>);

impl ReadAt for IndexOnly {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        if (4096..self.size() - 8192).contains(&offset) {
            return Err(io::Error::other("the data is out of reach"));
        }
        self.0.read_exact_at(buffer, offset)
    }
}
