//! The SQL record of sandboxes, templates and snapshots. With the store, it is the only truth.
#![forbid(unsafe_code)]

pub mod builds;
mod database;
mod holds;
mod page;
mod results;
mod sandboxes;
mod secrets;
mod snapshots;
pub mod templates;
#[cfg(test)]
mod tests;
mod volumes;

pub use database::{Catalog, CatalogError, OpenError};
pub use holds::{Garbage, Holder};
pub use page::{Cursor, Order, Page, PageRequest};
pub use sandboxes::{Admission, SandboxFilter};
pub use secrets::Secret;
pub use snapshots::{Level, Snapshot};
pub use templates::{Build, BuildFilter, NewBuild, Published, TemplateKind};
pub use volumes::{Volume, VolumeRemoval};
