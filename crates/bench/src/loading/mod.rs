//! Starts on a cold node: what they fetch, and what prefetch saves.

mod proxy;
mod report;
mod scratch;

use std::time::{Duration, Instant};

use aenv_cli::Global;
use aenv_cli::data_dir::DataDir;
use aenv_cli::failure::hinted;
use aenv_client::{Client, Sandbox};
use aenv_types::pull::{PullEvent, PullRequest};
use aenv_types::random_hex;
use aenv_types::storage::Level;
use anyhow::{Context, Result, anyhow, ensure};
use indicatif::ProgressBar;
use serde_json::json;

use self::proxy::Proxy;
use self::report::{Cost, Report, Round};
use self::scratch::Scratch;
use crate::measure::COMMAND;

const TEMPLATE: &str = "bench";
const NO_DELAY: &str = "give --delay-ms 0 to measure it as it is";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// With --store, any image; without, an overlaybd image in a registry [default: that of `base`]
    #[arg(long, value_name = "REF", required_unless_present = "store")]
    image: Option<String>,
    /// The shared store to load from. The benchmark works under a new prefix in it
    #[arg(long, value_name = "URL|DIR")]
    store: Option<String>,
    /// What to run after the first, empty command
    #[arg(long, default_value = "python3 -c 'import asyncio'", value_name = "SCRIPT")]
    command: String,
    /// Added to each request by a proxy on loopback, which needs the source to speak plain HTTP
    #[arg(long, default_value_t = 20, value_name = "MS")]
    delay_ms: u64,
    /// How many cold starts with prefetch, and how many without
    #[arg(long, default_value_t = 5, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
    /// Further flags for the server that the benchmark starts
    #[arg(last = true, value_name = "FLAG")]
    serve: Vec<String>,
}

pub async fn run(args: &Args, global: &Global) -> Result<()> {
    let data_dir = DataDir::new(global.data_dir.as_deref())?;
    let interrupted = aenv_server::signals::stop()?;
    let base = || format!("oci:{}", data_dir.images().join("base").display());
    let mut image = args.image.clone().unwrap_or_else(base);
    let mut server = Scratch::beside(&data_dir)?;
    server.flags.clone_from(&args.serve);
    if let Some(store) = &args.store {
        let own = format!("{}/bench-{}", store.trim_end_matches('/'), random_hex::<4>());
        server.flags.extend(["--store".into(), own]);
    }
    let _proxy = delay(args, &mut server, &mut image).await?;

    let measured = tokio::select! {
        measured = measure(args, &mut server, image) => measured,
        () = interrupted => Err(anyhow!("interrupted")),
    };
    let tidied = tidy(&mut server).await.context("cannot empty the benchmark's store");
    let stopped = server.stop().await;
    measured?.print(global).and(tidied).and(stopped)
}

/// Puts a proxy in front of the store, or else of the image's registry.
async fn delay(args: &Args, server: &mut Scratch, image: &mut String) -> Result<Option<Proxy>> {
    if args.delay_ms == 0 {
        return Ok(None);
    }
    let start = async |host: &str| {
        let target = if has_port(host) { host.to_owned() } else { format!("{host}:80") };
        Proxy::start(&target, Duration::from_millis(args.delay_ms)).await
    };
    let Some(store) = &args.store else {
        let parts = image.split_once('/').filter(|(host, _)| has_port(host));
        let (host, rest) = parts.ok_or_else(|| {
            hinted("only a registry at a plain HOST:PORT can be delayed", NO_DELAY)
        })?;
        let proxy = start(host).await?;
        *image = format!("{}/{rest}", proxy.address);
        return Ok(Some(proxy));
    };
    let names = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];
    let endpoint = names.iter().find_map(|name| std::env::var(name).ok());
    let endpoint = endpoint.filter(|_| store.starts_with("s3://"));
    let host = endpoint.as_deref().and_then(|endpoint| endpoint.strip_prefix("http://"));
    let host = host.ok_or_else(|| {
        hinted("only S3 with an http:// AWS_ENDPOINT_URL can be delayed", NO_DELAY)
    })?;
    let proxy = start(host.trim_end_matches('/')).await?;
    server.endpoint = Some(format!("http://{}", proxy.address));
    Ok(Some(proxy))
}

fn has_port(host: &str) -> bool {
    host.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok())
}

async fn measure(args: &Args, server: &mut Scratch, image: String) -> Result<Report> {
    let client = server.start_cold(true).await?;
    let platform = client.info().await?.platform.to_string();
    let bar = ProgressBar::new((2 * args.samples + 1).into());
    let request = PullRequest { image, name: TEMPLATE.into(), ..PullRequest::default() };
    let mut layer_bytes = 0;
    let note = |event: &PullEvent| {
        if let PullEvent::Resolved { layers, .. } = event {
            layer_bytes = layers.iter().map(|layer| layer.size).sum();
        }
    };
    client.pull(&request, note).await?;
    let pull_fetched_bytes = client.usage().await?.cache.fetched_bytes;
    if args.store.is_some() {
        client.wait_for(TEMPLATE, Level::Stored).await?;
    } else if pull_fetched_bytes == 0 {
        let hint = "`aenv push` makes one that is; or give --store";
        return Err(hinted("the image was converted, not read on demand", hint));
    }
    // An image that is read on demand stays in its registry, also with a store.
    let in_registry = if pull_fetched_bytes > 0 { layer_bytes } else { 0 };
    let remote_bytes = client.usage().await?.uploaded_bytes + in_registry;

    let (mut with, mut without, mut file_bytes) = (Vec::new(), Vec::new(), 0);
    for _ in 0..args.samples {
        // Taking turns gives both the same noise.
        for (prefetch, rounds) in [(true, &mut with), (false, &mut without)] {
            bar.inc(1);
            let (round, sandbox) =
                cold_start(&server.start_cold(prefetch).await?, &args.command).await?;
            rounds.push(round);
            if file_bytes == 0 {
                file_bytes = used_bytes(&sandbox).await?;
            }
            sandbox.kill().await?;
        }
    }
    bar.finish_and_clear();
    Ok(Report {
        image: args.image.clone().unwrap_or_else(|| "base".into()),
        command: args.command.clone(),
        platform,
        delay_ms: args.delay_ms,
        samples: args.samples,
        file_bytes,
        remote_bytes,
        pull_fetched_bytes,
        with_prefetch: Round::median(&with),
        without_prefetch: Round::median(&without),
    })
}

async fn cold_start(client: &Client, command: &str) -> Result<(Round, Sandbox)> {
    // A server that has just started is still making its spare namespaces.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let clock = Instant::now();
    let sandbox = client.create(TEMPLATE, json!({"timeout": 3600})).await?;
    let cost_of = async |script| {
        output_of(&sandbox, script).await?;
        let ms = u64::try_from(clock.elapsed().as_millis())?;
        let cache = client.usage().await?.cache;
        anyhow::Ok(Cost { ms, requests: cache.requests, fetched_bytes: cache.fetched_bytes })
    };
    let round = Round { first_result: cost_of(COMMAND).await?, command: cost_of(command).await? };
    Ok((round, sandbox))
}

async fn output_of(sandbox: &Sandbox, script: &str) -> Result<String> {
    let output = sandbox.run(script).await?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.code == 0, "`{script}` failed: {}", stderr.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

async fn used_bytes(sandbox: &Sandbox) -> Result<u64> {
    // Under gVisor, `df` counts only what the guest has written, and `du -x` only directories.
    let script = "du -sck $(ls -d /* | grep -vxE '/(dev|proc|sys)') 2>/dev/null | tail -1";
    let total = output_of(sandbox, script).await?;
    let used = total.split_whitespace().next().and_then(|kib| kib.parse::<u64>().ok());
    Ok(used.context("cannot understand the guest's `du`")?.saturating_mul(1024))
}

async fn tidy(server: &mut Scratch) -> Result<()> {
    let client = server.start_cold(true).await?;
    for sandbox in client.sandboxes(&aenv_client::SandboxFilter::default()).await? {
        client.sandbox(&sandbox.identity.sandbox_id).await?.kill().await?;
    }
    if !client.templates().await?.is_empty() {
        client.delete_template(TEMPLATE).await?;
    }
    Ok(client.collect().await.map(drop)?)
}
