//! `aenv bench cluster`: real gateways and a real database, in front of nodes that run no guest.

mod nodes;

use std::net::{Ipv4Addr, TcpListener};
use std::process::Stdio;
use std::time::{Duration, Instant};

use aenv_catalog::Catalog;
use aenv_cli::{Global, Table, wants_table};
use aenv_client::{Client, Method};
use aenv_server::access::Hidden;
use aenv_server::log::say;
use aenv_server::{claim, cluster, daemon};
use aenv_types::random_hex;
use anyhow::{Result, ensure};
use clap::value_parser;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use tokio::process::{Child, Command};

use super::measure::Target;

const CREATES_AT_ONCE: usize = 32;
const SAMPLES: u32 = 300;
/// Each run of a trainer has this many sandboxes, and lists them by a label.
const RUN_SIZE: u32 = 100;
const TIMED: [&str; 3] = ["create", "list of 100", "list of one run, by label"];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// An empty PostgreSQL database, which is left full
    #[arg(long, value_name = "URL")]
    database: Hidden,
    /// How many gateways to start
    #[arg(long, default_value_t = 2, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    gateways: u32,
    /// How many nodes to simulate
    #[arg(long, default_value_t = 1000, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    nodes: u32,
    /// How many sandboxes to fill them with; times are compared with those at a tenth of it
    #[arg(long, default_value_t = 100_000, value_name = "N", value_parser = value_parser!(u32).range(1000..))]
    sandboxes: u32,
}

struct Gateways {
    clients: Vec<Client>,
    _processes: Vec<Child>,
}

impl Gateways {
    async fn start(args: &Args) -> Result<Self> {
        let (key, mut clients, mut processes) = (random_hex::<20>(), Vec::new(), Vec::new());
        for _ in 0..args.gateways {
            let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
            let mut command = Command::new(daemon::program());
            command.env_clear().envs(std::env::vars().filter(|(name, _)| name.starts_with("PG")));
            command.args(["serve", "--role=gateway", "--log-level=warn", "--config=/dev/null"]);
            command.arg(format!("--listen={address}")).stdin(Stdio::null()).kill_on_drop(true);
            let command = command.env("AENV_DATABASE", &args.database.0);
            let mut process = command.env("AENV_ADMIN_KEY", &key).spawn()?;
            let client = Client::new(&format!("http://{address}"), &key)?;
            while client.nodes().await.is_err() {
                ensure!(process.try_wait()?.is_none(), "a gateway did not start");
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            clients.push(client);
            processes.push(process);
        }
        Ok(Self { clients, _processes: processes })
    }

    fn nth(&self, n: u32) -> &Client {
        &self.clients[n as usize % self.clients.len()]
    }

    async fn create(&self, n: u32) -> Result<()> {
        let options = json!({"timeout": 86_400, "metadata": {"run": (n / RUN_SIZE).to_string()}});
        Ok(self.nth(n).create(nodes::TEMPLATE, options).await.map(drop)?)
    }

    /// Creates a sandbox for each number, and returns how many were placed each second.
    async fn fill(&self, numbers: std::ops::Range<u32>) -> Result<f64> {
        say(&format!("creating up to {}", numbers.end));
        let (began, count) = (Instant::now(), numbers.len());
        let creates = stream::iter(numbers).map(|n| self.create(n));
        creates.buffer_unordered(CREATES_AT_ONCE).try_collect::<()>().await?;
        Ok(count as f64 / began.elapsed().as_secs_f64())
    }

    /// The median milliseconds of each of [`TIMED`], one request at a time.
    async fn time(&self, held: u32) -> Result<[f64; 3]> {
        let mut times: [Vec<f64>; 3] = Default::default();
        for n in 0..SAMPLES {
            let list = async |query: String| {
                let path = format!("/v2/sandboxes?limit={RUN_SIZE}{query}");
                let (_, page) = self.nth(n).request(Method::GET, &path, None).await?;
                let listed = page.as_array().map(Vec::len);
                ensure!(listed == Some(RUN_SIZE as usize), "{path} is short");
                Ok(())
            };
            for (which, times) in times.iter_mut().enumerate() {
                let began = Instant::now();
                match which {
                    0 => self.create(u32::MAX - n).await?,
                    1 => list(String::new()).await?,
                    _ => list(format!("&metadata=run%3D{}", n * 7 % (held / RUN_SIZE))).await?,
                }
                times.push(began.elapsed().as_secs_f64() * 1000.0);
            }
        }
        Ok(times
            .map(|mut times| *times.select_nth_unstable_by(SAMPLES as usize / 2, f64::total_cmp).1))
    }
}

pub async fn run(args: &Args, global: &Global) -> Result<()> {
    claim::allow_many_files()?;
    let url = cluster::database_url(&args.database)?;
    let catalog = Catalog::connect(&url, CREATES_AT_ONCE / 2).await?;
    let is_empty = catalog.agreements.get("cluster authority").await?.is_none();
    ensure!(is_empty, "a cluster has used that database; give an empty one");
    nodes::simulate(&catalog, &url, args.nodes).await?;
    let gateways = Gateways::start(args).await?;

    let (tenth, all) = (args.sandboxes / 10, args.sandboxes);
    gateways.fill(0..tenth).await?;
    let few = gateways.time(tenth).await?;
    let rate = gateways.fill(tenth..all).await?;
    let many = gateways.time(all).await?;
    let nodes = gateways.nth(0).nodes().await?;
    ensure!(nodes.iter().all(|node| node.state.is_live()), "some nodes lost their leases");
    let held = nodes.iter().map(|node| node.report.as_ref().map_or(0, |report| report.running));
    let (least, most) = (held.clone().min().unwrap_or(0), held.max().unwrap_or(0));

    if !wants_table(global) {
        let times = |ms: [f64; 3]| serde_json::Value::from_iter(TIMED.into_iter().zip(ms));
        let report = json!({
            "simulated_nodes": args.nodes, "sandboxes": all, "placements_per_second": rate,
            "ms_at_a_tenth": times(few), "ms_at_all": times(many), "on_a_node": [least, most],
        });
        println!("{report:#}");
        return Ok(());
    }
    println!("{} simulated nodes, with {least} to {most} sandboxes each\n", args.nodes);
    let judged = |target: Target, value| {
        format!("{target}: {}", if target.is_met(value) { "met" } else { "missed" })
    };
    let mut table =
        Table::new(["MEASURE", &format!("AT {tenth}"), &format!("AT {all}"), "RATIO", "TARGET"]);
    let (verdict, rate) = (judged(Target::AtLeast(1000.0), rate), format!("{rate:.0}"));
    table.row(["placements a second".into(), String::new(), rate, String::new(), verdict]);
    for (name, (few, many)) in TIMED.into_iter().zip(few.into_iter().zip(many)) {
        let (ratio, ms) = (many / few, |ms| format!("{ms:.2} ms"));
        let verdict = judged(Target::AtMost(1.5), ratio);
        table.row([name.into(), ms(few), ms(many), format!("{ratio:.2}"), verdict]);
    }
    table.print()
}
