//! Building the parts that run sandboxes, and taking them down again.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use aenv_api::Api;
use aenv_catalog::Catalog;
use aenv_cli::data_dir::DataDir;
use aenv_cluster::Fleet;
use aenv_control::ControlPlane;
use aenv_control::access::{self, Gate};
use aenv_net::{Authority, Network, Resolvers, ServiceConfig};
use aenv_node::{Capacity, Node, Stopped, Tuning};
use aenv_services::Services;
use aenv_setup::Kernel;
use aenv_store::{Scratch, Store};
use aenv_types::server::ServerInfo;
use aenv_types::{MIB, Platform, RuntimeKind, System};
use aenv_vmm::Jails;
use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use sha2::{Digest, Sha256};

use crate::claim::Claim;
use crate::cluster::node::{Enrolled, Joining};
use crate::daemon::Daemon;
use crate::{
    AGENT, confinement, export, log, mirrors, registries, runtime, services, sharing, storage,
};

/// Enough for a fork of the usual size to find its namespaces made.
const SPARE_LINKS: usize = 8;

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Options {
    #[command(flatten)]
    storage: storage::Args,
    #[command(flatten)]
    export: export::Args,
    #[command(flatten)]
    registries: registries::Args,
    #[command(flatten)]
    reach: Reach,
    #[command(flatten)]
    mirrors: mirrors::Args,
    #[command(flatten)]
    memory: Memory,
    /// How long the cause of a sandbox's end is kept
    #[arg(long, default_value = "7d", value_name = "TIME", value_parser = aenv_cli::units::seconds)]
    keep_ends: Option<u32>,
    /// How long its commands, their output and its console are kept, within that
    #[arg(long, default_value = "1d", value_name = "TIME", value_parser = aenv_cli::units::seconds)]
    keep_history: Option<u32>,
    /// How long checkpoints with no name outlast the last sandbox of their tree
    #[arg(long, default_value = "1h", value_name = "TIME", value_parser = aenv_cli::units::seconds)]
    keep_checkpoints: Option<u32>,
    #[command(flatten)]
    confinement: confinement::Args,
    #[command(flatten)]
    pub log: log::Args,
}

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Memory")]
struct Memory {
    /// The most that all VMMs together may hold [default: what the host has]
    #[arg(long, env = "AENV_MEMORY_LIMIT", value_name = "MIB", value_parser = clap::value_parser!(u32).range(128..))]
    memory_limit: Option<u32>,
    /// The most for guests and VMMs that are made ahead; 0 turns pools off [default: a tenth of the limit]
    #[arg(long, env = "AENV_POOL_MEMORY", value_name = "MIB")]
    pool_memory: Option<u32>,
    /// Pause sandboxes that are idle this long, until their next request; 0 is never
    #[arg(long, env = "AENV_IDLE_PAUSE", default_value_t = 0, value_name = "SECONDS")]
    idle_pause: u32,
    /// How long a create waits its turn when memory is short, before it gets 429
    #[arg(long, default_value_t = 20, value_name = "SECONDS")]
    admission_wait: u32,
}

/// What guests may reach.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Network")]
struct Reach {
    /// A private range that guests may reach, such as a registry's; may be repeated
    #[arg(long, value_name = "CIDR", value_parser = range)]
    allow_private: Vec<IpNet>,
    /// A further range that no guest may reach, such as a cluster's with public addresses; may be repeated
    #[arg(long, value_name = "CIDR", value_parser = range)]
    deny_range: Vec<IpNet>,
    /// A resolver for guests' queries; may be repeated [default: those of /etc/resolv.conf]
    #[arg(long, value_name = "ADDR", value_parser = resolver)]
    dns: Vec<SocketAddr>,
    /// Certificates in PEM to trust, besides the system's, when injecting headers into HTTPS
    #[arg(long, value_name = "FILE")]
    upstream_ca: Option<PathBuf>,
}

fn range(text: &str) -> Result<IpNet> {
    Ok(text.parse().or_else(|error| text.parse::<IpAddr>().map(IpNet::from).map_err(|_| error))?)
}

fn resolver(text: &str) -> Result<SocketAddr> {
    Ok(text.parse().or_else(|_| text.parse::<IpAddr>().map(|address| (address, 53).into()))?)
}

/// All the running parts of a server that has sandboxes, but for its listeners.
#[derive(Debug)]
pub struct Engine {
    pub control: ControlPlane,
    /// Absent on a single machine.
    pub enrolled: Option<Enrolled>,
    pub node: Node,
    pub platform: Platform,
    catalog: Catalog,
    network: Network,
    services: Services,
    jails: Jails,
    pub daemon: Daemon,
    _claim: Claim,
}

impl Engine {
    pub async fn start(
        data_dir: &DataDir,
        kernel: &Kernel,
        wanted: &runtime::Args,
        options: &Options,
        joining: Option<Joining<'_>>,
    ) -> Result<Self> {
        let claim = Claim::take(data_dir)?;
        let runtimes = runtime::choose(wanted, data_dir, Some(kernel)).await?.runtimes;
        let platform = runtimes.usual.platform().clone();
        if platform.runtime == RuntimeKind::QemuEmulated {
            eprintln!("notice: {}; `aenv doctor` says why", runtime::EMULATION_NOTICE);
        }
        if !platform.runtime.is_vm() {
            options.confinement.check_without_vms()?;
        }
        super::claim::allow_many_files()?;

        let disk_export = options.export.choose()?;
        let registries = options.registries.config()?;
        let (catalog, identity) = match &joining {
            Some(joining) => {
                joining.connect(data_dir).await.map(|(it, identity)| (it, Some(identity)))?
            }
            None => (super::catalog::open(data_dir).await?, None),
        };
        let membership = identity.as_ref().map(|identity| identity.membership.clone());
        let (storage, volumes) = options
            .storage
            .open(data_dir, &catalog, membership, options.registries.logins()?)
            .await?;
        let (store, volumes) = (Store::open(&storage.dir)?, volumes.reserving(storage.reserve));
        let authority = sharing::egress_authority(data_dir, &catalog).await?;
        let egress_certificate = authority.certificate_pem().to_owned();
        let mirror_roots = options.mirrors.roots()?;
        let (network, served) = network_config(data_dir, options, &authority)?;
        let settings = aenv_services::Settings {
            dir: data_dir.run().join("services"),
            network: served,
            volumes: volumes.location(),
        };
        let system = System {
            kernel: kernel.release.clone(),
            modules: kernel.modules_id.clone(),
            modules_bytes: fs::metadata(&kernel.modules_image)?.len(),
            agent: hex::encode(&Sha256::digest(AGENT)[..8]),
        };
        let boot = runtime::boot_files(kernel)?;
        let jails = options.confinement.jails(data_dir)?;

        let daemon = Daemon::start(data_dir, &options.log, Some(jails.clone())).await?;
        let taken = async {
            // Before its sandboxes are looked at, so that no other node takes one meanwhile.
            let enrolled = match joining.zip(identity) {
                Some((joining, identity)) => Some(joining.enrol(&catalog, identity).await?),
                None => None,
            };
            let network = Network::take_over(network).await?;
            let services = services::start(data_dir, &options.log, &jails, settings).await;
            if services.is_err() {
                network.shutdown().await;
            }
            anyhow::Ok((enrolled, network, services?))
        };
        let (enrolled, network, services) = match taken.await {
            Ok(taken) => taken,
            Err(error) => return daemon.abandon().await.and(Err(error)),
        };
        let (memory, bytes) = (&options.memory, |mib| u64::from(mib) * MIB);
        let duration = |seconds: u32| Duration::from_secs(seconds.into());
        let config = aenv_node::Config {
            catalog: catalog.clone(),
            store,
            disks: daemon.disks.clone(),
            network: network.clone(),
            services: services.clone(),
            volumes,
            runtimes,
            jails: jails.clone(),
            capacity: Capacity::of_this_host(memory.memory_limit.map(bytes)),
            tuning: Tuning {
                pool_bytes: memory.pool_memory.map(bytes),
                idle_seconds: memory.idle_pause,
                admission_wait: duration(memory.admission_wait),
                keep_checkpoints: options.keep_checkpoints.map(duration),
                keep_history: options.keep_history.map(duration),
                keep_ends: options.keep_ends.map(duration),
            },
            boot,
            system,
            modules_image: kernel.modules_image.clone(),
            egress_certificate,
            mirrors: options.mirrors.mirrors().for_guests(),
            mirror_roots,
            scratch: Scratch { dir: data_dir.run(), reserve: storage.reserve },
            registries,
            storage,
            disk_export,
            standing: enrolled.as_ref().map(|enrolled| enrolled.lease.standing()),
        };
        let node = match Node::open(config).await {
            Ok(node) => node,
            Err(error) => {
                services.abandon().await;
                network.shutdown().await;
                return daemon.abandon().await.and(Err(error.into()));
            }
        };
        services.tend(services::shelter(&jails));
        let fleet =
            enrolled.as_ref().map(|it| Fleet::new(catalog.clone(), it.identity.dialer.clone()));
        let control = ControlPlane::new(node.clone(), fleet, options.registries.image_policy());
        Ok(Self {
            control,
            enrolled,
            node,
            platform,
            catalog,
            network,
            services,
            jails,
            daemon,
            _claim: claim,
        })
    }

    pub fn gate(&self, first_key: Option<&str>, limits: access::Limits) -> Gate {
        Gate::new(self.catalog.clone(), first_key, Some(self.node.sandboxes.clone()), limits)
    }

    pub fn api(&self, gate: Gate, limits: aenv_api::Limits, domain: String, tls: bool) -> Api {
        let version = env!("CARGO_PKG_VERSION").into();
        let info = ServerInfo { version, platform: self.platform.clone(), domain, tls };
        Api { control: self.control.clone(), gate, limits, info }
    }

    /// Pauses every sandbox, and leaves nothing running or mounted. If some cannot be paused, as
    /// on a full disk, the process exits here and leaves those running for the next server.
    pub async fn stop(self) -> Result<()> {
        self.stop_or_exit(0).await
    }

    pub async fn stop_or_exit(self, status: i32) -> Result<()> {
        let Stopped { lost, left_running } = self.node.stop().await;
        if left_running > 0 {
            tracing::error!(
                "{left_running} sandboxes could not be paused, and are left running for the next server"
            );
            std::process::exit(if lost > 0 { 1 } else { status });
        }
        if let Some(enrolled) = &self.enrolled {
            enrolled.resign().await;
        }
        self.services.stop().await;
        self.network.shutdown().await;
        self.catalog.close().await;
        self.daemon.stop().await?;
        self.jails.unmount();
        if lost > 0 {
            bail!("{lost} sandboxes could not be paused and were lost; the log above says why");
        }
        Ok(())
    }
}

fn network_config(
    data_dir: &DataDir,
    Options { reach, confinement, mirrors, .. }: &Options,
    authority: &Authority,
) -> Result<(aenv_net::Config, ServiceConfig)> {
    let upstream_roots = reach.upstream_ca.as_deref().map(mirrors::certificates).transpose()?;
    let resolvers = Resolvers::or_the_systems(reach.dns.clone());
    let links = aenv_net::Config {
        instance: data_dir.instance(),
        open_ranges: reach.allow_private.clone(),
        closed_ranges: reach.deny_range.clone(),
        spare: SPARE_LINKS,
        mirrors: mirrors.mirrors(),
        rate: confinement.network_limit,
    };
    let services = ServiceConfig {
        open_ranges: links.open_ranges.clone(),
        closed_ranges: links.closed_ranges.clone(),
        mirrors: links.mirrors.clone(),
        resolvers: resolvers.context("cannot read the resolvers from /etc/resolv.conf")?,
        authority: authority.to_pem(),
        upstream_roots: upstream_roots.iter().flatten().map(|root| root.to_vec()).collect(),
    };
    Ok((links, services))
}
