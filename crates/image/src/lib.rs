//! OCI images and their conversion to layers.
//!
//! A pull is [`Image::open`], then for each layer that is not cached under its [`layer_key`],
//! [`Image::fetch`] and [`convert`]. The bottom of every stack is the one layer from [`format`].
//! The layers of an overlaybd image are a whole disk already, and are used as they are.
#![deny(unsafe_code)]

mod archive;
mod blobs;
mod changes;
mod compression;
mod config;
mod convert;
mod error;
mod fetch;
mod filesystem;
mod image;
mod layout;
mod manifest;
mod overlaybd;
mod push;
mod unpack;

use aenv_registry::digest;
pub use aenv_registry::{
    Mirror, Reference, Registries, RegistryError, RemoteBlob, Source, docker_credentials,
};
pub use aenv_types::pull::Credentials;
pub use changes::{ChangesWriter, WRITE_CHANGES, write_changes};
pub use config::ImageConfig;
pub use convert::{ConvertError, base_key, convert, format, layer_key};
pub use error::{FetchError, Mismatch, OpenError};
pub use fetch::{FetchedLayer, LayerInfo};
pub use filesystem::{FilesystemError, check_ext4, replay_journal};
pub use image::{Image, PullOptions};
pub use push::{Destination, Outgoing, PushReport, SendError};
pub use unpack::UnpackError;
