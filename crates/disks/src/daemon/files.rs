//! The files in the mount.

use std::collections::BTreeMap;
use std::sync::Arc;

use aenv_types::random_hex;
use fuser::INodeNo;
use parking_lot::RwLock;

use super::served::Served;

/// A file's number and name. Neither is ever reused, so the kernel may cache them for good.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) inode: INodeNo,
    /// `KIND-INODE-RANDOM`. The random part keeps an old path from naming a later daemon's file.
    pub(super) name: String,
    pub(super) served: Arc<Served>,
}

#[derive(Debug, Default)]
struct Table {
    entries: BTreeMap<u64, Entry>,
    added: u64,
}

#[derive(Debug, Default)]
pub(super) struct Files(RwLock<Table>);

impl Files {
    pub(super) fn add(&self, served: Served) -> Entry {
        let kind = served.name();
        let random = random_hex::<6>();
        let mut table = self.0.write();
        table.added += 1;
        let inode = INodeNo::ROOT.0 + table.added;
        let name = format!("{kind}-{inode}-{random}");
        let entry = Entry { inode: INodeNo(inode), name, served: Arc::new(served) };
        table.entries.insert(inode, entry.clone());
        entry
    }

    pub(super) fn remove(&self, entry: &Entry) {
        self.0.write().entries.remove(&entry.inode.0);
    }

    pub(super) fn get(&self, inode: INodeNo) -> Option<Arc<Served>> {
        self.0.read().entries.get(&inode.0).map(|entry| Arc::clone(&entry.served))
    }

    pub(super) fn find(&self, name: &str) -> Option<Entry> {
        let inode = name.split('-').nth(1)?.parse().ok()?;
        self.0.read().entries.get(&inode).filter(|entry| entry.name == name).cloned()
    }

    /// Visits the files whose number is over `after`, in order, until `visit` returns true.
    pub(super) fn list(&self, after: u64, mut visit: impl FnMut(&Entry) -> bool) {
        self.0.read().entries.range(after.saturating_add(1)..).any(|(_, entry)| visit(entry));
    }
}
