//! Making templates of images.

mod pull;

pub use self::pull::PullError;
