//! Stores gVisor's checkpoints so that each takes only the room of what is new.
//!
//! gVisor writes all of a guest every time, as three streams, and a page moves within its stream
//! whenever one before it comes or goes. So the memory's file is a pool of slots, a page each. A
//! page that the last checkpoint had keeps its slot, and any other gets one that the last
//! checkpoint did not use. Only those are written, and so only those make the new layer.
//!
//! A stream is then a list of runs of slots. The three lists are stored in the pool too, and
//! the [`Stream`] that holds them is the snapshot's device state.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

use super::sentry::memory_file;

const PAGE: usize = 4096;
/// Small enough to stay in the processor's cache from being read to being written.
const CHUNK: usize = 256 << 10;
const MOST_STREAM_BYTES: u64 = 1 << 39;
/// The limit for the streams that are loaded into the host's memory.
const MOST_SMALL_BYTES: u64 = 2 << 30;

/// The kernel's state, the layout of its pages, and the pages.
pub(super) type Streams = [File; 3];

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Stream {
    bytes: u64,
    /// The first slot of each run, and its length.
    runs: Vec<(u32, u32)>,
}

/// The slots of one checkpoint, by the hashes of their pages. It is never stored.
#[derive(Debug, Default)]
pub(super) struct Slots(HashMap<u128, u32>);

/// No guest knows the seed, so none can make two pages collide.
fn hash(page: &[u8]) -> u128 {
    static SEED: LazyLock<u64> = LazyLock::new(|| u64::from_ne_bytes(aenv_types::random_bytes()));
    XxHash3_128::oneshot_with_seed(*SEED, page)
}

fn offset(slot: u32) -> u64 {
    u64::from(slot) * PAGE as u64
}

fn too_large() -> io::Error {
    io::Error::other("the checkpoint is too large")
}

pub(super) fn pipe() -> io::Result<(PipeReader, PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    rustix::pipe::fcntl_setpipe_size(&writer, 1 << 20)?;
    Ok((reader, writer))
}

/// Writes a checkpoint into `pool`, which has the `earlier` one. A failure leaves that whole.
/// `small` is called once `pages` has ended.
pub(super) fn store(
    pages: impl Read,
    small: impl FnOnce() -> io::Result<[Vec<u8>; 2]>,
    pool: &File,
    earlier: &Slots,
) -> io::Result<(Stream, Slots)> {
    let mut used = Vec::from_iter(earlier.0.values().copied());
    used.sort_unstable();
    let free = (0..).filter(|slot| used.binary_search(slot).is_err());
    let mut writer =
        Writer { pool, earlier, free, slots: Slots(HashMap::with_capacity(earlier.0.len())) };
    let pages = writer.add(pages, MOST_STREAM_BYTES)?;
    let [state, layout] = small()?.map(|bytes| writer.add(&bytes[..], MOST_SMALL_BYTES));
    let lists = serde_json::to_vec(&[state?, layout?, pages])?;
    Ok((writer.add(&lists[..], MOST_SMALL_BYTES)?, writer.slots))
}

/// Reads the kernel's state, which it mends, and the layout.
pub(super) fn read_small(files: &[File; 2]) -> io::Result<[Vec<u8>; 2]> {
    let [state, layout] = files.each_ref().map(|file| {
        let length = Some(file.metadata()?.len()).filter(|length| *length <= MOST_SMALL_BYTES);
        let mut bytes = vec![0; length.and_then(|it| it.try_into().ok()).ok_or_else(too_large)?];
        file.read_exact_at(&mut bytes, 0).map(|()| bytes)
    });
    let state = super::state::mend(&state?);
    Ok([
        state.ok_or_else(|| io::Error::other("the kernel's state has an unknown format"))?,
        layout?,
    ])
}

struct Writer<'a, F> {
    pool: &'a File,
    earlier: &'a Slots,
    free: F,
    slots: Slots,
}

impl<F: Iterator<Item = u32>> Writer<'_, F> {
    fn add(&mut self, mut input: impl Read, most: u64) -> io::Result<Stream> {
        let (mut stream, mut chunk) = (Stream::default(), Vec::with_capacity(CHUNK));
        while input.by_ref().take(CHUNK as u64).read_to_end(&mut chunk)? > 0 {
            stream.bytes = Some(stream.bytes + chunk.len() as u64)
                .filter(|it| *it <= most)
                .ok_or_else(too_large)?;
            chunk.resize(chunk.len().next_multiple_of(PAGE), 0);
            // The new pages, as their place in the chunk and their slot.
            let mut new = Vec::new();
            for (at, page) in chunk.chunks(PAGE).enumerate() {
                let hash = hash(page);
                let known = self.earlier.0.get(&hash).or_else(|| self.slots.0.get(&hash)).copied();
                let slot = known.or_else(|| self.free.next()).ok_or_else(too_large)?;
                new.extend(known.is_none().then_some((at, slot)));
                self.slots.0.insert(hash, slot);
                match stream.runs.last_mut() {
                    Some((first, count)) if *first + *count == slot => *count += 1,
                    _ => stream.runs.push((slot, 1)),
                }
            }
            for run in new.chunk_by(|a, b| (a.0 + 1, a.1 + 1) == *b) {
                self.pool.write_all_at(
                    &chunk[run[0].0 * PAGE..][..run.len() * PAGE],
                    offset(run[0].1),
                )?;
            }
            chunk.clear();
        }
        Ok(stream)
    }
}

/// Puts a checkpoint together again. Its pages go to a file with no name in `scratch`.
pub(super) fn load(index: &Stream, pool: &File, scratch: &Path) -> io::Result<(Streams, Slots)> {
    let (mut slots, mut lists) = (Slots::default(), Vec::new());
    copy(index, MOST_SMALL_BYTES, pool, &mut slots, &mut lists)?;
    let streams: [Stream; 3] = serde_json::from_slice(&lists)?;
    let mut files = [memory_file()?, memory_file()?, tempfile::tempfile_in(scratch)?];
    // gVisor then copies the guest's files from there to a file of its own.
    let space = rustix::fs::fstatvfs(&files[2])?;
    if streams[2].bytes > space.f_bavail * space.f_frsize / 2 {
        return Err(io::ErrorKind::StorageFull.into());
    }
    let limits = [MOST_SMALL_BYTES, MOST_SMALL_BYTES, MOST_STREAM_BYTES];
    for ((stream, most), file) in streams.iter().zip(limits).zip(&mut files) {
        copy(stream, most, pool, &mut slots, file)?;
        file.rewind()?;
    }
    Ok((files, slots))
}

fn copy(
    stream: &Stream,
    most: u64,
    pool: &File,
    slots: &mut Slots,
    to: &mut impl Write,
) -> io::Result<()> {
    let pages: u64 = stream.runs.iter().map(|(_, count)| u64::from(*count)).sum();
    if stream.bytes > most || pages != stream.bytes.div_ceil(PAGE as u64) {
        return Err(io::Error::other("the checkpoint's index is damaged"));
    }
    let (mut buffer, mut left) =
        (vec![0; CHUNK], usize::try_from(stream.bytes).map_err(io::Error::other)?);
    for &(first, count) in &stream.runs {
        let end = first.checked_add(count).ok_or_else(too_large)?;
        for start in (first..end).step_by(CHUNK / PAGE) {
            let chunk = &mut buffer[..CHUNK.min((end - start) as usize * PAGE)];
            pool.read_exact_at(chunk, offset(start))?;
            slots.0.extend(chunk.chunks(PAGE).map(hash).zip(start..));
            let wanted = chunk.len().min(left);
            to.write_all(&chunk[..wanted])?;
            left -= wanted;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pages(numbers: impl IntoIterator<Item = u32>) -> Vec<u8> {
        numbers.into_iter().flat_map(|number| number.to_le_bytes().repeat(PAGE / 4)).collect()
    }

    fn small(state: &[u8]) -> impl FnOnce() -> io::Result<[Vec<u8>; 2]> {
        || Ok([state.to_vec(), Vec::new()])
    }

    fn loaded(index: &Stream, pool: &File) -> ([Vec<u8>; 3], Slots) {
        let (files, slots) = load(index, pool, &std::env::temp_dir()).unwrap();
        (files.map(|file| io::BufReader::new(file).bytes().map(Result::unwrap).collect()), slots)
    }

    #[test]
    fn pages_that_have_only_moved_are_not_written_again_and_the_earlier_checkpoint_stays_whole() {
        let (pool, first) = (memory_file().unwrap(), pages(1..=200));
        let (old, _) = store(&first[..], small(b"state"), &pool, &Slots::default()).unwrap();
        let (size, slots) = (pool.metadata().unwrap().len(), loaded(&old, &pool).1);

        let second = pages([900, 7, 7].into_iter().chain(100..=200).chain(1..50));
        let (new, _) = store(&second[..], small(b"later"), &pool, &slots).unwrap();

        // The new page, the state and the lists.
        assert_eq!(pool.metadata().unwrap().len(), size + offset(3));
        assert!(loaded(&new, &pool).0 == [b"later".to_vec(), Vec::new(), second]);
        assert!(loaded(&old, &pool).0 == [b"state".to_vec(), Vec::new(), first]);
    }

    #[test]
    fn the_slots_of_a_checkpoint_before_the_last_are_used_again() {
        let (pool, mut slots) = (memory_file().unwrap(), Slots::default());
        for round in 0..10 {
            let bytes = pages(round * 100..round * 100 + 50);
            let (index, next) = store(&bytes[..], small(b""), &pool, &slots).unwrap();
            assert!(loaded(&index, &pool).0[2] == bytes);
            slots = next;
        }
        assert_eq!(pool.metadata().unwrap().len(), offset(2 * 51));
    }
}
