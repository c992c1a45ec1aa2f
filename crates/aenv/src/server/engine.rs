//! Building the parts that run sandboxes, and taking them down again.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use aenv_api::{Api, Key};
use aenv_catalog::Catalog;
use aenv_control::Control;
use aenv_host::Kernel;
use aenv_net::{Authority, Network};
use aenv_node::{Capacity, Node, Tuning};
use aenv_store::Store;
use aenv_types::server::ServerInfo;
use aenv_types::{MIB, Platform, RuntimeKind, System};
use aenv_vmm::Jails;
use aenv_volumes::Volumes;
use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use rustix::process::{Resource, Rlimit};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use sha2::{Digest, Sha256};

use super::claim::Claim;
use super::daemon::Daemon;
use super::{AGENT, export, registries, runtime, storage};
use crate::data_dir::DataDir;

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
    memory: Memory,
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
}

/// What guests may reach.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Network")]
struct Reach {
    /// A private range that guests may reach, such as a package mirror's; may be repeated
    #[arg(long, value_name = "CIDR", value_parser = range)]
    allow_private: Vec<IpNet>,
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

#[derive(Debug)]
pub struct Engine {
    control: Control,
    pub node: Node,
    pub platform: Platform,
    catalog: Catalog,
    network: Network,
    pub daemon: Daemon,
    _claim: Claim,
}

impl Engine {
    pub async fn start(
        data_dir: &DataDir,
        kernel: &Kernel,
        wanted: &runtime::Args,
        options: &Options,
    ) -> Result<Self> {
        let claim = Claim::take(data_dir)?;
        let runtime = runtime::choose(wanted, data_dir, Some(kernel)).await?.runtime;
        let platform = runtime.platform().clone();
        if platform.runtime == RuntimeKind::QemuEmulated {
            eprintln!("notice: {}; `aenv doctor` says why", runtime::EMULATION_NOTICE);
        }
        // Each sandbox and each of its connections holds descriptors.
        let most = rustix::process::getrlimit(Resource::Nofile).maximum;
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;

        let storage = options.storage.settle(data_dir)?;
        let disk_export = options.export.choose(platform.runtime)?;
        let registries = options.registries.config()?;
        let catalog = Catalog::open(&data_dir.catalog()).await?;
        let store = Store::open(&data_dir.store())?;
        let volumes = Volumes::open(&data_dir.volumes())?;
        let authority = Authority::load_or_create(&data_dir.authorities(), "egress")?;
        let egress_certificate = authority.certificate_pem().to_owned();
        let network = network_config(data_dir, &options.reach, authority)?;
        let system = System {
            kernel: kernel.release.clone(),
            modules: kernel.modules_id.clone(),
            modules_bytes: fs::metadata(&kernel.modules_image)?.len(),
            agent: hex::encode(&Sha256::digest(AGENT)[..8]),
        };
        let boot = runtime::boot_files(kernel)?;
        // This ends the VMMs of a crashed server, which must go before the daemon that serves them.
        let jails =
            Jails::mount(&data_dir.run().join("jails")).context("cannot mount the jails")?;

        let daemon = Daemon::start(data_dir).await?;
        let network = match Network::start(network).await {
            Ok(network) => network,
            Err(error) => return daemon.stop().await.and(Err(error.into())),
        };
        let (memory, bytes) = (&options.memory, |mib| u64::from(mib) * MIB);
        let config = aenv_node::Config {
            catalog: catalog.clone(),
            store,
            disks: daemon.disks.clone(),
            network: network.clone(),
            volumes,
            runtime,
            jails,
            capacity: Capacity::of_this_host(memory.memory_limit.map(bytes)),
            tuning: Tuning {
                pool_bytes: memory.pool_memory.map(bytes),
                idle_seconds: memory.idle_pause,
            },
            boot,
            system,
            modules_image: kernel.modules_image.clone(),
            egress_certificate,
            scratch: data_dir.run(),
            registries,
            storage,
            disk_export,
        };
        let node = match Node::open(config).await {
            Ok(node) => node,
            Err(error) => {
                network.shutdown().await;
                return daemon.stop().await.and(Err(error.into()));
            }
        };
        let control = Control::new(catalog.clone(), node.clone());
        Ok(Self { control, node, platform, catalog, network, daemon, _claim: claim })
    }

    pub fn api(&self, key: String, domain: String, tls: bool) -> Api {
        let version = env!("CARGO_PKG_VERSION").into();
        let info = ServerInfo { version, platform: self.platform.clone(), domain, tls };
        Api { control: self.control.clone(), key: Key(key), info }
    }

    /// Pauses every sandbox, and leaves nothing running or mounted.
    pub async fn stop(self) -> Result<()> {
        let lost = self.node.stop().await;
        self.network.shutdown().await;
        self.catalog.close().await;
        self.daemon.stop().await?;
        if lost > 0 {
            bail!("{lost} sandboxes could not be paused and were lost; the log above says why");
        }
        Ok(())
    }
}

fn network_config(
    data_dir: &DataDir,
    reach: &Reach,
    authority: Authority,
) -> Result<aenv_net::Config> {
    let mut upstream_roots = Vec::new();
    if let Some(file) = &reach.upstream_ca {
        let roots = CertificateDer::pem_file_iter(file).and_then(Iterator::collect);
        upstream_roots = roots.with_context(|| format!("cannot read {}", file.display()))?;
        if upstream_roots.is_empty() {
            bail!("{} holds no certificate in PEM", file.display());
        }
    }
    Ok(aenv_net::Config {
        instance: data_dir.instance(),
        open_ranges: reach.allow_private.clone(),
        resolvers: reach.dns.clone(),
        spare: SPARE_LINKS,
        authority,
        upstream_roots,
    })
}
