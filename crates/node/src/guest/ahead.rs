//! A guest that is restored before anybody has asked for it, and made somebody's later.

use std::sync::Arc;

use aenv_types::agent::Identity;
use aenv_types::network::Egress;
use aenv_types::{Manifest, SandboxId, TemplateId};
use aenv_vmm::Binding;

use super::restore::serve_volumes;
use super::{End, Guest, RestoreError, SpareKind, Start};
use crate::host::Host;
use crate::metrics::Phases;

impl Guest {
    /// Restores a template, and takes it through a start and commands: that faults its pages in,
    /// and has an emulator translate the code. Unless it is `restricted` it has the default policy.
    pub(crate) async fn start_ahead(
        host: &Arc<Host>,
        template: &Manifest,
        restricted: bool,
    ) -> Result<Self, RestoreError> {
        let egress = if restricted { Egress::closed() } else { Egress::default() };
        let start = Start { egress: &egress, ..Start::anonymous(template) };
        host.snapshots.loader.before_restore(template).await?;
        let mut guest = Self::start_admitted(host, start, None, &mut Phases::begin()).await?;
        // A template's own services could take a stand-in for the real thing.
        guest.identity = (template.defaults.startup.is_none())
            .then(|| Identity { sandbox: SandboxId::random(), template: TemplateId::random() });
        let warmed = async {
            guest.refresh().await?;
            // The second run lands on other pages, and takes paths that the first did not.
            guest.warm_up().await?;
            guest.warm_up().await?;
            guest.refresh().await
        };
        if let Err(error) = warmed.await {
            guest.end(End::PlatformFault(error.to_string()));
            return Err(error.into());
        }
        Ok(guest)
    }

    /// Gives a guest from [`Self::start_ahead`] its policy, identity, time and entropy.
    pub(crate) async fn adopt(
        &mut self,
        start: &Start<'_>,
        phases: &mut Phases,
    ) -> Result<(), RestoreError> {
        if *start.egress != Egress::default() && *start.egress != Egress::closed() {
            self.link.set_first_egress(start.egress).await?;
        }
        self.serves_volumes = serve_volumes(start, &self.link).await?;
        phases.ended("network");
        self.identity = start.identity.clone();
        self.defaults = start.defaults.clone();
        self.trusts_egress = !start.egress.headers.is_empty();
        self.uses_mirrors = !start.egress.hides_mirrors;
        self.mounts = start.mounts.to_vec();
        self.parent = Some(start.snapshot.id.clone());
        self.route.activity.reopen();
        self.init(false, super::agent::START_LIMIT).await?;
        self.trust_cache().await?;
        phases.ended("agent");
        Ok(())
    }

    /// The kind of spare VMM that a restore of its next capture is likely to want.
    pub(crate) fn spare_kind(&self) -> Option<SpareKind> {
        let runtime = self.host.config.runtimes.loading(&self.platform)?;
        let fits = match runtime.binding() {
            Binding::Files => self.drives.is_empty() && !self.files.mapped.is_empty(),
            Binding::Size => self.drives.is_empty(),
            Binding::Nothing => true,
        };
        fits.then(|| {
            SpareKind::new(&self.host, runtime, self.machine, &self.system, &self.files.mapped)
        })
    }
}
