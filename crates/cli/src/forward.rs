//! `aenv port-forward`.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};

use aenv_client::{Client, Error, Sandbox, StatusCode};
use aenv_types::agent;
use anyhow::{Context, Result, bail};
use futures_util::future::try_join_all;
use serde_json::json;
use tokio::io::copy_bidirectional_with_sizes;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::failure::hinted;
use crate::global::Global;
use crate::{explain, ids, print};

const BUFFER_BYTES: usize = 64 << 10;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    sandbox: ids::One,
    /// A guest's port, after the local one if that differs; local port 0 is any free one
    #[arg(required = true, value_name = "[LOCAL:]PORT", value_parser = ports)]
    ports: Vec<Ports>,
    /// Where to listen. Whoever can connect there reaches the guest's port, without a key
    #[arg(long, default_value = "127.0.0.1", value_name = "IP")]
    address: IpAddr,
}

#[derive(Clone, Copy, Debug)]
struct Ports {
    local: u16,
    guest: u16,
}

fn ports(text: &str) -> Result<Ports> {
    let (local, guest) = text.split_once(':').unwrap_or((text, text));
    match (local.parse(), guest.parse()) {
        (_, Ok(agent::PORT)) => bail!("that is the agent's port"),
        (Ok(local), Ok(guest @ 1..)) => Ok(Ports { local, guest }),
        _ => bail!("write PORT or LOCAL:PORT, each from 1 to 65535"),
    }
}

pub async fn run(client: &Client, args: &Args, global: &Global) -> Result<()> {
    let sandbox = args.sandbox.find(client).await?;
    let mut listeners = Vec::new();
    for &Ports { local, guest } in &args.ports {
        let address = SocketAddr::new(args.address, local);
        let listener = TcpListener::bind(address).await.map_err(|error| {
            let hint = format!("`0:{guest}` takes any free port");
            hinted(format!("cannot listen on {address}: {error}"), hint)
        })?;
        listeners.push((listener, guest));
    }
    for (listener, port) in &listeners {
        let (address, id) = (listener.local_addr()?, sandbox.id());
        let fields = json!({"address": address, "sandboxID": id, "port": port});
        print::plain(global, format_args!("{address} -> {id}:{port}"), &fields)?;
    }
    let serving = listeners.iter().map(|(listener, port)| serve(listener, &sandbox, *port));
    try_join_all(serving).await.map(drop)
}

/// Ends when a connection finds the sandbox gone.
async fn serve(listener: &TcpListener, sandbox: &Sandbox, port: u16) -> Result<Infallible> {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => {
                let (stream, _) = accepted.context("cannot accept a connection")?;
                connections.spawn(carry(stream, sandbox.clone(), port));
            }
            Some(carried) = connections.join_next() => match carried? {
                Ok(()) => {}
                Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => return Err(error.into()),
                Err(error) => print::note(format_args!("warning: {}", explain(error.into()))),
            },
        }
    }
}

async fn carry(mut local: TcpStream, sandbox: Sandbox, port: u16) -> Result<(), Error> {
    let mut guest = sandbox.dial(port).await?;
    let _ = local.set_nodelay(true);
    // A reset by either end is those two programs' business.
    let _ = copy_bidirectional_with_sizes(&mut local, &mut guest, BUFFER_BYTES, BUFFER_BYTES).await;
    Ok(())
}
