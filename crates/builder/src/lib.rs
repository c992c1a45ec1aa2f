//! The work that makes templates and moves files: pulls, builds, pushes and copies.
//!
//! Whatever touches the files of a disk runs in a guest, which the node lends for the purpose.

#![forbid(unsafe_code)]

pub mod build;
mod copies;
pub mod images;

use std::sync::Arc;

use aenv_node::Node;

use self::build::{Builds, Contexts};
pub use self::copies::{Copier, CopyError};
use self::images::{Puller, Pusher};

/// The parts that pull, build, push and copy on one node.
#[derive(Debug)]
pub struct Builder {
    pub puller: Puller,
    pub pusher: Pusher,
    pub contexts: Contexts,
    pub builds: Arc<Builds>,
    pub copier: Copier,
}

impl Builder {
    pub fn new(Node { host, variants, inspector, .. }: &Node) -> Self {
        let puller = Puller { host: host.clone(), variants: variants.clone() };
        Self {
            builds: Builds::new(puller.clone()),
            puller,
            pusher: Pusher { host: host.clone(), inspector: inspector.clone() },
            contexts: Contexts { host: host.clone(), uploads: Default::default() },
            copier: Copier { host: host.clone(), inspector: inspector.clone() },
        }
    }
}
