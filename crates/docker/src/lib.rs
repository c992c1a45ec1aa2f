//! Docker's Engine API, in which each container is a sandbox and each image is a template.
//!
//! The server has all that lasts. A container's settings and state are its sandbox's note, and its
//! log and its exit code are with the guest's agent. This process adds a task for each running
//! container, which waits for the main process to end and carries the published ports.

mod container;
mod containers;
mod detach;
mod error;
mod follow;
mod hijack;
mod images;
mod options;
mod ports;
mod routes;
mod spec;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use aenv_client::Client;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::UnixListener;
use tower_service::Service;

use self::containers::Containers;
pub use self::error::Error;
use self::images::Images;

/// The size of a container that sets no limits, and of the images that are pulled and built.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    pub cpus: u32,
    pub memory_mib: u32,
}

#[derive(Debug)]
pub struct Engine {
    containers: Containers,
    images: Images,
    execs: routes::Execs,
}

impl Engine {
    /// The engine has the containers of one run, and takes over those that are running.
    pub async fn open(client: Client, run: String, size: Size) -> Result<Self, Error> {
        let containers = Containers::new(client.clone(), run, size);
        containers.list().await?;
        Ok(Self { containers, images: Images { client, size }, execs: routes::Execs::default() })
    }

    pub async fn serve(self, listener: UnixListener) -> Infallible {
        let router = routes::router(Arc::new(self));
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // Descriptors have run out, and may come back.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let router = router.clone();
            let answer =
                service_fn(move |request| router.clone().call(routes::unversioned(request)));
            let connection = http1::Builder::new()
                .title_case_headers(true)
                .serve_connection(TokioIo::new(stream), answer);
            tokio::spawn(connection.with_upgrades());
        }
    }
}
