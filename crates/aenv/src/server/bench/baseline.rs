//! The same guest on the same VMM, over plain files, with no server, daemon or jail in between.

use std::sync::Arc;

use aenv_net::{Authority, Link, Network};
use aenv_store::Store;
use aenv_types::network::Egress;
use aenv_types::{Machine, Manifest, Platform, RuntimeKind, agent};
use aenv_vmm::{Jails, Runtime, Spec};
use anyhow::{Context, Result, ensure};
use serde_json::json;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::report::{Measure, Samples};
use super::{COMMAND, GAP};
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
        store: &Store,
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
            aenv_disks::flatten(store, layers, size, &files.path().join(name))?;
        }
        let devices = store.get(&memory.devices)?;
        let jails = Jails::mount(&files.path().join("jails"))?;
        let network = aenv_net::Config {
            instance: format!("{}b", data_dir.instance()),
            open_ranges: Vec::new(),
            resolvers: Vec::new(),
            spare: 0,
            authority: Authority::load_or_create(files.path(), "unused")?,
            upstream_roots: Vec::new(),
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

    pub async fn round(&self, samples: &mut Samples) -> Result<()> {
        let link = self.network.take(&Egress::closed()).await?;
        let file = |name| self.files.path().join(name);
        let (disk, modules, memory, changes) =
            (file("disk"), file("modules"), file("memory"), file("changes"));
        let namespace = link.namespace();
        let spec = Spec {
            machine: self.machine,
            jails: &self.jails,
            uid: None,
            namespace,
            disk: &disk,
            modules: &modules,
            changes: &changes,
        };

        let clock = super::report::start(GAP).await;
        let mut vm = self.runtime.restore(&spec, &memory, &self.devices).await?;
        samples.add(Measure::BareRestore, clock);
        run_command(&link).await?;
        samples.add(Measure::BareFirstResult, clock);

        // The first save also maps in every page that the guest has not touched. Timing the second
        // leaves that out, as for a guest that was booted and not restored.
        for timed in [false, true] {
            let clock = super::report::start(GAP).await;
            vm.stop().await?;
            vm.save_stock().await?;
            if timed {
                samples.add(Measure::StockSave, clock);
            }
            vm.proceed().await?;
        }
        vm.process().kill();
        vm.process().ended().await;
        Ok(())
    }

    pub async fn finish(self) {
        self.network.shutdown().await;
    }
}

/// Asks the agent directly, in HTTP/1.0, which ends the reply by closing the connection.
async fn run_command(link: &Link) -> Result<()> {
    let message =
        json!({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", COMMAND]}, "stdin": false})
            .to_string();
    let frame =
        [&[0][..], &u32::try_from(message.len())?.to_be_bytes(), message.as_bytes()].concat();
    let head = format!(
        "POST /process.Process/Start HTTP/1.0\r\ncontent-type: application/connect+json\r\ncontent-length: {}\r\n\r\n",
        frame.len()
    );
    let mut stream = link.dialer().dial(agent::PORT).await?;
    stream.write_all(&[head.as_bytes(), &frame].concat()).await?;
    let mut reply = Vec::new();
    // The result is there with the end event. Waiting for the close would slow the baseline.
    while !String::from_utf8_lossy(&reply).contains(r#""exited":true"#) {
        ensure!(
            stream.read_buf(&mut reply).await? > 0,
            "the command failed: {}",
            reply.escape_ascii()
        );
    }
    Ok(())
}
