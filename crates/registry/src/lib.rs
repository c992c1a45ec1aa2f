//! Names of images, and a client of OCI registries and their mirrors. It runs on laptops too.
//!
//! A [`Repository`] says where images are and who may read them. A [`Client`] reads its documents,
//! whole blobs and ranges of blobs from the first mirror that has them, or else from the registry.
//! A [`Pusher`] writes to the registry alone.
#![forbid(unsafe_code)]

mod allowed;
mod auth;
mod client;
mod credentials;
pub mod digest;
mod documents;
mod download;
mod endpoint;
mod error;
mod mirror;
mod push;
mod range;
mod repository;
mod source;
mod transport;

pub use allowed::{Allowed, InvalidAllowed};
pub use client::{Client, Registries};
pub use credentials::{CredentialsError, docker_credentials};
pub use documents::{Document, OCI_MANIFEST};
pub use download::Download;
pub use error::RegistryError;
pub use mirror::{InvalidMirror, Mirror};
pub use push::Pusher;
pub use range::{Fetched, Whole};
pub use repository::{RemoteBlob, Repository};
pub use source::{InvalidSource, Reference, Source};
pub use transport::MAX_DOCUMENT;

const DOCKER_HUB: &str = "docker.io";

type Result<T, E = RegistryError> = std::result::Result<T, E>;
