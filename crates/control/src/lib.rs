//! Templates, sandboxes, secrets and volumes as users see them: names, limits and refusals.
//! It knows no VMM and no HTTP. Each subject is a type of its own, and [`Control`] has them all.

#![forbid(unsafe_code)]

#[macro_use]
mod subject;

pub mod access;
mod all_sandboxes;
mod attempts;
pub mod builds;
mod captures;
mod checkpoints;
mod cluster;
mod contexts;
mod copies;
mod ends;
mod flights;
mod history;
mod image_templates;
mod images;
mod jobs;
mod limits;
mod local_images;
mod names;
mod outbound;
mod plane;
mod pools;
mod records;
mod runs;
mod sandboxes;
mod secrets;
mod signed_urls;
mod sources;
mod start_from;
mod starts;
pub mod storage;
mod tags;
mod templates;
mod trees;
mod upkeep;
mod volumes;

pub use aenv_catalog::{
    Build, CheckpointFilter, Cursor, EndFilter, Order, Page, PageRequest, Secret, Volume,
};
pub use aenv_node::{
    CommandLog, Connected, End, Keep, Live, Node, RequestBody, Resume, Route, RouteError,
};
pub use aenv_types::{Kind, Refusal};

pub use all_sandboxes::Denial;
pub use cluster::Actor;
pub use image_templates::ImagePolicy;
pub use names::{full_name, qualified_name, team_name};
pub use plane::{Control, ControlPlane};
pub use records::{Listing, Records};
pub use signed_urls::SignedUrl;
pub use start_from::StartFrom;
pub use tags::{Summary, Tag};
pub use volumes::Content;

pub type Result<T> = std::result::Result<T, Refusal>;
