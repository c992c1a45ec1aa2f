//! OCI images and their conversion to layers.
//!
//! A pull is [`Image::open`], then for each layer that is not cached under its [`layer_key`],
//! [`Image::fetch`] and [`convert`]. The bottom of every stack is the one layer from [`format`].
#![deny(unsafe_code)]

mod archive;
mod compression;
mod convert;
mod credentials;
mod digest;
mod error;
mod fetch;
mod image;
mod layout;
mod manifest;
mod registry;
mod source;
mod unpack;

pub use aenv_types::pull::Credentials;
pub use convert::{ConvertError, base_key, convert, format, layer_key};
pub use credentials::{CredentialsError, docker_credentials};
pub use error::{FetchError, Mismatch, OpenError};
pub use fetch::FetchedLayer;
pub use image::{Image, LayerInfo, PullOptions, Registries};
pub use registry::RegistryError;
pub use source::{InvalidSource, Reference, Source};
pub use unpack::UnpackError;
