//! The driver's interface, as far as it is used here.

pub(crate) const SECTOR: u64 = 512;
/// In place of a device's number, it asks the driver to choose one.
pub(crate) const ANY_DEVICE: u32 = u32::MAX;

const fn opcode(direction: u32, number: u32, argument_bytes: u32) -> u32 {
    direction << 30 | argument_bytes << 16 | (b'u' as u32) << 8 | number
}

const READS: u32 = 2;
const UPDATES: u32 = 3;

pub(crate) const DESCRIBE: u32 = opcode(READS, 0x02, 32);
pub(crate) const ADD: u32 = opcode(UPDATES, 0x04, 32);
/// Waits until nobody has the device open.
pub(crate) const DELETE: u32 = opcode(UPDATES, 0x05, 32);
pub(crate) const START: u32 = opcode(UPDATES, 0x06, 32);
pub(crate) const STOP: u32 = opcode(UPDATES, 0x07, 32);
pub(crate) const SET_PARAMETERS: u32 = opcode(UPDATES, 0x08, 32);
pub(crate) const DELETE_AT_ONCE: u32 = opcode(READS, 0x14, 32);
pub(crate) const FETCH: u32 = opcode(UPDATES, 0x20, 16);
pub(crate) const ANSWER_AND_FETCH: u32 = opcode(UPDATES, 0x21, 16);

pub(crate) const FLAG_USER_COPY: u64 = 1 << 7;
pub(crate) const FLAG_NO_PARTITION_SCAN: u64 = 1 << 18;

pub(crate) const OP_READ: u32 = 0;
pub(crate) const OP_WRITE: u32 = 1;
pub(crate) const OP_DISCARD: u32 = 3;
pub(crate) const OP_WRITE_ZEROES: u32 = 5;

/// Where in the character device the data of the first queue's request `tag` is.
pub(crate) fn data_offset(tag: u16) -> u64 {
    0x8000_0000 + (u64::from(tag) << 25)
}

/// `ublksrv_ctrl_cmd`, in the room that a large submission has for it.
pub(crate) fn control_command(device: u32, address: u64, length: u16, value: u64) -> [u8; 80] {
    let no_queue = u16::MAX;
    let mut bytes = [0; 80];
    bytes[0..4].copy_from_slice(&device.to_ne_bytes());
    bytes[4..6].copy_from_slice(&no_queue.to_ne_bytes());
    bytes[6..8].copy_from_slice(&length.to_ne_bytes());
    bytes[8..16].copy_from_slice(&address.to_ne_bytes());
    bytes[16..24].copy_from_slice(&value.to_ne_bytes());
    bytes
}

/// `ublksrv_io_cmd` for the first queue, without a buffer.
pub(crate) fn queue_command(tag: u16, result: i32) -> [u8; 16] {
    let mut bytes = [0; 16];
    bytes[2..4].copy_from_slice(&tag.to_ne_bytes());
    bytes[4..8].copy_from_slice(&result.to_ne_bytes());
    bytes
}

/// `ublksrv_ctrl_dev_info`.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Description {
    pub(crate) queues: u16,
    pub(crate) depth: u16,
    pub(crate) state: [u16; 2],
    pub(crate) largest_request: u32,
    pub(crate) number: u32,
    pub(crate) process: [u32; 2],
    pub(crate) flags: u64,
    /// The driver keeps it for the server, and gives it no meaning.
    pub(crate) owner: u64,
    pub(crate) rest: [u64; 3],
}

/// `ublk_params`, up to the end of its basic and discard parts.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Parameters {
    pub(crate) length: u32,
    pub(crate) parts: u32,
    pub(crate) attributes: u32,
    /// Of the logical, physical, best and least sizes, as powers of two.
    pub(crate) block_shifts: [u8; 4],
    pub(crate) most_sectors: u32,
    pub(crate) chunk_sectors: u32,
    pub(crate) sectors: u64,
    pub(crate) boundary_mask: u64,
    pub(crate) discard_alignment: u32,
    pub(crate) discard_granularity: u32,
    pub(crate) most_discarded_sectors: u32,
    pub(crate) most_zeroed_sectors: u32,
    pub(crate) most_discarded_ranges: u16,
    pub(crate) rest: [u16; 3],
}

pub(crate) const PARAMETERS_BYTES: u32 = 64;
pub(crate) const BASIC_AND_DISCARD: u32 = 0b11;

/// `ublksrv_io_desc`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Descriptor {
    /// The operation is the lowest byte.
    pub(crate) operation_and_flags: u32,
    pub(crate) sectors: u32,
    pub(crate) first_sector: u64,
    buffer: u64,
}

const _: () = assert!(size_of::<Description>() == 64);
const _: () = assert!(size_of::<Parameters>() == PARAMETERS_BYTES as usize);
const _: () = assert!(size_of::<Descriptor>() == 24);
