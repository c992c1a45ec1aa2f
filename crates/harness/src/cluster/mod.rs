//! Gateways and nodes, each in a network namespace of its own. The test's namespace routes between
//! them, and has PostgreSQL and the store.

mod machine;

use std::ops::Deref;
use std::process::Command;

use aenv_client::{Client, Sandbox};
use aenv_types::fleet::{NodeEntry, NodeState};
use serde_json::{Value, json};
use tempfile::TempDir;

pub use self::machine::Machine;
use crate::namespace::ip;
use crate::storage::{SharedStore, scratch};
use crate::{Image, Postgres, Seed, binary, cache, copy_kernel_to, eventually};

pub const KEY: &str = "e2b_0123456789abcdef0123456789abcdef01234567";
/// The test's own address, as the machines reach it.
pub const HUB: &str = "192.0.2.254";

/// A test's cluster, which is also a [`Client`] of its first gateway.
#[derive(Debug)]
pub struct Cluster {
    pub gateways: Vec<Machine>,
    pub nodes: Vec<Machine>,
    pub postgres: Postgres,
    pub store: SharedStore,
    pub node_flags: Vec<String>,
    /// The URL that further nodes are given.
    pub database: String,
    client: Client,
    pub volumes: TempDir,
}

impl Deref for Cluster {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Cluster {
    /// Starts a cluster with no template, whose nodes are called `node-0` and so on.
    pub async fn start(
        store: SharedStore,
        gateway_flags: &[&[&str]],
        nodes: usize,
        node_flags: &[&str],
    ) -> Self {
        Self::on_database(Postgres::start().await, store, gateway_flags, nodes, node_flags).await
    }

    /// As [`Self::start`], with a database that the test may have filled.
    pub async fn on_database(
        postgres: Postgres,
        store: SharedStore,
        gateway_flags: &[&[&str]],
        nodes: usize,
        node_flags: &[&str],
    ) -> Self {
        ip(&format!("address add {HUB}/32 dev lo"));
        std::fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
        let mut gateways = Vec::new();
        for flags in gateway_flags {
            let database = format!("--database={}", postgres.url_at(HUB));
            let own = ["--role=gateway", "--listen=0.0.0.0:8000", "--allow-plain-http", &database];
            let key = format!("--admin-key={KEY}");
            let mut gateway = Machine::new(gateways.len(), &[&own, *flags, &[&key]].concat());
            gateway.start("/health").await;
            gateways.push(gateway);
        }
        let client = Client::new(&gateways[0].url(), KEY).unwrap();
        let node_flags = node_flags.iter().map(|&flag| flag.to_owned()).collect();
        let (volumes, database) = (scratch("volumes-"), postgres.url_at(HUB));
        let mut cluster = Self {
            gateways,
            nodes: Vec::new(),
            postgres,
            store,
            node_flags,
            database,
            client,
            volumes,
        };
        for _ in 0..nodes {
            cluster.add_node().await;
        }
        cluster
    }

    pub async fn add_node(&mut self) {
        let own = [
            "--role=node".to_owned(),
            "--listen=0.0.0.0:8000".to_owned(),
            format!("--database={}", self.database),
            format!("--store={}", self.store.location()),
            format!("--volumes={}", self.volumes.path().display()),
            format!("--node-name=node-{}", self.nodes.len()),
        ];
        let flags = Vec::from_iter(own.iter().chain(&self.node_flags).map(String::as_str));
        let node = Machine::new(self.gateways.len() + self.nodes.len(), &flags);
        copy_kernel_to(node.dir());
        self.nodes.push(node);
        self.start_node(self.nodes.len() - 1).await;
    }

    pub async fn start_node(&mut self, n: usize) {
        self.nodes[n].start("/ready").await;
        self.until_node(n, NodeState::Ready).await;
    }

    pub async fn entry(&self, n: usize) -> NodeEntry {
        let nodes = self.client.nodes().await.unwrap().into_iter();
        // A restored database may list an earlier node of the same name.
        let named = nodes.filter(|node| node.name == format!("node-{n}"));
        named.max_by_key(|node| node.state == NodeState::Ready).unwrap()
    }

    pub async fn until_node(&self, n: usize, state: NodeState) {
        let what = format!("node-{n} is {}", state.name());
        eventually(&what, async || self.entry(n).await.state == state).await;
    }

    pub fn through(&self, gateway: usize) -> Client {
        Client::new(&self.gateways[gateway].url(), KEY).unwrap()
    }

    pub fn on(&self, node: usize) -> Client {
        self.client.clone().on_node(&format!("node-{node}"))
    }

    /// Makes the template `tiny` or `base`.
    pub async fn pull(&self, seed: Seed) {
        let layout = scratch("layout-");
        let request = if seed == Seed::Tiny {
            json!({"image": Image::tiny().write(layout.path()), "name": "tiny", "memory_mib": 256})
        } else {
            Seed::Base.copy_to(layout.path()).await;
            json!({"image": format!("oci:{}", cache().join("images/base").display()), "name": "base"})
        };
        self.client.pull(&serde_json::from_value(request).unwrap(), |_| {}).await.unwrap();
    }

    /// Starts a sandbox of `tiny` on `node`. `options` are fields of E2B's create request.
    pub async fn sandbox_on(&self, node: usize, mut options: Value) -> Sandbox {
        options["timeout"] = json!(3600);
        self.on(node).create("tiny", options).await.unwrap()
    }

    /// The nodes, of `among`, on which the sandbox has a VMM.
    pub async fn hosts_of(&self, sandbox: &Sandbox, among: &[usize]) -> Vec<usize> {
        let mut hosts = Vec::new();
        for &node in among {
            let guests = self.on(node).node_status().await.unwrap().guests;
            let own = guests.iter().filter(|it| it.sandbox.as_str() == sandbox.id());
            hosts.extend(own.map(|_| node));
        }
        hosts
    }

    /// `aenv`, set up to use the first gateway and nothing of the user's.
    pub fn cli(&self) -> Command {
        let mut command = Command::new(binary());
        command.env_clear().env("AENV_URL", self.url()).env("AENV_API_KEY", KEY);
        command.env("AENV_CONFIG", "/dev/null").env("HOME", self.volumes.path());
        command
    }
}
