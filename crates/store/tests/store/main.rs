//! The store, on real directories and sockets.
#![cfg(test)]
#![expect(clippy::cast_possible_truncation, reason = "the blobs here are small")]

mod cache;
mod links;
mod local;
mod packed;
mod peers;
mod prefetch;
mod rig;
mod s3;
mod shared;
