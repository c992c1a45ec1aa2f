//! Which VMM this machine gets.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_cli::data_dir::DataDir;
use aenv_cli::failure::hinted;
use aenv_setup::{Kernel, firecracker, kvm, qemu};
use aenv_types::{MIB, Machine, causes};
use aenv_vmm::{Accelerator, Boot, Files, Firecracker, Jails, Qemu, Runtime, Spec};
use anyhow::{Context, Result, anyhow, bail};
use clap::ValueEnum;
use rustix::thread::UnshareFlags;
use sha2::{Digest, Sha256};

use crate::AGENT;

pub const EMULATION_NOTICE: &str = "guests are emulated: they run some 20 times slower than on KVM, and emulation is no security boundary";
const OLDEST_QEMU: (u32, u32) = (8, 2);
const GET_QEMU: &str = "install QEMU 8.2 or later; on Debian 12, `apt-get install -t bookworm-backports qemu-system-x86`";
/// A guest on KVM is up in about a second, and in some tens when that KVM is itself emulated.
const PROBE_LIMIT: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, clap::Args)]
#[group(id = "runtime-args")]
pub struct Args {
    /// The VMM
    #[arg(long, env = "AENV_RUNTIME", default_value = "auto")]
    pub runtime: Wanted,
    /// Firecracker's binary, with its jailer beside it [default: the one from `aenv setup`, or on PATH]
    #[arg(long, env = "AENV_FIRECRACKER", value_name = "FILE")]
    pub firecracker: Option<PathBuf>,
    /// The processor that QEMU shows to guests, as its `-cpu` takes it
    #[arg(long, env = "AENV_QEMU_CPU", value_name = "MODEL")]
    pub qemu_cpu: Option<String>,
    /// One processor for a mixed fleet: a named model for QEMU, a template's JSON file for Firecracker
    #[arg(long, env = "AENV_CPU_TEMPLATE", value_name = "TEMPLATE", conflicts_with = "qemu_cpu")]
    pub cpu_template: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Wanted {
    /// Firecracker if KVM works, else QEMU
    Auto,
    Firecracker,
    /// QEMU on KVM if that works, else emulated
    Qemu,
    /// QEMU without KVM
    Emulated,
}

#[derive(Debug)]
pub struct Choice {
    pub runtime: Arc<dyn Runtime>,
    pub why: String,
    /// How to get a better runtime.
    pub mend: Option<String>,
}

pub fn boot_files(kernel: &Kernel) -> Result<Boot> {
    Ok(Boot { kernel: kernel.image.clone(), initramfs: kernel.initramfs(AGENT)? })
}

/// Chooses the runtime. If `kernel` is given, KVM is trusted only once it has booted that kernel.
pub async fn choose(args: &Args, data_dir: &DataDir, kernel: Option<&Kernel>) -> Result<Choice> {
    let emulated = |why: String, mend| {
        Ok(Choice { runtime: find_qemu(args, Accelerator::Emulation)?, why, mend })
    };
    if args.runtime == Wanted::Emulated {
        return emulated("it was asked for".into(), None);
    }
    let (problem, mend) = match kvm::inspect() {
        Err(problem) => (problem.to_string(), problem.mend()),
        Ok(()) => {
            let choice = on_kvm(args, data_dir)?;
            let Some(kernel) = kernel else { return Ok(choice) };
            match confirm(&*choice.runtime, data_dir, kernel).await {
                Ok(()) => return Ok(choice),
                Err(error) => {
                    let problem = format!("KVM did not boot a guest: {}", causes(error.as_ref()));
                    (problem, "in a virtual machine, turn on nested virtualisation".into())
                }
            }
        }
    };
    if args.runtime == Wanted::Firecracker {
        return Err(hinted(format!("Firecracker needs KVM, and {problem}"), mend));
    }
    emulated(problem, Some(mend))
}

fn on_kvm(args: &Args, data_dir: &DataDir) -> Result<Choice> {
    let qemu = |why: &str, mend| {
        Ok(Choice { runtime: find_qemu(args, Accelerator::Kvm)?, why: why.into(), mend })
    };
    if args.runtime == Wanted::Qemu {
        return qemu("it was asked for, and KVM works", None);
    }
    let get = "`sudo aenv setup` downloads it";
    match firecracker::find(args.firecracker.as_deref(), &data_dir.programs())? {
        Some(_) if args.qemu_cpu.is_some() => Err(hinted(
            "--qemu-cpu is for QEMU, and this host gets Firecracker",
            "add --runtime qemu",
        )),
        Some(found) => {
            let (binary, jailer) = (found.binary.canonicalize()?, found.jailer.canonicalize()?);
            let mut runtime = Firecracker::new(binary, jailer, &found.version);
            if let Some(file) = &args.cpu_template {
                let template = read_template(file).map_err(|error| {
                    let problem = format!("cannot read the CPU template {file}: {error}");
                    hinted(problem, "Firecracker takes a file in JSON, as its releases have them")
                })?;
                let name = hex::encode(&Sha256::digest(template.to_string())[..6]);
                runtime = runtime.with_cpu_template(&name, template);
            }
            Ok(Choice { runtime: Arc::new(runtime), why: "KVM works".into(), mend: None })
        }
        None if args.runtime == Wanted::Firecracker => {
            Err(hinted("Firecracker is not installed", get))
        }
        None => qemu("KVM works, but Firecracker is not installed", Some(get.into())),
    }
}

fn find_qemu(args: &Args, accelerator: Accelerator) -> Result<Arc<dyn Runtime>> {
    let found =
        qemu::find()?.ok_or_else(|| hinted("qemu-system-x86_64 is not installed", GET_QEMU))?;
    let version = (found.version.0, found.version.1);
    if version < OLDEST_QEMU {
        let ((major, minor), (least_major, least_minor)) = (version, OLDEST_QEMU);
        let problem = format!("QEMU {major}.{minor} is older than {least_major}.{least_minor}");
        return Err(hinted(problem, GET_QEMU));
    }
    let qemu = Qemu::new(found.binary, version, accelerator, args.qemu_cpu.as_deref());
    let Some(template) = &args.cpu_template else { return Ok(Arc::new(qemu)) };
    let model = template.split(',').next().unwrap_or_default();
    if ["", "host", "max"].contains(&model) || model.contains('/') || model.ends_with(".json") {
        return Err(hinted(
            format!("`{template}` cannot be QEMU's CPU template"),
            "give a model that is the same on every host, from `qemu-system-x86_64 -cpu help`",
        ));
    }
    Ok(Arc::new(qemu.with_cpu_template(template)))
}

fn read_template(file: &str) -> Result<serde_json::Value> {
    Ok(serde_json::from_slice(&fs::read(file)?)?)
}

/// Some hosts have a `/dev/kvm` that makes machines in which no kernel runs. A success is
/// remembered for as long as the host's kernel and processor are the same.
async fn confirm(runtime: &dyn Runtime, data_dir: &DataDir, kernel: &Kernel) -> Result<()> {
    let record = data_dir.private().join("kvm-confirmed");
    let host = rustix::system::uname().release().to_string_lossy().into_owned();
    let what = format!("{} on {host} boots {}\n", runtime.platform(), kernel.release);
    if fs::read_to_string(&record).is_ok_and(|confirmed| confirmed == what) {
        return Ok(());
    }
    let scratch = tempfile::tempdir_in(data_dir.run())?;
    let blank = scratch.path().join("blank");
    File::create(&blank)?.set_len(MIB)?;
    let (jails, namespace) = (Jails::mount(&scratch.path().join("jails"))?, empty_namespace()?);
    let machine = Machine { memory_mib: 256, ..Machine::default() };
    let spec = Spec { machine, jails: &jails, uid: None, namespace: namespace.as_fd() };
    let files =
        Files { disk: &blank, modules: &kernel.modules_image, drives: Vec::new(), changes: &blank };
    let vm = runtime.boot(&spec, &files, &boot_files(kernel)?).await?;
    // The guest's init complains of the blank disk, which is proof enough that it runs.
    let spoke =
        tokio::time::timeout(PROBE_LIMIT, vm.process().console().shows("aenv: fatal:")).await;
    vm.process().kill();
    let end = vm.process().ended().await;
    if spoke != Ok(true) {
        bail!("{end}");
    }
    Ok(fs::write(record, what)?)
}

fn empty_namespace() -> Result<OwnedFd> {
    let made = std::thread::spawn(|| {
        // SAFETY: the table of file descriptors stays shared, and this thread ends here.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
        File::open("/proc/thread-self/ns/net").map(OwnedFd::from)
    });
    let namespace = made.join().map_err(|_| anyhow!("the thread panicked"))?;
    namespace.context("cannot make a network namespace")
}
