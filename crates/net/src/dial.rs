//! Connecting from the node to a guest.

use std::io;
use std::sync::Weak;
use std::time::Duration;

use aenv_types::network::GUEST_ADDRESS;
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::namespace::Namespace;

const ATTACH_TIMEOUT: Duration = Duration::from_secs(10);

/// Opens connections to one guest. It does not keep the link alive.
#[derive(Clone, Debug)]
pub struct Dialer {
    pub(crate) namespace: Weak<Namespace>,
    pub(crate) tap_working: watch::Receiver<bool>,
    pub(crate) ended: CancellationToken,
}

impl Dialer {
    /// Connects to a port of the guest, whatever its policy, once a VMM has the tap open.
    ///
    /// A closed port gives `ConnectionRefused`, and a link that is gone `NotConnected`. The stream
    /// fails when the link goes.
    pub async fn dial(&self, port: u16) -> io::Result<TcpStream> {
        self.ended.run_until_cancelled(self.connect(port)).await.unwrap_or_else(|| Err(gone()))
    }

    async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let mut tap = self.tap_working.clone();
        tokio::time::timeout(ATTACH_TIMEOUT, tap.wait_for(|working| *working))
            .await
            .map_err(|_| io::Error::new(io::ErrorKind::TimedOut, "no VMM has the tap open"))?
            .map_err(|_| gone())?;
        let socket = self.namespace.upgrade().ok_or_else(gone)?.enter(TcpSocket::new_v4)?;
        socket.set_nodelay(true)?;
        // The route to the guest makes `GATEWAY_ADDRESS` the source.
        socket.connect((GUEST_ADDRESS, port).into()).await
    }
}

fn gone() -> io::Error {
    io::Error::new(io::ErrorKind::NotConnected, "the sandbox's network is gone")
}
