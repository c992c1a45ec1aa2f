//! A machine with KVM and ublk, for a host that has neither.
//!
//! The lab is a sandbox whose emulated processor has AMD's virtualisation, so that KVM loads in
//! it. It holds the very test program that starts it. It proves behaviour, not speed.

use std::io::Write;
use std::path::PathBuf;

use aenv_client::{Command, Event, Method, Sandbox};
use serde_json::{Value, json};

use crate::{Image, Layer, Seed, Server, Shell, output_of};

#[derive(Debug)]
pub struct Lab {
    pub machine: Sandbox,
    kvm: bool,
    _server: Server,
}

impl Lab {
    /// A layer with those of the host's programs, in `/usr/bin`.
    pub fn programs(names: &[&str]) -> Layer {
        names.iter().fold(Layer::default(), |layer, name| {
            let mut find = std::process::Command::new("sh");
            let path =
                PathBuf::from(output_of(find.args(["-c", r#"command -v "$0""#, name])).trim());
            layer.program(&format!("/usr/bin/{name}"), path)
        })
    }

    /// `contents` is given the outer server, and says what the lab has besides busybox and the tests.
    pub async fn start(
        cpus: u32,
        memory_mib: u32,
        variables: Value,
        contents: impl FnOnce(&Server) -> Layer,
    ) -> Self {
        let flags = ["--runtime=emulated", "--qemu-cpu=EPYC,+svm,+npt", "--disk-export=fuse"];
        let server = Server::with(Seed::Tiny, &flags).await;
        let contents =
            contents(&server).program("/usr/bin/tests", std::env::current_exe().unwrap());
        let image = Image::tiny().and(contents);
        server.pull_sized(&image, "lab", cpus, memory_mib).await.unwrap();
        let options = json!({"timeout": 4 * 3600, "envVars": variables});
        let machine = server.create("lab", options).await.unwrap();
        let lab = Self { machine, kvm: false, _server: server };
        lab.load("ublk_drv", "/dev/ublk-control").await;
        lab
    }

    /// Gives the lab KVM, and keeps its programs off the first of its two or more vCPUs.
    ///
    /// Whenever any vCPU restores its FPU, QEMU's `cpu_clear_ignne` rewrites a word of the first
    /// one's flags without a lock. That word also says whether nested paging is on, so a guest
    /// that is entered or left there at that moment crashes, or takes the lab with it.
    pub async fn with_kvm(mut self) -> Self {
        self.kvm = true;
        self.load_kvm().await;
        self
    }

    async fn load_kvm(&self) {
        // Every command is a child of the agent, and inherits its vCPUs.
        self.machine.sh("taskset -a -p -c 1-$(($(nproc) - 1)) $PPID").await;
        let allowed = self.machine.sh("grep Cpus_allowed_list /proc/self/status | cut -f2").await;
        assert!(allowed.starts_with('1'), "a new command may run on vCPUs {allowed}");
        self.load("kvm_amd", "/dev/kvm").await;
    }

    async fn load(&self, module: &str, device: &str) {
        let modprobe = r#""$(cat /proc/sys/kernel/modprobe)""#;
        self.machine.sh(&format!("{modprobe} -q -- {module}; test -e {device}")).await;
    }

    /// Ends the lab unwarned, and boots its disk as it was at that instant, without its page cache.
    pub async fn cut_power(&self) {
        // QEMU cannot load the state of an emulated vCPU that was running a guest of its own.
        let stop_vmms = r#"for p in /proc/[0-9]*; do
            if ls -l $p/fd 2>&- | grep -q kvm-vm; then kill -STOP ${p#/proc/}; fi; done; sleep 1"#;
        self.machine.sh(stop_vmms).await;
        // The program may not live to exit, as its own file goes with the rest.
        self.machine.run("workload cut-power").await.unwrap();
        self.machine.pause().await.unwrap();
        let reboot = json!({"memory": false, "timeout": 4 * 3600});
        self.machine.request(Method::POST, "/connect", Some(&reboot)).await.unwrap();
        self.load("ublk_drv", "/dev/ublk-control").await;
        if self.kvm {
            self.load_kvm().await;
        }
    }

    /// Runs those of the tests whose names contain one of `names`, ignored or not, and shows their
    /// output as it comes. It fails the test unless there are some and they all pass.
    pub async fn pass(&self, names: impl IntoIterator<Item = &str>) {
        let options = ["--test-threads=1", "--include-ignored", "--skip=cli::", "--skip=_pass_on_"];
        let command = Command::new("/usr/bin/tests", options.into_iter().chain(names));
        let mut tests = self.machine.start(&command).await.unwrap();
        let mut printed = Vec::new();
        let end = loop {
            match tests.next().await.unwrap() {
                Event::Stdout(bytes) | Event::Stderr(bytes) | Event::Pty(bytes) => {
                    std::io::stderr().write_all(&bytes).unwrap();
                    printed.extend(bytes);
                }
                Event::End(end) => break end,
            }
        };
        assert_eq!(end.code, 0);
        assert!(!String::from_utf8_lossy(&printed).contains("running 0 tests"));
    }
}
