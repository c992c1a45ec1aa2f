//! Turns inotify's events for a directory, or a tree of them, into envd's. All of it blocks.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use serde::Serialize;

use super::entry::Entry;
use super::{Query, tree};
use crate::accounts::Accounts;
use crate::context::Caller;
use crate::wire::{Code, Fault, Result};

/// How many events wait for a client before some are lost.
const PENDING_LIMIT: usize = 16384;
/// NFS, CIFS, SMB, SMB2 and FUSE, where a change made elsewhere raises no event.
const NETWORK_FILESYSTEMS: [i64; 5] = [0x6969, 0xff53_4d42, 0x517b, 0xfe53_4d42, 0x6573_5546];
const INTERESTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::DELETE_SELF)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::ONLYDIR);

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
enum Change {
    #[serde(rename = "EVENT_TYPE_CREATE")]
    Create,
    #[serde(rename = "EVENT_TYPE_WRITE")]
    Write,
    #[serde(rename = "EVENT_TYPE_REMOVE")]
    Remove,
    #[serde(rename = "EVENT_TYPE_RENAME")]
    Rename,
    #[serde(rename = "EVENT_TYPE_CHMOD")]
    Chmod,
}

#[derive(Serialize)]
pub struct Event {
    name: String,
    #[serde(rename = "type")]
    change: Change,
    #[serde(skip_serializing_if = "Option::is_none")]
    entry: Option<Box<Entry>>,
}

pub struct Watch {
    pub inotify: Arc<OwnedFd>,
    root: PathBuf,
    recursive: bool,
    /// The accounts are present only if events carry entries, whose owners they name.
    accounts: Option<Accounts>,
    /// The watched directories, relative to the root.
    dirs: HashMap<i32, PathBuf>,
    pending: Vec<Event>,
    /// Why events are missing after those that are pending.
    gap: Option<Fault>,
}

impl Watch {
    pub(super) fn new(caller: &Caller<'_>, query: &Query) -> Result<Self> {
        let root = caller.resolve(&query.path)?;
        tree::require_directory(&root)?;
        let failed = |errno: rustix::io::Errno| Fault::io("watch", &root, &errno.into());
        let filesystem = rustix::fs::statfs(&root).map_err(failed)?.f_type;
        if !query.allow_network_mounts && NETWORK_FILESYSTEMS.contains(&filesystem) {
            let message = format!("cannot watch path on network filesystem: {}", root.display());
            return Err(Fault::invalid(message));
        }
        let inotify =
            inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map_err(failed)?;
        let mut watch = Self {
            inotify: Arc::new(inotify),
            root,
            recursive: query.recursive,
            accounts: query.include_entry.then(|| Accounts::read(&caller.context.root)),
            dirs: HashMap::new(),
            pending: Vec::new(),
            gap: None,
        };
        watch.add(PathBuf::new(), false)?;
        Ok(watch)
    }

    /// Gives the events so far. Where some were lost, the call after that says so.
    pub fn take(&mut self) -> Result<Vec<Event>> {
        match self.gap.take_if(|_| self.pending.is_empty()) {
            Some(fault) => Err(fault),
            None => Ok(std::mem::take(&mut self.pending)),
        }
    }

    pub fn has_news(&self) -> bool {
        !self.pending.is_empty() || self.gap.is_some()
    }

    /// Reads what the kernel has queued, and says whether it got to the end of that.
    pub fn collect(&mut self) -> bool {
        let (inotify, mut buffer) = (self.inotify.clone(), [MaybeUninit::uninit(); 4096]);
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        let mut count = 0;
        while let Ok(event) = reader.next() {
            let name = OsStr::from_bytes(event.file_name().unwrap_or_default().to_bytes());
            if let Err(fault) = self.handle(event.wd(), event.events(), name) {
                self.gap = Some(fault);
            }
            count += 1;
            // A writer that never pauses must not keep a client from its events.
            if count > PENDING_LIMIT && reader.is_buffer_empty() {
                return false;
            }
        }
        true
    }

    fn handle(&mut self, id: i32, flags: ReadFlags, name: &OsStr) -> Result<()> {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return Err(overflow());
        }
        if flags.contains(ReadFlags::IGNORED) {
            self.dirs.remove(&id);
        }
        let (Some(dir), Some(change)) = (self.dirs.get(&id), change(flags)) else { return Ok(()) };
        if name.is_empty() {
            // Any other directory's parent reports the same.
            if dir.as_os_str().is_empty() {
                self.report(Path::new("."), change);
            }
            return Ok(());
        }
        let path = dir.join(name);
        self.report(&path, change);
        match change {
            _ if !self.recursive || !flags.contains(ReadFlags::ISDIR) => {}
            Change::Create => self.add(path, flags.contains(ReadFlags::CREATE))?,
            Change::Rename => self.dirs.retain(|id, dir| {
                let moved = dir.starts_with(&path);
                if moved {
                    let _ = inotify::remove_watch(&self.inotify, *id);
                }
                !moved
            }),
            _ => {}
        }
        Ok(())
    }

    /// Watches a directory and, if recursive, those below it. What one that `is_new` already holds
    /// was made before it could be watched, and is reported now.
    fn add(&mut self, dir: PathBuf, is_new: bool) -> Result<()> {
        let mut queue = vec![dir];
        while let Some(dir) = queue.pop() {
            let path = self.root.join(&dir);
            match inotify::add_watch(&self.inotify, &path, INTERESTS).map_err(io::Error::from) {
                Ok(id) => self.dirs.insert(id, dir.clone()),
                Err(error) if tree::is_gone(&error) => continue,
                Err(error) => return Err(Fault::io("watch", &path, &error)),
            };
            if !self.recursive {
                break;
            }
            for child in fs::read_dir(&path).into_iter().flatten().flatten() {
                let path = dir.join(child.file_name());
                if is_new {
                    self.report(&path, Change::Create);
                    if child.metadata().is_ok_and(|file| file.is_file() && file.len() > 0) {
                        self.report(&path, Change::Write);
                    }
                }
                if child.file_type().is_ok_and(|kind| kind.is_dir()) {
                    queue.push(path);
                }
            }
        }
        Ok(())
    }

    fn report(&mut self, path: &Path, change: Change) {
        if self.pending.len() >= PENDING_LIMIT {
            self.gap.get_or_insert_with(overflow);
        }
        if self.gap.is_some() {
            return;
        }
        // After a removal or a rename the path may already name another file.
        let accounts = self.accounts.as_ref();
        let accounts = accounts.filter(|_| !matches!(change, Change::Remove | Change::Rename));
        let entry = accounts.and_then(|accounts| Entry::read(&self.root.join(path), accounts).ok());
        let name = path.to_string_lossy().into_owned();
        self.pending.push(Event { name, change, entry: entry.map(Box::new) });
    }
}

fn change(flags: ReadFlags) -> Option<Change> {
    let changes = [
        (ReadFlags::CREATE | ReadFlags::MOVED_TO, Change::Create),
        (ReadFlags::MODIFY, Change::Write),
        (ReadFlags::DELETE | ReadFlags::DELETE_SELF, Change::Remove),
        (ReadFlags::MOVED_FROM | ReadFlags::MOVE_SELF, Change::Rename),
        (ReadFlags::ATTRIB, Change::Chmod),
    ];
    changes.into_iter().find(|(mask, _)| flags.intersects(*mask)).map(|(_, change)| change)
}

fn overflow() -> Fault {
    let message = "the watcher lost events: they came faster than they were read";
    Fault::new(Code::ResourceExhausted, message)
}
