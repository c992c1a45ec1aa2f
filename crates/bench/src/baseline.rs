//! The same guest on the same VMM, over plain files, with no server, daemon or jail in between.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_cli::data_dir::DataDir;
use aenv_cli::failure::hinted;
use aenv_disks::Disks;
use aenv_disks::Export;
use aenv_net::{Link, Network};
use aenv_server::runtime::{self, Wanted};
use aenv_types::network::Egress;
use aenv_types::{Machine, Manifest, Platform, RuntimeKind, agent};
use aenv_vmm::{Files, Jails, Known, Restore, Runtime, Spec, Vm};
use anyhow::{Context, Result};
use futures_util::future::{join_all, try_join_all};
use tempfile::TempDir;

use crate::direct::Agent;
use crate::measure::{COMMAND, Measure, start};
use crate::report::Samples;

/// Restores guests straight on the VMM, to compare the server's times with.
pub struct Baseline {
    runtime: Arc<dyn Runtime>,
    machine: Machine,
    devices: Vec<u8>,
    network: Network,
    jails: Jails,
    files: TempDir,
    /// The disk as gVisor reads it.
    tree: Option<Export>,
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
                RuntimeKind::Gvisor => Wanted::Gvisor,
                RuntimeKind::QemuKvm => Wanted::Qemu,
                RuntimeKind::QemuEmulated => Wanted::Emulated,
            };
        }
        let runtime = runtime::choose(&args, data_dir, None).await?.runtimes.usual;
        if *runtime.platform() != memory.platform {
            let (served, own) = (&memory.platform, runtime.platform());
            let problem = format!("the server runs {served}, and the baselines would run {own}");
            return Err(hinted(problem, "give this command the server's runtime options"));
        }

        let files = TempDir::with_prefix_in("bench-", data_dir.run())?;
        let machine = manifest.machine;
        let stacks = [
            ("disk", &manifest.disk[..], machine.disk_bytes()),
            ("memory", &memory.layers, memory.platform.runtime.memory_file_bytes(machine)),
            ("modules", std::slice::from_ref(&memory.system.modules), memory.system.modules_bytes),
        ];
        for (name, layers, size) in stacks {
            disks.flatten(layers, size, &files.path().join(name)).await?;
        }
        let devices = disks.read_small(&memory.devices).await?;
        let tree = match memory.platform.runtime.is_vm() {
            true => None,
            false => Some(disks.tree(&manifest.disk, machine.disk_bytes()).await?),
        };
        let jails = Jails::mount(&files.path().join("jails"))?;
        let network = aenv_net::Config {
            mirrors: Default::default(),
            instance: format!("{}b", data_dir.instance()),
            open_ranges: Vec::new(),
            closed_ranges: Vec::new(),
            spare: 0,
            rate: None,
        };
        Ok(Self {
            runtime,
            machine,
            devices,
            network: Network::start(network).await?,
            jails,
            files,
            tree,
        })
    }

    pub fn platform(&self) -> &Platform {
        self.runtime.platform()
    }

    /// The template's disk, as a plain file.
    pub fn disk(&self) -> PathBuf {
        self.files.path().join("disk")
    }

    async fn link(&self) -> Result<Link> {
        Ok(self.network.take(&Egress::closed()).await?)
    }

    /// Restores a guest and runs the first command. Also returns when its vCPUs began to run.
    async fn restore(&self, link: Link) -> Result<(Bare, Instant)> {
        let file = |name| self.files.path().join(name);
        let (disk, modules, memory, changes) =
            (file("disk"), file("modules"), file("memory"), file("changes"));
        let (machine, devices) = (self.machine, &self.devices);
        let spec = Spec { machine, jails: &self.jails, uid: None, namespace: link.namespace() };
        let disk = self.tree.as_ref().map_or(&*disk, Export::path);
        let files = Files { disk, modules: &modules, drives: Vec::new(), changes: &changes };
        let mut waiting =
            self.runtime.spawn(&spec, Known::Everything { files: &files, memory: &memory }).await?;
        waiting.map(Restore { machine, files: &files, memory: &memory, devices }).await?;
        let vm = waiting.run().await?;
        let running = Instant::now();
        let mut agent = match vm.agent_port() {
            Some(port) => Agent(Box::new(port.dial().await?)),
            None => Agent(Box::new(link.dialer().dial(agent::PORT).await?)),
        };
        agent.run(COMMAND).await?;
        Ok((Bare { vm, agent, _link: link }, running))
    }

    /// Returns a guest that has run the first command. All bare guests share one disk file, so only
    /// the last may write to it.
    pub async fn used_guest(&self) -> Result<Bare> {
        Ok(self.restore(self.link().await?).await?.0)
    }

    pub async fn round(&self, samples: &mut Samples) -> Result<()> {
        // The server's guests run several times in each round, which keeps the host's caches warm
        // for them. Without this run, the baseline alone would start from cold ones.
        self.used_guest().await?.end().await;
        let link = self.link().await?;
        let clock = start().await;
        let (mut bare, running) = self.restore(link).await?;
        let first_result = clock.elapsed();
        samples.add(Measure::BareFirstResult, first_result);
        samples.add(Measure::BareRestore, running - clock);

        let first_save = bare.time_save().await?;
        if self.platform().runtime == RuntimeKind::Firecracker {
            samples.add(Measure::DiffSave, first_save);
            samples.add(Measure::DiffSaveAndFirstResult, first_save + first_result);
        } else {
            // The first full save also maps in every page that the guest has not touched. Timing
            // the second leaves that out, as for a guest that was booted and not restored.
            bare.vm.proceed().await?;
            samples.add(Measure::StockSave, bare.time_save().await?);
        }
        bare.end().await;
        Ok(())
    }

    /// Times `count` restores at once, until the last has its first result.
    pub async fn burst(&self, count: u32) -> Result<Duration> {
        let links = try_join_all((0..count).map(|_| self.link())).await?;
        let clock = start().await;
        let guests = try_join_all(links.into_iter().map(|link| self.restore(link))).await?;
        let time = clock.elapsed();
        join_all(guests.into_iter().map(|guest| guest.0.end())).await;
        Ok(time)
    }

    pub async fn finish(self) {
        self.network.shutdown().await;
    }
}

/// A guest that runs without the server.
pub struct Bare {
    vm: Box<dyn Vm>,
    pub agent: Agent,
    _link: Link,
}

impl Bare {
    pub fn pid(&self) -> u32 {
        self.vm.process().pid()
    }

    /// Times stopping the guest and the VMM's own save of it. The guest is left stopped.
    pub async fn time_save(&mut self) -> Result<Duration> {
        let clock = start().await;
        self.vm.stop().await?;
        self.vm.save_stock().await?;
        Ok(clock.elapsed())
    }

    pub async fn end(self) {
        self.vm.process().kill();
        self.vm.process().ended().await;
    }
}
