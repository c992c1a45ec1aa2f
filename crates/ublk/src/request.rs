//! A request from the kernel, and the channel by which its answer gets back to the queue.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use rustix::io::Errno;

use crate::abi::{self, Descriptor, SECTOR};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Read,
    Write,
    /// A discard, or a write of zeros.
    Zero,
}

/// A block request. Any thread may answer it, and dropping it unanswered fails it with `EIO`.
#[derive(Debug)]
pub struct Request {
    pub operation: Operation,
    pub offset: u64,
    pub length: u32,
    channel: Arc<Channel>,
    tag: u16,
    /// The length, or a negated error number.
    result: i32,
}

impl Request {
    pub(crate) fn deliver(
        channel: &Arc<Channel>,
        tag: u16,
        descriptor: Descriptor,
        serve: impl FnOnce(Self),
    ) {
        let operation = match descriptor.operation_and_flags & 0xFF {
            abi::OP_READ => Operation::Read,
            abi::OP_WRITE => Operation::Write,
            abi::OP_DISCARD | abi::OP_WRITE_ZEROES => Operation::Zero,
            _ => return channel.answer(tag, -Errno::OPNOTSUPP.raw_os_error()),
        };
        serve(Self {
            operation,
            offset: descriptor.first_sector * SECTOR,
            length: descriptor.sectors << 9,
            channel: Arc::clone(channel),
            tag,
            result: -Errno::IO.raw_os_error(),
        });
    }

    /// Copies a write's bytes into `buffer`, which must be of its length.
    pub fn take_data(&self, buffer: &mut [u8]) -> io::Result<()> {
        self.channel.file.read_exact_at(buffer, abi::data_offset(self.tag))
    }

    /// Gives a read all of its bytes.
    pub fn give_data(&self, bytes: &[u8]) -> io::Result<()> {
        // Pages that were left unfilled would show the reader what the host last had in them.
        if bytes.len() != self.length as usize {
            return Err(io::Error::other("a read was given a wrong number of bytes"));
        }
        self.channel.file.write_all_at(bytes, abi::data_offset(self.tag))
    }

    pub fn answer(mut self, outcome: Result<(), Errno>) {
        self.result = match outcome {
            Ok(()) => self.length.cast_signed(),
            Err(errno) => -errno.raw_os_error(),
        };
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.channel.answer(self.tag, self.result);
    }
}

/// What a queue shares with its requests.
#[derive(Debug)]
pub(crate) struct Channel {
    /// The character device.
    pub(crate) file: File,
    pub(crate) answers: Mutex<Answers>,
    /// An eventfd that wakes the queue's thread.
    pub(crate) wakeup: OwnedFd,
    pub(crate) ending: AtomicBool,
}

#[derive(Debug, Default)]
pub(crate) struct Answers {
    /// Tags and results that the kernel has not been given yet.
    pub(crate) ready: Vec<(u16, i32)>,
    /// The thread will not look at them again unless it is woken.
    pub(crate) unattended: bool,
}

impl Channel {
    fn answer(&self, tag: u16, result: i32) {
        let mut answers = self.answers.lock();
        answers.ready.push((tag, result));
        if std::mem::take(&mut answers.unattended) {
            self.wake();
        }
    }

    pub(crate) fn wake(&self) {
        // It fails only if the eventfd has been written 2^64 times without a read.
        let _ = rustix::io::write(&self.wakeup, &1_u64.to_ne_bytes());
    }
}
