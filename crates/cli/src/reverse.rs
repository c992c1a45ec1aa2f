//! `aenv reverse-forward`.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use aenv_client::{Calls, Client, StatusCode};
use aenv_types::forward::{Call, Forward};
use aenv_types::runs::RUN_KEY;
use anyhow::{Context, Result, bail};
use futures_util::future::try_join_all;
use serde_json::json;
use tokio::io::copy_bidirectional;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::global::Global;
use crate::{explain, ids, print};

/// One sandbox must not use up this process's descriptors. Its further connections wait.
const MOST_PER_SANDBOX: usize = 256;
const RETRY_AFTER: Duration = Duration::from_millis(200);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A sandbox's id, or its start; a run's name with --run; KEY=VALUE with --metadata
    #[arg(value_name = "ID")]
    target: String,
    /// A port on the guest's loopback, and where it leads [default: the same port here]
    #[arg(required = true, value_name = "PORT[:[HOST:]PORT]", value_parser = mapping)]
    mappings: Vec<(u16, String)>,
    /// Forward from all present and future sandboxes of the run
    #[arg(long)]
    run: bool,
    /// Forward from all present and future sandboxes that have this metadata
    #[arg(long, conflicts_with = "run")]
    metadata: bool,
}

fn mapping(text: &str) -> Result<(u16, String)> {
    let (guest, rest) = text.split_once(':').unwrap_or((text, text));
    let (host, port) = rest.rsplit_once(':').unwrap_or(("localhost", rest));
    match (guest.parse(), port.parse::<u16>()) {
        (Ok(guest @ 1..), Ok(port @ 1..)) if !host.is_empty() => {
            Ok((guest, format!("{host}:{port}")))
        }
        _ => bail!("write PORT, PORT:PORT or PORT:HOST:PORT, with ports from 1 to 65535"),
    }
}

pub async fn run(client: &Client, args: Args, global: &Global) -> Result<()> {
    let (sandbox, metadata) = match (args.run, args.metadata) {
        (true, _) => (None, Some(format!("{RUN_KEY}={}", args.target))),
        (_, true) => (None, Some(args.target)),
        _ => (Some(ids::find(client, &args.target).await?.id().to_owned()), None),
    };
    let mut serving = Vec::new();
    for (port, address) in args.mappings {
        let forward =
            Forward { port, sandbox: sandbox.clone(), metadata: metadata.clone(), again: false };
        let calls = client.forward(&forward).await?;
        let name = sandbox.as_ref().or(metadata.as_ref()).map_or("", String::as_str);
        let fields =
            json!({"sandboxID": sandbox, "metadata": metadata, "port": port, "address": address});
        print::plain(global, format_args!("{name}:{port} -> {address}"), &fields)?;
        serving.push(serve(client, Forward { again: true, ..forward }, address, calls));
    }
    try_join_all(serving).await.map(drop)
}

async fn serve(
    client: &Client,
    forward: Forward,
    address: String,
    mut calls: Calls,
) -> Result<Infallible> {
    let (mut connections, mut open) = (JoinSet::new(), HashMap::<String, usize>::new());
    loop {
        let call = calls.next().await;
        while let Some(ended) = connections.try_join_next() {
            open.entry(ended?).and_modify(|count| *count -= 1);
        }
        open.retain(|_, count| *count > 0);
        match call {
            Ok(Call { sandbox, error: Some(why) }) => {
                let message =
                    format!("sandbox {sandbox} does not have port {}: {why}", forward.port);
                if forward.sandbox == Some(sandbox) {
                    bail!(message);
                }
                print::note(format_args!("warning: {message}"));
            }
            Ok(Call { sandbox, .. }) if open.get(&sandbox) < Some(&MOST_PER_SANDBOX) => {
                *open.entry(sandbox.clone()).or_default() += 1;
                let (client, port, address) = (client.clone(), forward.port, address.clone());
                connections.spawn(async move {
                    if let Err(error) = carry(&client, &sandbox, port, &address).await {
                        print::note(format_args!("warning: {:#}", explain(error)));
                    }
                    sandbox
                });
            }
            Ok(_) => {}
            Err(_) => calls = reopen(client, &forward).await?,
        }
    }
}

/// Waits for a server that is away for as long as it takes.
async fn reopen(client: &Client, forward: &Forward) -> Result<Calls> {
    let is_final = |it: StatusCode| it.is_client_error() && it != StatusCode::TOO_MANY_REQUESTS;
    loop {
        match client.forward(forward).await {
            Err(error) if !error.status().is_some_and(is_final) => {
                tokio::time::sleep(RETRY_AFTER).await
            }
            opened => return Ok(opened?),
        }
    }
}

async fn carry(client: &Client, sandbox: &str, port: u16, address: &str) -> Result<()> {
    let mut guest = match client.take_call(sandbox, port).await {
        Err(error) if error.status() == Some(StatusCode::CONFLICT) => return Ok(()),
        taken => taken?,
    };
    let local = TcpStream::connect(address).await;
    let mut local = local.with_context(|| format!("cannot connect to {address}"))?;
    let _ = local.set_nodelay(true);
    // A reset by either end is those two programs' business.
    let _ = copy_bidirectional(&mut local, &mut guest).await;
    Ok(())
}
