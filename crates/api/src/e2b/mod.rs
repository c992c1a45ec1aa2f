//! E2B's control plane. Its JSON shapes live here and nowhere else.
//!
//! Requests refuse fields that they do not know, so that no option is ignored.

mod build_requests;
mod builds;
mod create;
mod journal;
pub(crate) mod lifecycle;
pub(crate) mod list;
mod network;
pub(crate) mod paging;
pub(crate) mod sandbox;
mod secrets;
mod snapshots;
mod tags;
mod template_details;
mod templates;
pub(crate) mod uploads;
pub(crate) mod volume_content;
mod volumes;

use crate::router::Routes;

type Strings = std::collections::BTreeMap<String, String>;

pub(crate) fn routes() -> Routes {
    [
        builds::routes,
        create::routes,
        journal::routes,
        lifecycle::routes,
        network::routes,
        secrets::routes,
        snapshots::routes,
        tags::routes,
        template_details::routes,
        templates::routes,
        uploads::routes,
        volumes::routes,
    ]
    .iter()
    .fold(Routes::new(), |all, more| all.merge(more()))
}
