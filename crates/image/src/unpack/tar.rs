//! A streaming reader of ustar, GNU and PAX archives.
//!
//! The `tar` crate does not serve here: it splits PAX records at newlines, which capabilities
//! and ACLs contain, does not know PAX sparse files, and reads extension headers of any size.

use std::io::{self, BufRead, Read, Write};
use std::ops::Range;

use rustix::fs::{FileType, Timespec};

use super::invalid;
use super::sparse::{self, Segment};

pub(super) const BLOCK: usize = 512;
const MAX_EXTENSION: u64 = 1 << 20;

const NAME: Range<usize> = 0..100;
const MODE: Range<usize> = 100..108;
const UID: Range<usize> = 108..116;
const GID: Range<usize> = 116..124;
const SIZE: Range<usize> = 124..136;
const MTIME: Range<usize> = 136..148;
const CHECKSUM: Range<usize> = 148..156;
const TYPE: usize = 156;
const LINK: Range<usize> = 157..257;
const MAGIC: Range<usize> = 257..263;
const MAJOR: Range<usize> = 329..337;
const MINOR: Range<usize> = 337..345;
const PREFIX: Range<usize> = 345..500;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The segments' bytes follow in the archive, and the rest of the file is holes.
    File {
        size: u64,
        segments: Vec<Segment>,
    },
    Directory,
    HardLink(Vec<u8>),
    Symlink(Vec<u8>),
    Node {
        kind: FileType,
        major: u32,
        minor: u32,
    },
}

#[derive(Debug)]
pub(crate) struct Entry {
    pub path: Vec<u8>,
    pub kind: Kind,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: Timespec,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// PAX records in their order. GNU's long names are kept as the records that mean the same.
#[derive(Default)]
pub(super) struct Records(pub Vec<(Vec<u8>, Vec<u8>)>);

impl Records {
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.0.iter().rfind(|(name, _)| name == key.as_bytes()).map(|(_, value)| &value[..])
    }

    /// Each record is `LENGTH KEY=VALUE\n`, and one without a value says nothing.
    fn parse(&mut self, mut bytes: &[u8]) -> Option<()> {
        while !bytes.is_empty() {
            let space = bytes.iter().position(|&byte| byte == b' ')?;
            let length = usize::try_from(decimal(&bytes[..space]).ok()?).ok()?;
            let record = bytes.get(space + 1..length)?.strip_suffix(b"\n")?;
            let equals = record.iter().position(|&byte| byte == b'=')?;
            if equals + 1 < record.len() {
                self.0.push((record[..equals].to_vec(), record[equals + 1..].to_vec()));
            }
            bytes = &bytes[length..];
        }
        Some(())
    }
}

pub(crate) struct Reader<R> {
    input: R,
    /// What is left of the current entry's data, and the padding after it.
    unread: u64,
    padding: u64,
}

impl<R: BufRead> Reader<R> {
    pub fn new(input: R) -> Self {
        Self { input, unread: 0, padding: 0 }
    }

    pub fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        let mut records = Records::default();
        // Two long names, and a local and a global PAX header, with room to spare.
        for extensions in 0..16 {
            let Some(header) = self.next_header()? else {
                return if extensions == 0 || records.0.is_empty() { Ok(None) } else { Err(cut()) };
            };
            if !b"xgLK".contains(&header[TYPE]) {
                return self.entry(&header, &records).map(Some);
            }
            let size = unsigned(&header[SIZE])?;
            if size > MAX_EXTENSION {
                return Err(invalid("an extension header is larger than 1 MiB"));
            }
            self.begin(size);
            let mut data = Vec::new();
            self.copy(size, |bytes| data.write_all(bytes))?;
            match header[TYPE] {
                b'x' => records.parse(&data).ok_or_else(|| invalid("a PAX record is malformed"))?,
                b'L' => records.0.push((b"path".to_vec(), text(&data).to_vec())),
                b'K' => records.0.push((b"linkpath".to_vec(), text(&data).to_vec())),
                // Runtimes pass over global headers.
                _ => {}
            }
        }
        Err(invalid("an entry has too many extension headers"))
    }

    /// Hands the next `len` bytes of the current entry to `sink`, straight from the input.
    pub fn copy(
        &mut self,
        mut len: u64,
        mut sink: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.unread = self.unread.checked_sub(len).ok_or_else(cut)?;
        while len > 0 {
            let buffer = self.input.fill_buf()?;
            let count = buffer.len().min(usize::try_from(len).unwrap_or(usize::MAX));
            if count == 0 {
                return Err(cut());
            }
            sink(&buffer[..count])?;
            self.input.consume(count);
            len -= count as u64;
        }
        Ok(())
    }

    /// Reads what follows the archive's end, which counts towards its digest.
    pub fn drain(mut self) -> io::Result<()> {
        io::copy(&mut self.input, &mut io::sink()).map(drop)
    }

    fn begin(&mut self, size: u64) {
        self.unread = size;
        self.padding = size.wrapping_neg() % BLOCK as u64;
    }

    /// Some builders end an archive right after the last file's data.
    fn next_header(&mut self) -> io::Result<Option<[u8; BLOCK]>> {
        self.copy(self.unread, |_| Ok(()))?;
        let mut header = [0; BLOCK];
        while self.padding > 0 {
            let read = (&mut self.input).take(self.padding).read(&mut header)?;
            self.padding = if read == 0 { 0 } else { self.padding - read as u64 };
        }
        for blanks in 0..2 {
            if self.input.fill_buf()?.is_empty() {
                break;
            }
            read_block(&mut self.input, &mut header)?;
            if header != [0; BLOCK] {
                let valid = blanks == 0 && has_valid_checksum(&header);
                return if valid { Ok(Some(header)) } else { Err(invalid("a header is damaged")) };
            }
        }
        Ok(None)
    }

    fn entry(&mut self, header: &[u8; BLOCK], records: &Records) -> io::Result<Entry> {
        let field = |key, range: Range<usize>| {
            records.get(key).map_or_else(|| unsigned(&header[range]), decimal)
        };
        let narrow = |value: u64| {
            let value = u32::try_from(value).ok().filter(|&value| value != u32::MAX);
            value.ok_or_else(|| invalid("an owner, a mode or a device number is out of range"))
        };
        let path = match records.get("GNU.sparse.name").or(records.get("path")) {
            Some(path) => path.to_vec(),
            None if &header[MAGIC] == b"ustar\0" && header[PREFIX.start] != 0 => {
                [text(&header[PREFIX]), text(&header[NAME])].join(&b'/')
            }
            None => text(&header[NAME]).to_vec(),
        };
        let link = || records.get("linkpath").unwrap_or(text(&header[LINK])).to_vec();
        let node = |kind| {
            let (major, minor) = (unsigned(&header[MAJOR])?, unsigned(&header[MINOR])?);
            io::Result::Ok(Kind::Node { kind, major: narrow(major)?, minor: narrow(minor)? })
        };
        let kind = match header[TYPE] {
            0 if path.ends_with(b"/") => Kind::Directory,
            0 | b'0' | b'7' | b'S' => self.file(header, records, field("size", SIZE)?)?,
            b'1' => Kind::HardLink(link()),
            b'2' => Kind::Symlink(link()),
            b'3' => node(FileType::CharacterDevice)?,
            b'4' => node(FileType::BlockDevice)?,
            b'5' => Kind::Directory,
            b'6' => Kind::Node { kind: FileType::Fifo, major: 0, minor: 0 },
            other => {
                return Err(invalid(&format!("`{}` is no entry type", other.escape_ascii())));
            }
        };
        let mtime = match records.get("mtime") {
            Some(time) => timestamp(time).ok_or_else(|| invalid("a time is malformed"))?,
            None => Timespec { tv_sec: number(&header[MTIME])?, tv_nsec: 0 },
        };
        let xattrs = records.0.iter().filter_map(|(key, value)| {
            Some((key.strip_prefix(b"SCHILY.xattr.")?.to_vec(), value.clone()))
        });
        Ok(Entry {
            path,
            kind,
            mode: narrow(unsigned(&header[MODE])? & 0o7777)?,
            uid: narrow(field("uid", UID)?)?,
            gid: narrow(field("gid", GID)?)?,
            mtime,
            xattrs: xattrs.collect(),
        })
    }

    fn file(&mut self, header: &[u8; BLOCK], records: &Records, stored: u64) -> io::Result<Kind> {
        self.begin(stored);
        let map = if header[TYPE] == b'S' {
            Some(sparse::from_gnu_header(header, &mut self.input)?)
        } else {
            sparse::from_pax(records, self)?
        };
        let whole = || (stored, vec![Segment { offset: 0, len: stored }]);
        let (size, segments) = map.unwrap_or_else(whole);
        sparse::check(&segments, size, self.unread)?;
        Ok(Kind::File { size, segments })
    }
}

pub(super) fn read_block(input: &mut impl Read, block: &mut [u8; BLOCK]) -> io::Result<()> {
    let ended = |error: &io::Error| error.kind() == io::ErrorKind::UnexpectedEof;
    input.read_exact(block).map_err(|error| if ended(&error) { cut() } else { error })
}

fn cut() -> io::Error {
    invalid("the layer is cut short")
}

/// Old archivers summed signed bytes.
fn has_valid_checksum(header: &[u8; BLOCK]) -> bool {
    let sum = |value: fn(u8) -> i64| {
        let total = |bytes: &[u8]| bytes.iter().map(|&byte| value(byte)).sum::<i64>();
        total(header) - total(&header[CHECKSUM]) + total(b"        ")
    };
    number(&header[CHECKSUM])
        .is_ok_and(|stored| stored == sum(i64::from) || stored == sum(|b| b.cast_signed().into()))
}

fn text(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or(field)
}

/// Octal text, or after a set top bit, two's complement in base 256.
fn number(field: &[u8]) -> io::Result<i64> {
    let value = match field {
        [first @ 0x80..=0xff, rest @ ..] => {
            let top = i64::from((first << 1).cast_signed() >> 1);
            rest.iter()
                .try_fold(top, |value, &byte| Some(value.checked_mul(256)? | i64::from(byte)))
        }
        _ => text(field).trim_ascii().iter().try_fold(0, |value: i64, &digit| {
            matches!(digit, b'0'..=b'7').then(|| value * 8 + i64::from(digit - b'0'))
        }),
    };
    value.ok_or_else(|| invalid("a number is malformed"))
}

pub(super) fn unsigned(field: &[u8]) -> io::Result<u64> {
    u64::try_from(number(field)?).map_err(|_| invalid("a number is negative"))
}

pub(super) fn decimal(digits: &[u8]) -> io::Result<u64> {
    let value = str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok());
    value.ok_or_else(|| invalid("a number is malformed"))
}

fn timestamp(value: &[u8]) -> Option<Timespec> {
    let value = str::from_utf8(value).ok()?;
    let (seconds, fraction) = value.split_once('.').unwrap_or((value, ""));
    let tv_sec: i64 = seconds.parse().ok()?;
    let tv_nsec = format!("{fraction:0<9}")
        .chars()
        .take(9)
        .try_fold(0, |nanos, digit| Some(nanos * 10 + i64::from(digit.to_digit(10)?)))?;
    if value.starts_with('-') && tv_nsec > 0 {
        return Some(Timespec { tv_sec: tv_sec.checked_sub(1)?, tv_nsec: 1_000_000_000 - tv_nsec });
    }
    Some(Timespec { tv_sec, tv_nsec })
}

#[cfg(test)]
mod tests;
