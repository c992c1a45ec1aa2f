//! Bounds how many blobs' files a process keeps open.
//!
//! A running guest reads every layer that it has sealed, and it seals two at each checkpoint. So
//! the files that were opened longest ago are closed, and are opened again when they are next read.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use crate::page_cache::skip_access_times;

/// Blobs may take one in this many of the process's descriptors.
const SHARE: u64 = 4;

type Slot = Mutex<Option<Arc<File>>>;

/// In the order in which their files were opened. The limit is the process's, and so is this list.
static OPENED: Mutex<VecDeque<Weak<Slot>>> = Mutex::new(VecDeque::new());

#[derive(Debug)]
pub(crate) struct BlobFile {
    path: PathBuf,
    slot: Arc<Slot>,
}

impl BlobFile {
    pub(crate) fn new(path: PathBuf, file: File) -> Self {
        let blob = Self { path, slot: Arc::default() };
        blob.keep(file);
        blob
    }

    pub(super) fn open(&self) -> io::Result<Arc<File>> {
        let kept = self.slot.lock().clone();
        kept.map_or_else(|| Ok(self.keep(File::open(&self.path)?)), Ok)
    }

    fn keep(&self, file: File) -> Arc<File> {
        skip_access_times(&file);
        let file = Arc::new(file);
        *self.slot.lock() = Some(Arc::clone(&file));
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let mut opened = OPENED.lock();
        opened.push_back(Arc::downgrade(&self.slot));
        let excess = opened.len().saturating_sub((limit / SHARE).try_into().unwrap_or(usize::MAX));
        let oldest: Vec<_> = opened.drain(..excess).collect();
        drop(opened);
        oldest.iter().filter_map(Weak::upgrade).for_each(|slot| drop(slot.lock().take()));
        file
    }
}
