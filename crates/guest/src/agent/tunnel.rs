//! Carries a connection from the host to a port that listens only on the guest's loopback.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;

use hyper::StatusCode;
use hyper::header::{CONNECTION, HeaderValue, UPGRADE};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use super::connections::Connections;
use crate::wire::{self, Fault, Request, Response, Result};

const BUFFER: usize = 32 << 10;

pub fn asked_port(request: &Request) -> Result<u16> {
    let port = wire::query(request, "port").and_then(|port| port.parse().ok());
    port.ok_or_else(|| Fault::invalid("`port` must be a port's number"))
}

pub async fn open(connections: &Rc<Connections>, request: Request) -> Result<Response> {
    let port = asked_port(&request)?;
    if !wire::header(&request, "upgrade").is_some_and(|to| to.eq_ignore_ascii_case("tcp")) {
        return Err(Fault::invalid("a tunnel needs the header `Upgrade: tcp`"));
    }
    let addresses: [SocketAddr; 2] =
        [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    // A build's download names another host, which the guest reaches under its network policy.
    let other = wire::query(&request, "address").and_then(|it| it.parse::<IpAddr>().ok());
    let other = other.map(|address| [SocketAddr::from((address, port))]);
    let Ok(inner) = TcpStream::connect(other.as_ref().map_or(&addresses[..], |it| it)).await else {
        return Ok(wire::failure(StatusCode::BAD_GATEWAY, &format!("port {port} is not open")));
    };
    Ok(carry(connections, request, inner))
}

/// Joins the connection that `request` came on with `inner`.
pub fn carry(connections: &Rc<Connections>, request: Request, mut inner: TcpStream) -> Response {
    connections.spawn(|_| async move {
        let Ok(outer) = hyper::upgrade::on(request).await else { return };
        // Either side learns of a failure by its connection closing.
        let _ = inner.set_nodelay(true);
        let mut outer = TokioIo::new(outer);
        let _ =
            tokio::io::copy_bidirectional_with_sizes(&mut outer, &mut inner, BUFFER, BUFFER).await;
    });
    let mut response = wire::empty(StatusCode::SWITCHING_PROTOCOLS);
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("upgrade"));
    response.headers_mut().insert(UPGRADE, HeaderValue::from_static("tcp"));
    response
}
