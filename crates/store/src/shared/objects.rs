//! What S3 and a directory have in common. Each call is one try.

use std::fmt::Debug;
use std::ops::Range;
use std::time::SystemTime;

use bytes::Bytes;
use futures_util::future::BoxFuture;

pub(super) type Try<T> = BoxFuture<'static, Result<T, ObjectError>>;

#[derive(Debug, thiserror::Error)]
pub(super) enum ObjectError {
    #[error("its bucket or directory does not exist")]
    NotFound,
    #[error("{0}")]
    Full(String),
    /// Trying again would not help.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Failed(String),
}

/// Which bytes of an object.
#[derive(Clone, Debug)]
pub(crate) enum Part {
    Range(Range<u64>),
    /// Up to this many of the object's last bytes.
    End(u64),
}

/// The bytes asked for, or fewer if the object is shorter than the caller thinks.
#[derive(Debug)]
pub(crate) struct Got {
    pub(crate) bytes: Bytes,
    pub(crate) object_size: u64,
}

#[derive(Debug)]
pub(crate) struct Object {
    /// The object's name, without its directory.
    pub(crate) name: String,
    pub(crate) size: u64,
    pub(crate) modified: SystemTime,
}

/// An object that is being written in parts, and is not there until it is complete.
#[derive(Clone, Debug)]
pub(super) struct Draft {
    pub(super) name: String,
    pub(super) token: String,
}

/// Whatever is written is durable when the call returns.
pub(super) trait Objects: Debug + Send + Sync {
    fn get(&self, name: &str, part: Part) -> Try<Got>;
    fn put(&self, name: &str, bytes: Bytes) -> Try<()>;
    /// Sets the store up with this object, unless it is there already.
    fn initialise(&self, name: &str, bytes: Bytes) -> Try<()>;

    fn begin(&self, name: &str) -> Try<Draft>;
    /// Returns a receipt for [`Objects::complete`].
    fn put_part(&self, draft: &Draft, index: usize, offset: u64, bytes: Bytes) -> Try<String>;
    fn complete(&self, draft: &Draft, receipts: Vec<String>) -> Try<()>;
    fn abort(&self, draft: &Draft) -> Try<()>;

    /// Objects that are not there count as deleted.
    fn delete(&self, names: Vec<String>) -> Try<()>;
    fn list(&self, dir: &str) -> Try<Vec<Object>>;
}
