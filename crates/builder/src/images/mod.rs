//! Making templates of images, and images of templates.

mod convert;
mod link;
mod pull;
mod push;

pub use self::pull::{Pull, PullError, Pulled, Puller, Report};
pub use self::push::{Push, PushError, Pusher};
