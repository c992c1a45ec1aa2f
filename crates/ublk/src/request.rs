//! One request of the kernel's.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::io::Errno;

use crate::abi::{self, Descriptor, SECTOR};
use crate::queue::Channel;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Read,
    Write,
    /// A discard, or a write of zeros.
    Zero,
}

/// It may be answered from any thread. Dropping it unanswered fails it with `EIO`.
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
