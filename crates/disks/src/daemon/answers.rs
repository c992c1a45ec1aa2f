//! What the daemon does with each request.

use std::sync::Arc;

use aenv_types::causes;

use super::exports::{ExportError, Exports};
use super::fence::{Fence, Serial};
use crate::protocol::{Reply, Request};
use crate::storage::{self, Call};

/// What all connections share.
#[derive(Debug)]
pub(super) struct Service {
    pub(super) exports: Arc<Exports>,
    pub(super) fence: Fence,
    pub(super) config: serde_json::Value,
}

impl Service {
    /// `trace` belongs to the connection. The socket itself deals with a shutdown.
    pub(super) fn answer(
        &self,
        serial: Serial,
        trace: &mut Option<aenv_store::Trace>,
        request: Request,
    ) -> Reply {
        let (exports, fence) = (&self.exports, &self.fence);
        let shut_out = || Reply::Failed("the disk daemon is ending, or has another server".into());
        let Some(entered) = fence.enter(serial) else { return shut_out() };
        // Only these calls hold up a takeover. The others may wait long for a shared store.
        let _entered =
            matches!(request, Request::Seal(_) | Request::Process { .. } | Request::Release(_))
                .then_some(entered);
        match request {
            Request::Export { kind, layers, size } => match exports.export(kind, &layers, size) {
                Ok((lease, name)) if fence.admits(serial) => Reply::Exported { lease, name },
                Ok((lease, _)) => {
                    exports.release(&lease);
                    shut_out()
                }
                Err(ExportError::Chain(error)) => Reply::failure(&error),
                Err(error) => Reply::failure(&error),
            },
            Request::Seal(lease) => reply(exports.seal(&lease), Reply::Sealed),
            Request::Process { lease, call } => {
                reply(super::process_memory::answer(exports, &lease, call), Reply::Process)
            }
            Request::Storage(call) => {
                if let Call::Remove(blobs) = &call {
                    exports.forget(blobs);
                }
                storage::answer(&exports.store, exports.room.reserve, trace, call)
                    .map_or_else(|error| Reply::failure(error.inner()), Reply::Storage)
            }
            Request::Release(lease) => {
                exports.release(&lease);
                Reply::Done
            }
            Request::Abandon(lease) => {
                exports.leased(&lease).inspect(|served| served.waits.abandon());
                Reply::Done
            }
            Request::Starving => Reply::Starving(exports.starving()),
            Request::Disturbances(since) => Reply::Disturbances(exports.disturbances(since)),
            Request::CheckRoom => reply(exports.room.check_for_new_work(), |()| Reply::Done),
            Request::Forget(blobs) => {
                exports.forget(&blobs);
                Reply::Done
            }
            Request::TakeOver => {
                fence.raise(serial);
                if let Err(error) = exports.store.sweep_staging() {
                    tracing::warn!("cannot delete a server's unfinished blobs: {}", causes(&error));
                }
                Reply::TakenOver(self.config.clone())
            }
            Request::UseVariables(variables) => {
                reply(exports.store.use_variables(variables), |()| Reply::Done)
            }
            Request::Leases => Reply::Leases(exports.leases()),
            Request::Shutdown => Reply::Done,
        }
    }
}

fn reply<T>(
    result: Result<T, impl std::error::Error + 'static>,
    success: impl FnOnce(T) -> Reply,
) -> Reply {
    result.map_or_else(|error| Reply::failure(&error), success)
}
