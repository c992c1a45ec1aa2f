//! The same guest on the same VMM, over plain files, with no server, daemon or jail in between.

use std::sync::Arc;
use std::time::Instant;

use aenv_disks::Disks;
use aenv_net::{Authority, Link, Network};
use aenv_types::network::Egress;
use aenv_types::{Machine, Manifest, Platform, RuntimeKind, agent};
use aenv_vmm::{Files, Jails, Known, Runtime, Spec, Vm};
use anyhow::{Context, Result};
use futures_util::future::{join_all, try_join_all};
use tempfile::TempDir;

use super::direct::Agent;
use super::measure::Measure;
use super::report::Samples;
use super::rig::{COMMAND, start};
use crate::data_dir::DataDir;
use crate::failure::hinted;
use crate::server::runtime::{self, Wanted};

pub struct Baseline {
    runtime: Arc<dyn Runtime>,
    machine: Machine,
    devices: Vec<u8>,
    network: Network,
    jails: Jails,
    files: TempDir,
}

impl Baseline {
    pub async fn prepare(
        args: &runtime::Args,
        data_dir: &DataDir,
        disks: &Disks,
        manifest: &Manifest,
    ) -> Result<Self> {
        let memory = manifest.memory.as_ref().context("this snapshot has no memory to restore")?;
        let mut args = args.clone();
        if args.runtime == Wanted::Auto {
            args.runtime = match memory.platform.runtime {
                RuntimeKind::Firecracker => Wanted::Firecracker,
                RuntimeKind::QemuKvm => Wanted::Qemu,
                RuntimeKind::QemuEmulated => Wanted::Emulated,
            };
        }
        let runtime = runtime::choose(&args, data_dir, None).await?.runtime;
        if *runtime.platform() != memory.platform {
            let problem = format!(
                "the server runs {}, and the baselines would run {}",
                memory.platform,
                runtime.platform()
            );
            return Err(hinted(problem, "give this command the server's runtime options"));
        }

        let files = TempDir::with_prefix_in("bench-", data_dir.run())?;
        let machine = manifest.machine;
        let stacks = [
            ("disk", &manifest.disk[..], machine.disk_bytes()),
            ("memory", &memory.layers, machine.memory_bytes()),
            ("modules", std::slice::from_ref(&memory.system.modules), memory.system.modules_bytes),
        ];
        for (name, layers, size) in stacks {
            disks.flatten(layers, size, &files.path().join(name)).await?;
        }
        let devices = disks.read_small(&memory.devices).await?;
        let jails = Jails::mount(&files.path().join("jails"))?;
        let network = aenv_net::Config {
            mirrors: Default::default(),
            instance: format!("{}b", data_dir.instance()),
            open_ranges: Vec::new(),
            resolvers: Vec::new(),
            spare: 0,
            authority: Authority::load_or_create(files.path(), "unused")?,
            upstream_roots: Vec::new(),
            rate: None,
        };
        Ok(Self {
            runtime,
            machine,
            devices,
            network: Network::start(network).await?,
            jails,
            files,
        })
    }

    pub fn platform(&self) -> &Platform {
        self.runtime.platform()
    }

    async fn link(&self) -> Result<Link> {
        Ok(self.network.take(&Egress::closed()).await?)
    }

    /// Gives a guest that has run the first command, and when its vCPUs began to run.
    async fn restore(&self, link: Link) -> Result<(Bare, Instant)> {
        let file = |name| self.files.path().join(name);
        let (disk, modules, memory, changes) =
            (file("disk"), file("modules"), file("memory"), file("changes"));
        let spec = Spec {
            machine: self.machine,
            jails: &self.jails,
            uid: None,
            namespace: link.namespace(),
        };
        let files = Files { disk: &disk, modules: &modules, drives: Vec::new(), changes: &changes };
        let waiting =
            self.runtime.spawn(&spec, Known::Everything { files: &files, memory: &memory }).await?;
        let vm = waiting.load(self.machine, &files, &memory, &self.devices).await?;
        let running = Instant::now();
        let mut agent = Agent(link.dialer().dial(agent::PORT).await?);
        agent.run(COMMAND).await?;
        Ok((Bare { vm, agent, _link: link }, running))
    }

    /// It writes to the one disk, so it must be the last.
    pub async fn used_guest(&self) -> Result<Bare> {
        Ok(self.restore(self.link().await?).await?.0)
    }

    pub async fn round(&self, samples: &mut Samples) -> Result<()> {
        let link = self.link().await?;
        let clock = start().await;
        let (mut bare, running) = self.restore(link).await?;
        samples.add(Measure::BareFirstResult, clock.elapsed());
        samples.add(Measure::BareRestore, running - clock);

        // The first save also maps in every page that the guest has not touched. Timing the second
        // leaves that out, as for a guest that was booted and not restored.
        for timed in [false, true] {
            let clock = start().await;
            bare.vm.stop().await?;
            bare.vm.save_stock().await?;
            if timed {
                samples.add(Measure::StockSave, clock.elapsed());
            }
            bare.vm.proceed().await?;
        }
        bare.end().await;
        Ok(())
    }

    pub async fn burst(&self, samples: &mut Samples, count: u32) -> Result<()> {
        let links = try_join_all((0..count).map(|_| self.link())).await?;
        let clock = start().await;
        let guests = try_join_all(links.into_iter().map(|link| self.restore(link))).await?;
        samples.add(Measure::BareBurst, clock.elapsed());
        join_all(guests.into_iter().map(|guest| guest.0.end())).await;
        Ok(())
    }

    pub async fn finish(self) {
        self.network.shutdown().await;
    }
}

pub struct Bare {
    vm: Box<dyn Vm>,
    pub agent: Agent,
    _link: Link,
}

impl Bare {
    pub fn pid(&self) -> u32 {
        self.vm.process().pid()
    }

    pub async fn end(self) {
        self.vm.process().kill();
        self.vm.process().ended().await;
    }
}
