//! What an operator sees and sets of a node's memory and pools.

use aenv_catalog::TemplateKind;
use aenv_types::MIB;
use aenv_types::server::{NodeStatus, PoolSize};

use crate::{Control, Refusal, Result};

/// No warm guest takes less, so a larger pool could never fill.
const LEAST_GUEST_BYTES: u64 = 4 * MIB;

impl Control {
    pub fn node_status(&self) -> NodeStatus {
        self.node.status()
    }

    pub fn metrics(&self) -> String {
        self.node.metrics()
    }

    pub async fn set_pool(
        &self,
        template: &str,
        PoolSize { size, restricted }: PoolSize,
    ) -> Result<()> {
        let set = async {
            let (build, budget) = (self.resolve(template).await?, self.node.pool_bytes());
            if build.kind != TemplateKind::Image {
                return Err(Refusal::invalid(
                    "a snapshot's processes must not run before it is started",
                ));
            }
            if size.is_some_and(|size| u64::from(size) * LEAST_GUEST_BYTES > budget) {
                let message = format!("that many do not fit in the pools' {} MiB", budget / MIB);
                return Err(Refusal::invalid(message).hint("`aenv serve --pool-memory` sets it"));
            }
            let machine = build.snapshot.manifest.machine;
            let manifest = self.node.variant(&build.team, build.snapshot.manifest, machine).await?;
            self.node.pin_pool(manifest, restricted, size.map(|size| size as usize));
            Ok(())
        };
        set.await.map_err(|refusal| refusal.cannot(format_args!("keep a pool of `{template}`")))
    }
}
