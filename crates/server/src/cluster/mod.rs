//! `aenv serve --role`.

pub mod gateway;
pub mod node;

use std::net::SocketAddr;

use aenv_catalog::{Catalog, DatabaseUrl};
use aenv_cli::units;
use anyhow::{Context, Result, anyhow};
use clap::{ValueEnum, value_parser};

use crate::access::Hidden;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Role {
    /// Takes users' requests, and passes them on; it needs neither root nor a disk
    Gateway,
    /// Runs sandboxes for the gateways
    Node,
}

#[derive(Clone, Debug, clap::Args)]
#[group(id = "cluster-args")]
#[command(next_help_heading = "Cluster")]
pub struct Args {
    /// This server's part in a cluster [default: a single machine]
    #[arg(long, requires = "database")]
    pub role: Option<Role>,
    /// The cluster's PostgreSQL; give it as the variable if it has a password
    #[arg(long, value_name = "URL")]
    database: Option<Hidden>,
    /// The most connections to it, besides two for leases [default: 16 on a gateway, 4 on a node]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(2..))]
    database_connections: Option<u16>,
    #[command(flatten)]
    pub(crate) node: NodeArgs,
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub(crate) struct NodeArgs {
    /// Where a node listens for gateways and other nodes
    #[arg(long, default_value = "0.0.0.0:7000", value_name = "ADDR")]
    pub cluster_listen: SocketAddr,
    /// Where they reach it [default: that port, on the address from which it reaches the database]
    #[arg(long, value_name = "HOST:PORT", value_parser = node::address)]
    advertise: Option<String>,
    /// What `aenv node` calls it [default: the host's name]
    #[arg(long, value_name = "NAME", value_parser = node::name)]
    node_name: Option<String>,
    /// How long its lease lasts; a node that is silent for twice as long is taken for dead
    #[arg(long, default_value = "10s", value_name = "TIME", value_parser = units::seconds)]
    lease: u32,
}

/// Parses `--database`, without repeating its password in an error.
pub fn database_url(option: &Hidden) -> Result<DatabaseUrl> {
    option.0.parse().map_err(|why| anyhow!("cannot use --database: {why}"))
}

impl Args {
    fn database(&self) -> Result<DatabaseUrl> {
        database_url(self.database.as_ref().context("a cluster needs --database")?)
    }

    async fn connect(&self, usual_connections: u16) -> Result<Catalog> {
        let connections = self.database_connections.unwrap_or(usual_connections);
        Ok(Catalog::connect(&self.database()?, connections.into()).await?)
    }
}
