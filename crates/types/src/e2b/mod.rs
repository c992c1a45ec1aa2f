//! The JSON shapes of E2B's control plane that the server and aenv's own client share.
//!
//! Requests refuse fields that they do not know, so that no option is ignored.

mod network;
mod requests;
mod sandbox;
mod templates;

pub use self::network::{Network, NetworkUpdate};
pub use self::requests::{
    Connect, Drive, Fork, NewSandbox, NewSnapshot, Note, Timeout, VolumeMount,
};
pub use self::sandbox::{Detail, Listed, LogEntry, LogLine, Logs, Metric, Started, Status};
pub use self::templates::{Snapshot, Template, TemplateUpdate};
