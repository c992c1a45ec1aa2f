//! `aenv setup`.

use std::path::{Path, PathBuf};

use aenv_host::rootfs::{self, Recipe};
use aenv_host::{Kernel, KernelSource, firecracker, kvm};
use aenv_types::causes;
use aenv_types::pull::{PullEvent, PullRequest};
use anyhow::{Context, Result, bail};
use tokio::task::block_in_place;

use super::engine::{Engine, Reach};
use super::runtime::{self, Wanted};
use super::{claim, serve};
use crate::data_dir::DataDir;
use crate::failure::hinted;
use crate::local::LocalServer;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    runtime: runtime::Args,
    /// A guest kernel of your own [default: the one already set up, or the distribution's]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// That kernel's modules, laid out as in /lib/modules/RELEASE
    #[arg(long, value_name = "DIR", requires = "kernel")]
    modules: Option<PathBuf>,
    /// Do not make the template `base`
    #[arg(long)]
    no_base: bool,
}

fn say(step: &str) {
    eprintln!("{step}");
}

pub async fn run(args: &Args, data_dir: &DataDir) -> Result<()> {
    claim::require_root("setup")?;
    super::start_log(tracing::Level::WARN)?;
    claim::create(data_dir)?;
    let kernel = block_in_place(|| install_kernel(args, data_dir))?;
    install_firecracker(&args.runtime, data_dir).await?;
    let choice = runtime::choose(&args.runtime, data_dir, Some(&kernel)).await?;
    say(&format!("runtime: {} ({})", choice.runtime.platform().runtime, choice.why));
    if !args.no_base {
        make_template(args, data_dir, &kernel).await.context("cannot make the template `base`")?;
    }
    say("ready: `sudo aenv serve` starts the server");
    Ok(())
}

fn install_kernel(args: &Args, data_dir: &DataDir) -> Result<Kernel> {
    let dir = data_dir.kernel();
    let kernel = match (&args.kernel, Kernel::load(&dir)) {
        (None, Ok(kernel)) => kernel,
        (None, Err(_)) => Kernel::install(&dir, &KernelSource::Distribution, &say)?,
        // It would replace the files from which that server boots guests.
        (Some(_), _) if LocalServer::on(data_dir.clone()).is_some() => {
            return Err(hinted(
                "cannot change the kernel under a running server",
                "stop the server first",
            ));
        }
        (Some(image), _) => Kernel::install(
            &dir,
            &KernelSource::Files { image: image.clone(), modules: args.modules.clone() },
            &say,
        )?,
    };
    runtime::boot_files(&kernel)?;
    say(&format!("guest kernel: {}", kernel.release));
    Ok(kernel)
}

async fn install_firecracker(args: &runtime::Args, data_dir: &DataDir) -> Result<()> {
    let wanted =
        matches!(args.runtime, Wanted::Auto | Wanted::Firecracker) && kvm::inspect().is_ok();
    if !wanted || firecracker::find(args.firecracker.as_deref(), &data_dir.programs())?.is_some() {
        return Ok(());
    }
    say(&format!("downloading Firecracker {}", firecracker::VERSION));
    match firecracker::install(&firecracker::Release::pinned(), &data_dir.programs()).await {
        Ok(_) => Ok(()),
        Err(error) => Err(hinted(
            causes(&error),
            "install it by hand and give --firecracker, or use --runtime qemu",
        )),
    }
}

/// Goes through the server if one is running, and otherwise stands in for it.
async fn make_template(args: &Args, data_dir: &DataDir, kernel: &Kernel) -> Result<()> {
    let (name, recipe) = ("base", Recipe::Base);
    let layout = data_dir.images().join(name);
    if let Some(server) = LocalServer::on(data_dir.clone()) {
        return through_server(&server, name, || build(recipe, name, &layout)).await;
    }
    let catalog = aenv_catalog::Catalog::open(&data_dir.catalog()).await?;
    let filter = aenv_catalog::BuildFilter { template: Some(name), ..Default::default() };
    let exists = !catalog.builds(&filter, &aenv_catalog::PageRequest::ALL).await?.items.is_empty();
    catalog.close().await;
    if exists {
        say(&format!("template {name}: already there"));
        return Ok(());
    }
    let request = build(recipe, name, &layout)?;
    let stop = serve::stop_signal()?;
    let engine = Engine::start(data_dir, kernel, &args.runtime, &Reach::default()).await?;
    let pulled = async {
        let mut events = engine.control.pull(request).await?;
        while let Some(event) = events.recv().await {
            show(event)?;
        }
        Ok(())
    };
    let pulled = tokio::select! {
        pulled = pulled => pulled,
        () = stop => Err(anyhow::anyhow!("interrupted")),
    };
    let stopped = engine.stop().await;
    pulled.and(stopped)
}

async fn through_server(
    _: &LocalServer,
    _: &str,
    _: impl FnOnce() -> Result<PullRequest>,
) -> Result<()> {
    bail!("a server is running")
}

fn build(recipe: Recipe, name: &str, layout: &Path) -> Result<PullRequest> {
    block_in_place(|| rootfs::build(recipe, layout, &say))?;
    let image = format!("oci:{}:latest", layout.display());
    Ok(PullRequest { image, name: name.into(), cpus: None, memory_mib: None, credentials: None })
}

fn show(event: PullEvent) -> Result<()> {
    match event {
        PullEvent::Resolved { .. } => say("converting the image"),
        PullEvent::Layer { .. } => {}
        PullEvent::Booting => say("booting it once"),
        PullEvent::Done { name, .. } => say(&format!("template {name}: made")),
        PullEvent::Failed { message, hint: Some(hint) } => return Err(hinted(message, hint)),
        PullEvent::Failed { message, hint: None } => bail!(message),
    }
    Ok(())
}
