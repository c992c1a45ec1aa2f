//! Forgetting what nobody will ask for: what ended sandboxes left, and the checkpoints of dead trees.

use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::CatalogError;
use aenv_node::Host;
use aenv_types::{causes, now};
use aenv_webhooks::{MOST_WAITING, TRIED_FOR};

const LOOK_EVERY: Duration = Duration::from_secs(60);
/// How long a request can be repeated under its idempotency key.
const KEEP_REPLIES: Duration = Duration::from_secs(3600);

pub(super) async fn sweep_forever(host: Arc<Host>) {
    let tuning = host.config.tuning;
    // Set-up runs a node for a while too, and is not told how long things are kept.
    let Some((ends, checkpoints)) = tuning.keep_ends.zip(tuning.keep_checkpoints) else { return };
    let rest = LOOK_EVERY.min(ends).min(checkpoints).min(tuning.keep_history.unwrap_or(LOOK_EVERY));
    loop {
        if let Err(error) = sweep(&host, ends, checkpoints, rest).await {
            tracing::warn!("cannot forget old ends and checkpoints: {}", causes(&error));
        }
        tokio::time::sleep(rest.max(Duration::from_secs(1))).await;
    }
}

async fn sweep(
    host: &Host,
    ends: Duration,
    checkpoints: Duration,
    rest: Duration,
) -> Result<(), CatalogError> {
    let (catalog, queue) = (&host.config.catalog, &host.snapshots.queue);
    // One node's sweep does for the whole cluster.
    if let Some(node) = catalog.node()
        && !catalog.locks.take("expire", node.as_str(), 2 * rest).await?
    {
        return Ok(());
    }
    catalog.ends.forget(now() - ends).await?;
    catalog.disturbances.forget(now() - ends).await?;
    catalog.replies.forget(now() - KEEP_REPLIES).await?;
    if let Some(kept) = host.config.tuning.keep_history {
        catalog.ends.forget_histories(now() - kept).await?;
    }
    for team in catalog.last_states.teams().await? {
        queue.delete(catalog.last_states.trim(&team).await?);
    }
    let given_up = catalog.events.forget(now() - TRIED_FOR, MOST_WAITING);
    if let count @ 1.. = given_up.await? {
        tracing::warn!("{count} events are given up, as no webhook accepted them");
    }
    queue.delete(catalog.checkpoints.expire(now() - checkpoints).await?);
    Ok(())
}
