//! `aenv serve --role gateway`.

use std::time::Duration;

use aenv_api::Gateway;
use aenv_cli::data_dir::{DataDir, SERVER_AUTHORITY};
use aenv_cli::failure::hinted;
use aenv_cluster::{Fleet, Identity, agreed_authority};
use aenv_control::access::Gate;
use anyhow::Result;
use tokio_util::task::TaskTracker;

use crate::{claim, edge, signals};

const CONNECTIONS: u16 = 16;
/// How long a stop waits for the requests that are under way. Streams are not waited for.
const FINISH_LIMIT: Duration = Duration::from_secs(15);

pub async fn run(edge: &edge::Args, cluster: &super::Args, data_dir: &DataDir) -> Result<()> {
    let (access, stop) = (&edge.access, signals::stop()?);
    let first_key = access.given_key()?.ok_or_else(|| {
        hinted("a gateway needs the first admin key", "give every gateway the same AENV_ADMIN_KEY")
    })?;
    claim::allow_many_files()?;
    let listener = edge.bind()?;
    let catalog = cluster.connect(CONNECTIONS).await?;
    let identity = Identity::obtain(&catalog).await?;
    let own = async || {
        let authority = agreed_authority(&catalog, SERVER_AUTHORITY).await?;
        // Behind an ingress nobody needs it, and there may be no disk.
        let file = data_dir.certificate();
        if let Err(error) = std::fs::write(&file, authority.certificate_pem()) {
            tracing::info!("cannot write {}, for clients to trust: {error}", file.display());
        }
        Ok(authority)
    };
    let tls = edge.tls(own).await?;
    let fleet = Fleet::new(catalog.clone(), identity.dialer.clone());
    fleet.read(Duration::ZERO).await?;
    tokio::spawn(fleet.clone().watch_forever());

    let gate = Gate::new(catalog, Some(&first_key), None, access.gate_limits());
    let (bound, requests) = (listener.local_addr()?, TaskTracker::new());
    let gateway = Gateway {
        gate: gate.clone(),
        fleet,
        identity,
        limits: access.edge_limits(),
        domain: edge.sandbox_domain(bound),
        requests: requests.clone(),
    };
    tracing::info!("serving as a gateway on {bound}");
    let _ = aenv_cli::local::tell_systemd();
    tokio::select! {
        never = aenv_api::serve_gateway(listener, gateway, tls) => match never {},
        () = stop => {}
    }
    requests.close();
    let _ = tokio::time::timeout(FINISH_LIMIT, requests.wait()).await;
    gate.flush().await;
    Ok(())
}
