//! Making the snapshots that sandboxes start from.

mod prepare;
mod pull;

pub use self::prepare::PrepareError;
pub use self::pull::PullError;
