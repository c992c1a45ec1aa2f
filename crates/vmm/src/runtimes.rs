//! The runtimes that one host has.

use std::sync::Arc;

use aenv_types::Platform;

use crate::Runtime;

#[derive(Clone, Debug)]
pub struct Runtimes {
    /// What a guest gets unless it needs another.
    pub usual: Arc<dyn Runtime>,
    /// Those for guests that need a VM, or whose memory they have saved.
    pub others: Vec<Arc<dyn Runtime>>,
}

impl Runtimes {
    fn all(&self) -> impl Iterator<Item = &Arc<dyn Runtime>> {
        [&self.usual].into_iter().chain(&self.others)
    }

    /// The runtime for a cold boot.
    pub fn booting(&self, needs_vm: bool) -> Option<&Arc<dyn Runtime>> {
        self.all().find(|runtime| !needs_vm || runtime.platform().runtime.is_vm())
    }

    /// The runtime that can load memory which was saved on `platform`.
    pub fn loading(&self, platform: &Platform) -> Option<&Arc<dyn Runtime>> {
        self.all().find(|runtime| runtime.platform().loads(platform))
    }
}
