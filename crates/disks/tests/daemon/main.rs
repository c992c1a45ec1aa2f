//! The daemon, through a real FUSE mount. These tests need root.
#![cfg(test)]
#![expect(clippy::cast_possible_truncation, reason = "the files here are small")]

mod drives;
mod fixture;
mod lifecycle;
mod memory;
