//! E2B's control plane.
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
mod secrets;
mod snapshots;
mod tags;
mod template_details;
mod templates;
pub(crate) mod uploads;
mod volume_content;
mod volumes;

use crate::route::Routes;

pub(crate) fn routes() -> Routes {
    let subjects = [
        builds::routes,
        create::routes,
        journal::routes,
        lifecycle::routes,
        list::routes,
        network::routes,
        secrets::routes,
        snapshots::routes,
        tags::routes,
        template_details::routes,
        templates::routes,
        uploads::routes,
        volume_content::routes,
        volumes::routes,
    ];
    subjects.iter().flat_map(|routes| routes()).collect()
}
