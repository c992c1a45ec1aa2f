//! Pools of ready guests whose size an operator has set.

use aenv_catalog::TemplateKind;
use aenv_node::{PoolFiller, Variants};
use aenv_types::server::PoolSize;
use aenv_types::{MIB, Refusal};

use crate::Result;
use crate::templates::Templates;

/// No warm guest takes less, so a larger pool could never fill.
const LEAST_GUEST_BYTES: u64 = 4 * MIB;

subject! {
    /// Sets the sizes of this node's pools.
    pub struct Pools { templates: Templates, variants: Variants, filler: PoolFiller }
}

impl Pools {
    pub async fn set_pool(&self, template: &str, pool: PoolSize) -> Result<()> {
        let PoolSize { size, restricted } = pool;
        let set = async {
            let (build, budget) = (self.templates.resolve(template).await?, self.filler.budget());
            if build.kind != TemplateKind::Image {
                let message = "a snapshot's processes must not run before it is started";
                return Err(Refusal::invalid(message));
            }
            if size.is_some_and(|size| u64::from(size) * LEAST_GUEST_BYTES > budget) {
                let message = format!("that many do not fit in the pools' {} MiB", budget / MIB);
                return Err(Refusal::invalid(message).hint("`aenv serve --pool-memory` sets it"));
            }
            let machine = build.snapshot.manifest.machine;
            let manifest =
                self.variants.fitting(&build.team, build.snapshot.manifest, machine, false).await?;
            self.filler.pin(manifest, restricted, size.map(|size| size as usize));
            Ok(())
        };
        set.await.map_err(|refusal| refusal.cannot(format_args!("keep a pool of `{template}`")))
    }
}
