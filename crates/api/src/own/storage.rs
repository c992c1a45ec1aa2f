//! The store's routes.

use crate::router::Routes;

pub(super) fn routes() -> Routes {
    Routes::new()
}
