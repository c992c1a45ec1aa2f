//! A guest's link, together with the services that the daemon gives it.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use aenv_net::Link;
use aenv_types::history::Refused;
use aenv_types::network::Egress;
use aenv_volumes::Starved;
use tokio::runtime::Handle;
use tokio::sync::watch;

use crate::client::{LinkState, Services};
use crate::process::Result;
use crate::protocol::{LinkId, Request, VolumeAccess, Wanted};

/// A pause or a delete must not wait long for a daemon that hangs.
const REPORT_LIMIT: Duration = Duration::from_secs(2);

/// A link with its services. Dropping it ends them and then the link, in the background.
#[derive(Debug)]
pub struct ServedLink {
    id: LinkId,
    link: Arc<Link>,
    state: Arc<LinkState>,
    services: Services,
    runtime: Handle,
}

impl Services {
    /// Serves a link whose firewall has `egress` in force.
    pub async fn serve(&self, link: Link, egress: &Egress) -> Result<ServedLink> {
        self.attach(link, egress, None, false).await
    }

    /// Serves the link of a running guest that an earlier server left. If the daemon is
    /// still serving that guest, its connections go on.
    pub async fn adopt(
        &self,
        link: Link,
        egress: &Egress,
        volumes: Option<VolumeAccess>,
    ) -> Result<ServedLink> {
        self.attach(link, egress, volumes, true).await
    }

    async fn attach(
        &self,
        link: Link,
        egress: &Egress,
        volumes: Option<VolumeAccess>,
        was_served: bool,
    ) -> Result<ServedLink> {
        let id = LinkId(rustix::fs::fstat(link.namespace()).map_err(std::io::Error::from)?.st_ino);
        let namespace = format!("/proc/{}/fd/{}", std::process::id(), link.namespace().as_raw_fd());
        let (namespace, egress) = (namespace.into(), egress.clone());
        let wanted = Wanted { link: id, namespace, egress, volumes, was_served };
        let state =
            Arc::new(LinkState { wanted: wanted.into(), starved: watch::Sender::new(None) });
        self.links().insert(id, Arc::clone(&state));
        let (link, services, runtime) = (Arc::new(link), self.clone(), Handle::current());
        let served = ServedLink { id, link, state, services, runtime };
        served.change(|_| {}).await?;
        Ok(served)
    }
}

impl ServedLink {
    pub fn id(&self) -> LinkId {
        self.id
    }

    /// The link, for its namespace and its dialer. Its policy must be set through `self`.
    pub fn link(&self) -> &Link {
        &self.link
    }

    /// Sends an edit to the daemon even if the caller stops waiting, so that edits stay in order.
    async fn change(&self, edit: impl FnOnce(&mut Wanted) + Send + 'static) -> Result<()> {
        let (services, state) = (self.services.clone(), Arc::clone(&self.state));
        let sent = self.runtime.spawn(async move {
            let mut wanted = state.wanted.lock().await;
            edit(&mut wanted);
            services.call_retrying(&Request::Serve(wanted.clone().into())).await?;
            wanted.was_served = true;
            Ok(())
        });
        sent.await.map_err(std::io::Error::from)?
    }

    /// Replaces the policy, and cuts the connections that it forbids.
    pub async fn set_egress(&self, egress: &Egress) -> Result<()> {
        self.link.set_egress(egress).await?;
        let egress = egress.clone();
        self.change(|wanted| wanted.egress = egress).await
    }

    /// As [`Self::set_egress`], and quicker, for a link that has no connections to cut.
    pub async fn set_first_egress(&self, egress: &Egress) -> Result<()> {
        self.link.set_first_egress(egress).await?;
        let egress = egress.clone();
        self.change(|wanted| wanted.egress = egress).await
    }

    pub async fn serve_volumes(&self, access: VolumeAccess) -> Result<()> {
        self.change(|wanted| wanted.volumes = Some(access)).await
    }

    /// Says that the guest has dropped what it had cached of its volumes before its restore.
    pub async fn trust_cache(&self) -> Result<()> {
        self.change(|wanted| wanted.volumes.iter_mut().for_each(|it| it.cached_as_of = None)).await
    }

    /// Lists the names and addresses that the guest was refused, in no order.
    pub async fn refused(&self) -> Vec<Refused> {
        let request = Request::Refused(self.id);
        let asked = tokio::time::timeout(REPORT_LIMIT, self.services.call(&request));
        let (by_firewall, by_daemon) = tokio::join!(self.link.refused(), asked);
        [by_firewall, by_daemon.ok().and_then(Result::ok).unwrap_or_default()].concat()
    }

    /// Resolves once the guest's writes to its volumes have waited too long for room.
    pub async fn starved(&self) -> Starved {
        let mut starved = self.state.starved.subscribe();
        loop {
            if let Some(starved) = starved.wait_for(Option::is_some).await.ok().and_then(|it| *it) {
                return starved;
            }
        }
    }
}

impl Drop for ServedLink {
    fn drop(&mut self) {
        self.services.links().remove(&self.id);
        let (services, state, id) = (self.services.clone(), Arc::clone(&self.state), self.id);
        // The link is held until then, because another namespace could take its number.
        let link = Arc::clone(&self.link);
        self.runtime.spawn(async move {
            let _last = state.wanted.lock().await;
            // If this fails, the daemon releases the guest once the server no longer lists it.
            let _ = services.call::<()>(&Request::Release(id)).await;
            drop(link);
        });
    }
}
