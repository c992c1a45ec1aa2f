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
pub use auth::IDENTITY_TOKEN;
pub use client::Client;
pub use credentials::{CredentialsError, docker_credentials};
pub use documents::{Document, MAX_DOCUMENT, OCI_INDEX, OCI_MANIFEST};
pub use download::Download;
pub use error::RegistryError;
pub use mirror::{InvalidMirror, Mirror};
pub use push::Pusher;
pub use range::{Fetched, Whole};
pub use repository::{DOCKER_HUB, Registries, RemoteBlob, Repository};
pub use source::{InvalidSource, Reference, Source};
