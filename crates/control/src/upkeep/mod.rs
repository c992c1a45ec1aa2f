//! The work in the background that concerns teams and their records, and no one sandbox.

mod quotas;
mod retention;

use std::sync::Arc;

use aenv_node::Host;
use aenv_webhooks::Sender;
use futures_util::FutureExt;

/// Starts that work, which ends when the server begins to stop.
pub(crate) fn begin(host: &Arc<Host>) {
    let webhooks = Sender { catalog: host.config.catalog.clone(), locks: host.locks.clone() };
    let (measuring, sweeping) =
        (quotas::measure_forever(host.clone()), retention::sweep_forever(host.clone()));
    for work in [webhooks.run().boxed(), measuring.boxed(), sweeping.boxed()] {
        host.tasks.spawn(host.stopping.clone().run_until_cancelled_owned(work));
    }
}
