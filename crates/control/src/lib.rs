//! Templates, sandboxes, secrets and volumes as users see them: names, limits and refusals.
//! It knows no VMM and no HTTP.
#![forbid(unsafe_code)]

pub mod access;
mod acts;
pub mod builds;
mod busy;
mod checkpoints;
mod copies;
mod disturbances;
mod drain;
mod drives;
mod ends;
mod flights;
mod forks;
mod history;
mod image_templates;
pub mod images;
mod limits;
mod names;
mod outbound;
mod plane;
mod records;
mod runs;
mod sandboxes;
mod secrets;
mod sharing;
mod sources;
mod start_from;
pub mod storage;
mod templates;
mod trees;
mod tuning;
mod volumes;

pub use aenv_catalog::{
    Build, CheckpointFilter, Cursor, EndFilter, Order, Page, PageRequest, Secret, Volume,
};
use aenv_node::Node;
pub use aenv_node::{Connected, End, Keep, Live, RequestBody, Resume, Route, RouteError, Witness};
pub use aenv_types::{Kind, Refusal};

pub use acts::Actor;
pub use disturbances::Denial;
pub use drives::{DriveRequest, DriveSource};
pub use image_templates::ImagePolicy;
pub use names::{full_name, qualified_name};
pub use outbound::OutboundRequest;
pub use plane::Plane;
pub use records::{Listing, Records};
pub use sandboxes::Create;
pub use start_from::StartFrom;
pub use volumes::{Content, MountRequest};

pub type Result<T> = std::result::Result<T, Refusal>;

/// The server as one caller sees it: what another team has does not exist. [`Plane::bind`] makes one.
#[derive(Clone, Debug)]
pub struct Control {
    records: Records,
    node: Node,
    plane: Plane,
}

impl std::ops::Deref for Control {
    type Target = Records;

    fn deref(&self) -> &Records {
        &self.records
    }
}
