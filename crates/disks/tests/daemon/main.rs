//! The daemon, through a real FUSE mount and real ublk devices. These tests need root.
#![cfg(test)]
#![expect(clippy::cast_possible_truncation, reason = "the files here are small")]

mod devices;
mod drives;
mod files;
mod fixture;
mod lab;
mod lifecycle;
mod memory;
mod process;
mod waiting;
