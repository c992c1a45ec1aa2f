//! A tar from a user, as an index in memory and one nameless file of data. It is never unpacked on
//! the host, so no name in it can lead anywhere.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use aenv_store::{Guarded, Scratch};
use aenv_types::build::guest::XATTR_PREFIX;
use aenv_types::build::{MOST_CONTEXT_BYTES, MOST_CONTEXT_FILES};
use aenv_types::storage::NO_ROOM_HINT;
use aenv_types::{Kind, Refusable};
use sha2::{Digest, Sha256};
use tar::{Entry, EntryType, Header};

const MOST_PATH_BYTES: usize = 4096;
/// The most bytes between one file's data and the next. The reader holds them in memory.
const MOST_HEADER_BYTES: u64 = 256 << 10;
/// The most bytes that names, link targets and attributes may take together.
const MOST_INDEX_BYTES: usize = 256 << 20;

pub(super) type Result<T> = std::result::Result<T, ArchiveError>;

#[derive(Debug, thiserror::Error)]
pub enum ArchiveError {
    #[error("it is not a whole, valid tar")]
    Invalid(#[from] io::Error),
    #[error("{0:?} points outside its root")]
    Outside(PathBuf),
    #[error("{0:?} is both a directory and a file or link")]
    NotADirectory(PathBuf),
    #[error("{0:?} is a hard link to nothing before it")]
    Unlinked(PathBuf),
    #[error("its files hold more than {} GiB", MOST_CONTEXT_BYTES >> 30)]
    TooLarge,
    #[error("it has more than {MOST_CONTEXT_FILES} files, or names that are too long")]
    TooMany,
    #[error("`{0}` is not in the context")]
    Missing(String),
    #[error("cannot keep the files on the server's disk")]
    Spool(#[source] io::Error),
    #[error("cannot share the files among the nodes")]
    Share(#[source] aenv_snapshots::Failure),
}

impl Refusable for ArchiveError {
    fn kind(&self) -> Kind {
        match self {
            Self::Share(error) => error.kind(),
            Self::Spool(error) if error.kind() == io::ErrorKind::StorageFull => Kind::Full,
            Self::Spool(_) => Kind::Fault,
            _ => Kind::Invalid,
        }
    }

    fn hint(&self) -> Option<String> {
        match self {
            Self::Share(error) => error.hint(),
            _ => (self.kind() == Kind::Full).then(|| NO_ROOM_HINT.to_owned()),
        }
    }
}

#[derive(Debug)]
pub struct Archive {
    data: File,
    /// The members by path from the root. `None` is a directory that only its contents imply.
    pub(super) members: BTreeMap<PathBuf, Option<Member>>,
}

#[derive(Clone, Debug)]
pub(super) struct Member {
    pub kind: EntryType,
    pub mode: u32,
    pub owner: (u64, u64),
    pub time: u64,
    pub device: (u32, u32),
    pub target: PathBuf,
    pub xattrs: Vec<(String, Vec<u8>)>,
    /// The member's position in the tar. A hard link has that of its target.
    pub number: usize,
    pub offset: u64,
    pub size: u64,
    pub digest: [u8; 32],
}

/// Tells the compression from the first bytes, as Docker does.
pub(super) fn decompressed<'a>(mut packed: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    packed.by_ref().take(6).read_to_end(&mut start)?;
    let packed = BufReader::with_capacity(1 << 16, io::Cursor::new(start.clone()).chain(packed));
    Ok(match start[..] {
        [0x1f, 0x8b, 8, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
        [b'B', b'Z', b'h', _, b'1', b'A'] => Box::new(bzip2::bufread::MultiBzDecoder::new(packed)),
        [0xfd, b'7', b'z', b'X', b'Z', 0] => Box::new(lzma_rust2::XzReader::new(packed, true)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(packed)?),
        _ => Box::new(packed),
    })
}

impl Archive {
    pub(super) fn read(tar: impl Read, scratch: &Scratch) -> Result<Self> {
        let data = scratch.file().map_err(ArchiveError::Spool)?.file;
        let allowance = Cell::new(MOST_HEADER_BYTES);
        let mut tar = tar::Archive::new(Limited(decompressed(tar)?, &allowance));
        let mut index = Indexer {
            members: BTreeMap::from([(PathBuf::new(), None)]),
            out: BufWriter::with_capacity(1 << 18, scratch.reserve.guard(&data)),
            data_bytes: 0,
            index_bytes: 0,
        };
        for (number, entry) in tar.entries()?.enumerate() {
            if number >= MOST_CONTEXT_FILES {
                return Err(ArchiveError::TooMany);
            }
            let mut entry = entry?;
            allowance.set(entry.size());
            index.add(&mut entry, number)?;
            allowance.set(MOST_HEADER_BYTES);
        }
        // A compressed stream ends with its checksum.
        io::copy(&mut tar.into_inner().0.take(16 << 20), &mut io::sink())?;
        index.out.flush().map_err(ArchiveError::Spool)?;
        let members = std::mem::take(&mut index.members);
        drop(index);
        Ok(Self { data, members })
    }

    /// The archive whose one member has all of `data`.
    pub(super) fn of_file(data: File, name: PathBuf, member: Member) -> Self {
        Self { data, members: [(PathBuf::new(), None), (name, Some(member))].into() }
    }

    /// Copies the archive without the ignored members. A directory stays for what is left in it.
    pub fn without(&self, is_ignored: impl Fn(&str) -> bool) -> Result<Self> {
        let mut members = BTreeMap::from([(PathBuf::new(), None)]);
        for path in self.members.keys().skip(1) {
            if !is_ignored(&path.to_string_lossy()) {
                members
                    .extend(path.ancestors().map(|it| (it.to_owned(), self.members[it].clone())));
            }
        }
        Ok(Self { data: self.data.try_clone().map_err(ArchiveError::Spool)?, members })
    }

    pub(super) fn contents(&self, member: &Member) -> impl Read + '_ {
        Slice { file: &self.data, offset: member.offset }.take(member.size)
    }

    /// Whether the member is a tar, which `ADD` would unpack.
    pub(super) fn is_tar(&self, member: &Member) -> bool {
        let mut header = Header::new_old();
        let read = decompressed(self.contents(member));
        if read.and_then(|mut tar| tar.read_exact(header.as_mut_bytes())).is_err() {
            return false;
        }
        let stated = header.cksum().ok();
        header.set_cksum();
        stated == header.cksum().ok()
    }
}

struct Indexer<'a> {
    members: BTreeMap<PathBuf, Option<Member>>,
    out: BufWriter<Guarded<&'a File>>,
    data_bytes: u64,
    index_bytes: usize,
}

impl Indexer<'_> {
    fn add(&mut self, entry: &mut Entry<'_, impl Read>, number: usize) -> Result<()> {
        let path = inside(&entry.path()?)?;
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        let member = match entry.header().entry_type() {
            // `git archive` starts with one.
            EntryType::XGlobalHeader => return Ok(()),
            EntryType::Link => {
                let first = self.members.get(&inside(&target)?).cloned().flatten();
                let first = first.filter(|first| !first.kind.is_dir());
                first.ok_or_else(|| ArchiveError::Unlinked(path.clone()))?
            }
            _ => self.store(entry, target, number)?,
        };
        let is_directory = |had: &Option<Member>| had.as_ref().is_none_or(|had| had.kind.is_dir());
        for directory in path.ancestors().skip(1) {
            match self.members.get(directory) {
                Some(had) if is_directory(had) => break,
                Some(_) => return Err(ArchiveError::NotADirectory(directory.to_owned())),
                None => self.insert(directory.to_owned(), None)?,
            }
        }
        if !member.kind.is_dir() && self.members.get(&path).is_some_and(is_directory) {
            return Err(ArchiveError::NotADirectory(path));
        }
        self.insert(path, Some(member))
    }

    fn insert(&mut self, path: PathBuf, member: Option<Member>) -> Result<()> {
        self.index_bytes += path.as_os_str().len();
        if let Some(Member { target, xattrs, .. }) = &member {
            self.index_bytes += target.as_os_str().len();
            self.index_bytes +=
                xattrs.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>();
        }
        self.members.insert(path, member);
        let fits = self.members.len() <= MOST_CONTEXT_FILES && self.index_bytes <= MOST_INDEX_BYTES;
        fits.then_some(()).ok_or(ArchiveError::TooMany)
    }

    fn store(
        &mut self,
        entry: &mut Entry<'_, impl Read>,
        target: PathBuf,
        number: usize,
    ) -> Result<Member> {
        let (header, offset, size) = (entry.header().clone(), self.data_bytes, entry.size());
        self.data_bytes = offset.saturating_add(size);
        if self.data_bytes > MOST_CONTEXT_BYTES {
            return Err(ArchiveError::TooLarge);
        }
        let records = entry.pax_extensions()?.into_iter().flatten().flatten();
        let xattrs = records.filter_map(|record| {
            let name = record.key().ok().filter(|name| name.starts_with(XATTR_PREFIX))?;
            Some((name.to_owned(), record.value_bytes().to_vec()))
        });
        let xattrs = xattrs.collect();

        let (mut digest, mut left) = (Sha256::new(), size);
        let mut data = BufReader::with_capacity(1 << 16, entry);
        while left > 0 {
            let bytes = data.fill_buf()?;
            if bytes.is_empty() {
                return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
            }
            digest.update(bytes);
            self.out.write_all(bytes).map_err(ArchiveError::Spool)?;
            let count = bytes.len();
            data.consume(count);
            left -= count as u64;
        }
        use EntryType::{Block, Char, Directory, Fifo, Regular, Symlink};
        let kind = match header.entry_type() {
            kind @ (Block | Char | Directory | Fifo | Symlink) => kind,
            _ => Regular,
        };
        let device = |number: io::Result<Option<u32>>| number.ok().flatten().unwrap_or(0);
        Ok(Member {
            kind,
            mode: header.mode()? & 0o7777,
            owner: (header.uid().unwrap_or(0), header.gid().unwrap_or(0)),
            time: header.mtime().unwrap_or(0),
            device: (device(header.device_major()), device(header.device_minor())),
            size: if kind == Regular { size } else { 0 },
            digest: digest.finalize().into(),
            target,
            xattrs,
            number,
            offset,
        })
    }
}

/// Makes a path relative to the archive's root, which a leading `/` also means.
fn inside(path: &Path) -> Result<PathBuf> {
    if path.as_os_str().len() > MOST_PATH_BYTES {
        return Err(ArchiveError::TooMany);
    }
    let part = |part| match part {
        Component::Normal(name) => Some(Ok(name)),
        Component::ParentDir => Some(Err(ArchiveError::Outside(path.to_owned()))),
        _ => None,
    };
    path.components().filter_map(part).collect()
}

/// A reader that fails once it has given the bytes that it was allowed.
struct Limited<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.get() == 0 && !buffer.is_empty() {
            return Err(io::Error::other("a header is too long"));
        }
        let count = self.0.by_ref().take(self.1.get()).read(buffer)?;
        self.1.set(self.1.get() - count as u64);
        Ok(count)
    }
}

struct Slice<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for Slice<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}
