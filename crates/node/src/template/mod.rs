//! Making templates of images.

mod convert;
mod pull;

pub use self::pull::{ImageDisk, Pull, PullError, Report};
