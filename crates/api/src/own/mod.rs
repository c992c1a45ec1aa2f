//! aenv's own routes.

mod access;
mod builds;
mod checkpoints;
mod copies;
mod ends;
mod history;
mod images;
pub(crate) mod node;
pub(crate) mod nodes;
mod notes;
mod ports;
mod runs;
pub(crate) mod server;
mod storage;
mod trees;

use crate::route::Routes;

pub(crate) fn routes() -> Routes {
    let subjects = [
        access::routes,
        builds::routes,
        checkpoints::routes,
        copies::routes,
        ends::routes,
        history::routes,
        images::routes,
        node::routes,
        nodes::routes,
        notes::routes,
        ports::routes,
        runs::routes,
        server::routes,
        storage::routes,
        trees::routes,
    ];
    subjects.iter().flat_map(|routes| routes()).collect()
}
