//! Which runtimes this machine gets.

mod probe;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use aenv_cli::data_dir::DataDir;
use aenv_cli::failure::{self, hinted};
use aenv_setup::{Kernel, firecracker, gvisor, kvm, qemu};
use aenv_types::{RuntimeKind, causes};
use aenv_vmm::{Accelerator, Boot, Firecracker, Gvisor, Qemu, Runtime, Runtimes};
use anyhow::{Context, Result};
use clap::ValueEnum;
use sha2::{Digest, Sha256};

use crate::AGENT;

pub const EMULATION_NOTICE: &str = "virtual machines are emulated: they run some 20 times slower than on KVM, and emulation is no security boundary";
const OLDEST_QEMU: (u32, u32) = (8, 2);
const GET_QEMU: &str = "install QEMU 8.2 or later; on Debian 12, `apt-get install -t bookworm-backports qemu-system-x86`";
const WITHOUT_KVM: &str =
    "mend that, or do without KVM by choosing `--runtime gvisor` or `--runtime emulated`";
const GET_GVISOR: &str =
    "install the package `runsc`; on Debian 12, `apt-get install -t bookworm-backports runsc`";

#[derive(Clone, Debug, clap::Args)]
#[group(id = "runtime-args")]
pub struct Args {
    /// What runs guests, unless their template needs a virtual machine and this is gVisor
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
    /// Firecracker or QEMU if KVM works, else gVisor, else emulation
    Auto,
    /// gVisor, which needs no KVM
    Gvisor,
    Firecracker,
    /// QEMU on KVM if that works, else emulated
    Qemu,
    /// QEMU without KVM
    Emulated,
}

#[derive(Debug)]
pub struct Choice {
    pub runtimes: Runtimes,
    pub why: String,
    /// How to get a better runtime.
    pub mend: Option<String>,
}

pub fn boot_files(kernel: &Kernel) -> Result<Boot> {
    Ok(Boot { kernel: kernel.image.clone(), initramfs: kernel.initramfs(AGENT)?, agent: AGENT })
}

impl Choice {
    fn of(usual: Arc<dyn Runtime>, why: impl Into<String>, mend: Option<String>) -> Self {
        Self { runtimes: Runtimes { usual, others: Vec::new() }, why: why.into(), mend }
    }
}

/// Chooses the runtimes. If `kernel` is given, KVM and gVisor are trusted only once they have run a guest.
pub async fn choose(args: &Args, data_dir: &DataDir, kernel: Option<&Kernel>) -> Result<Choice> {
    let vm = choose_vm(args, data_dir, kernel).await;
    let is_emulated =
        |vm: &Choice| vm.runtimes.usual.platform().runtime == RuntimeKind::QemuEmulated;
    let mut choice = match args.runtime {
        Wanted::Gvisor => Choice {
            why: "it was asked for".into(),
            ..with_gvisor(find_gvisor(data_dir, kernel).await?, vm)?
        },
        Wanted::Auto if vm.as_ref().map_or_else(|_| kvm::inspect().is_err(), is_emulated) => {
            match find_gvisor(data_dir, kernel).await {
                Ok(gvisor) => with_gvisor(gvisor, vm)?,
                Err(error) => {
                    let Ok(Choice { runtimes, why, .. }) = vm else { return Err(error) };
                    let why = format!("{why}, and {}", causes(error.as_ref()));
                    Choice { runtimes, why, mend: failure::hint(&error).map(str::to_owned) }
                }
            }
        }
        _ => vm?,
    };
    // Each version that has ever run a guest here may have paused one.
    let kept = gvisor::kept(&data_dir.programs()).into_iter();
    choice
        .runtimes
        .others
        .extend(kept.map(gvisor_of).filter(|it| it.platform() != choice.runtimes.usual.platform()));
    Ok(choice)
}

fn gvisor_of(runsc: gvisor::Runsc) -> Arc<dyn Runtime> {
    Arc::new(Gvisor::new(runsc.binary, &runsc.version))
}

/// Makes `gvisor` the usual runtime, and keeps `vm` for the guests that need one.
fn with_gvisor(gvisor: Arc<dyn Runtime>, vm: Result<Choice>) -> Result<Choice> {
    let mut choice = Choice::of(gvisor, "there is no KVM", None);
    match vm {
        Ok(vm) => {
            choice.why = vm.why;
            choice.runtimes.others.push(vm.runtimes.usual);
        }
        // A host need not have a VMM. With one, the error is in the options.
        Err(_) if qemu::find()?.is_none_or(|it| (it.version.0, it.version.1) < OLDEST_QEMU) => {}
        Err(error) => return Err(error),
    }
    Ok(choice)
}

/// The first `runsc` on `PATH` that works, or else the last that did.
async fn find_gvisor(data_dir: &DataDir, kernel: Option<&Kernel>) -> Result<Arc<dyn Runtime>> {
    let (kept, mut problem) =
        (gvisor::kept(&data_dir.programs()), "gVisor's `runsc` is not installed".to_owned());
    for found in gvisor::installed() {
        let copy = kept.iter().find(|it| it.version == found.version);
        let (None, Some(kernel)) = (copy, kernel) else {
            return Ok(gvisor_of(copy.cloned().unwrap_or(found)));
        };
        match probe::gvisor(&*gvisor_of(found.clone()), data_dir, kernel).await {
            Ok(()) => {
                return Ok(gvisor_of(
                    found.keep(&data_dir.programs()).context("cannot keep a copy of runsc")?,
                ));
            }
            Err(error) => {
                problem = format!(
                    "runsc {} did not run a guest: {}",
                    found.version,
                    causes(error.as_ref())
                );
                tracing::warn!("{problem}");
            }
        }
    }
    kept.into_iter().next().map(gvisor_of).ok_or_else(|| hinted(problem, GET_GVISOR))
}

async fn choose_vm(args: &Args, data_dir: &DataDir, kernel: Option<&Kernel>) -> Result<Choice> {
    let emulated =
        |why: String, mend| Ok(Choice::of(find_qemu(args, Accelerator::Emulation)?, why, mend));
    if args.runtime == Wanted::Emulated {
        return emulated("it was asked for".into(), None);
    }
    let (problem, mend) = match kvm::inspect() {
        Err(problem) => (problem.to_string(), problem.mend()),
        Ok(()) => {
            let choice = on_kvm(args, data_dir)?;
            let Some(kernel) = kernel else { return Ok(choice) };
            match probe::vm(&*choice.runtimes.usual, data_dir, kernel).await {
                Ok(()) => return Ok(choice),
                Err(error) => {
                    let problem = format!("KVM did not boot a guest: {}", causes(error.as_ref()));
                    if args.runtime != Wanted::Gvisor {
                        return Err(hinted(problem, WITHOUT_KVM));
                    }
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
    let qemu = |why: &str, mend| Ok(Choice::of(find_qemu(args, Accelerator::Kvm)?, why, mend));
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
            Ok(Choice::of(Arc::new(runtime), "KVM works", None))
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
