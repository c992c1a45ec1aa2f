//! The four ways in which GNU tar says where a sparse file's data lies.

use std::io::{self, BufRead, Read};

use super::invalid;
use super::tar::{BLOCK, Reader, Records, decimal, read_block, unsigned};

const MAX_SEGMENTS: usize = 1 << 20;
/// The length of a `u64` in decimal.
const MAX_DIGITS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Segment {
    pub offset: u64,
    pub len: u64,
}

/// A file's size and its segments.
type Map = (u64, Vec<Segment>);

/// Four segments fit in the header, and 21 in each block that continues it.
pub(super) fn from_gnu_header(header: &[u8; BLOCK], input: &mut impl Read) -> io::Result<Map> {
    let mut segments = Vec::new();
    let (mut block, mut table) = (*header, 386..482);
    loop {
        for slot in block[table.clone()].chunks_exact(24).take_while(|slot| slot[0] != 0) {
            segments.push(Segment { offset: unsigned(&slot[..12])?, len: unsigned(&slot[12..])? });
        }
        if block[table.end] == 0 {
            return Ok((unsigned(&header[483..495])?, segments));
        }
        if segments.len() > MAX_SEGMENTS {
            return Err(malformed());
        }
        read_block(input, &mut block)?;
        table = 0..504;
    }
}

pub(super) fn from_pax(
    records: &Records,
    reader: &mut Reader<impl BufRead>,
) -> io::Result<Option<Map>> {
    let Some(size) = records.get("GNU.sparse.realsize").or(records.get("GNU.sparse.size")) else {
        return Ok(None);
    };
    let numbers: Vec<u64> = match (records.get("GNU.sparse.major"), records.get("GNU.sparse.map")) {
        (Some(b"1"), _) => read_leading_map(reader)?,
        (None | Some(b"0"), Some(map)) => {
            map.split(|&byte| byte == b',').map(decimal).collect::<Result<_, _>>()?
        }
        (None | Some(b"0"), None) => (records.0.iter())
            .filter(|(key, _)| key == b"GNU.sparse.offset" || key == b"GNU.sparse.numbytes")
            .map(|(_, value)| decimal(value))
            .collect::<Result<_, _>>()?,
        _ => return Err(malformed()),
    };
    let (pairs, []) = numbers.as_chunks() else { return Err(malformed()) };
    Ok(Some((decimal(size)?, pairs.iter().map(|&[offset, len]| Segment { offset, len }).collect())))
}

/// Format 1.0 starts the data with a count and that many pairs, a number a line, in whole blocks.
fn read_leading_map(reader: &mut Reader<impl BufRead>) -> io::Result<Vec<u64>> {
    let (mut numbers, mut line) = (Vec::new(), Vec::new());
    let is_whole = |numbers: &[u64]| {
        numbers.split_first().is_some_and(|(&count, rest)| rest.len() as u64 / 2 == count)
    };
    while !is_whole(&numbers) {
        reader.copy(BLOCK as u64, |bytes| {
            for &byte in bytes {
                match byte {
                    _ if is_whole(&numbers) => break,
                    _ if line.len() > MAX_DIGITS || numbers.len() > 2 * MAX_SEGMENTS => {
                        return Err(malformed());
                    }
                    b'\n' => numbers.push(decimal(&std::mem::take(&mut line))?),
                    _ => line.push(byte),
                }
            }
            Ok(())
        })?;
    }
    Ok(numbers.split_off(1))
}

/// Segments must be in order, inside the file, and as long in all as the data that is stored.
pub(super) fn check(segments: &[Segment], size: u64, stored: u64) -> io::Result<()> {
    let (mut end, mut total) = (0, 0);
    for segment in segments {
        let next = segment.offset.checked_add(segment.len).filter(|_| segment.offset >= end);
        end = next.filter(|&next| next <= size).ok_or_else(malformed)?;
        total += segment.len;
    }
    if total == stored { Ok(()) } else { Err(malformed()) }
}

fn malformed() -> io::Error {
    invalid("a sparse file's map is malformed")
}
