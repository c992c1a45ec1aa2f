//! Templates, sandboxes, secrets and volumes as users see them: names, limits and refusals.
//! It knows no VMM and no HTTP.
#![forbid(unsafe_code)]

pub mod builds;
mod drives;
pub mod images;
mod limits;
mod names;
mod outbound;
mod refusal;
mod sandboxes;
mod secrets;
pub mod storage;
mod templates;
mod tuning;
mod volumes;

use aenv_catalog::Catalog;
pub use aenv_catalog::{Build, Cursor, Order, Page, PageRequest, Secret, Volume};
use aenv_node::Node;
pub use aenv_node::{Connected, End, Keep, Live, RequestBody, Resume, Route, RouteError};

pub use drives::DriveRequest;
pub use names::{full_name, qualified_name};
pub use outbound::OutboundRequest;
pub use refusal::{Kind, Refusal};
pub use sandboxes::{Create, Listing};
pub use volumes::{Content, MountRequest};

pub type Result<T> = std::result::Result<T, Refusal>;

#[derive(Clone, Debug)]
pub struct Control {
    catalog: Catalog,
    node: Node,
}

impl Control {
    pub fn new(catalog: Catalog, node: Node) -> Self {
        Self { catalog, node }
    }
}
