//! E2B's control plane. Its JSON shapes live here and nowhere else.
//!
//! Requests refuse fields that they do not know, so that no option is ignored.

mod create;
mod journal;
mod lifecycle;
mod list;
mod network;
mod paging;
mod sandbox;
mod secrets;
mod snapshots;
mod templates;
pub(crate) mod volume_content;
mod volumes;

use crate::router::Routes;

type Strings = std::collections::BTreeMap<String, String>;

pub(crate) fn routes() -> Routes {
    [
        create::routes,
        journal::routes,
        lifecycle::routes,
        list::routes,
        network::routes,
        secrets::routes,
        snapshots::routes,
        templates::routes,
        volumes::routes,
    ]
    .iter()
    .fold(Routes::new(), |all, more| all.merge(more()))
}
