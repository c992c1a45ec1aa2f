//! `aenv setup`.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use aenv_cli::data_dir::DataDir;
use aenv_cli::failure::hinted;
use aenv_cli::local::LocalServer;
use aenv_client::{Client, Method, StatusCode};
use aenv_image::Source;
use aenv_setup::kernel::InstallError;
use aenv_setup::rootfs::{self, Recipe};
use aenv_setup::{Bundle, Kernel, KernelSource, firecracker, kvm};
use aenv_types::pull::PullRequest;
use aenv_types::{Startup, causes, random_hex};
use anyhow::{Context, Result, anyhow};
use tokio::net::TcpListener;
use tokio::task::block_in_place;

use crate::claim::Claim;
use crate::engine::{Engine, Options};
use crate::log::say;
use crate::runtime::Wanted;
use crate::{claim, edge, log, runtime, signals};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    runtime: runtime::Args,
    /// A guest kernel of your own [default: the one already set up, the package's, or the distribution's]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// That kernel's modules, laid out as in /lib/modules/RELEASE
    #[arg(long, value_name = "DIR", requires = "kernel")]
    modules: Option<PathBuf>,
    /// Do not make the template `base`
    #[arg(long)]
    no_base: bool,
    /// Also make the template `code-interpreter-v1`, with a Jupyter kernel
    #[arg(long)]
    code_interpreter: bool,
    /// Also make the template `docker`, in which systemd runs Docker, with Compose
    #[arg(long)]
    docker: bool,
    #[command(flatten)]
    log: log::Args,
}

pub async fn run(args: &Args, data_dir: &DataDir) -> Result<()> {
    claim::require_root("setup")?;
    args.log.start(tracing::Level::WARN)?;
    claim::create(data_dir)?;
    let kernel = block_in_place(|| install_kernel(args, data_dir))?;
    install_firecracker(&args.runtime, data_dir).await?;
    let choice = runtime::choose(&args.runtime, data_dir, Some(&kernel)).await?;
    say(&format!("runtime: {} ({})", choice.runtimes.usual.platform().runtime, choice.why));
    let wanted = [
        (Recipe::Base, !args.no_base),
        (Recipe::CodeInterpreter, args.code_interpreter),
        (Recipe::Docker, args.docker),
    ];
    let recipes: Vec<_> =
        wanted.into_iter().filter_map(|(recipe, wanted)| wanted.then_some(recipe)).collect();
    if !recipes.is_empty() {
        let make_all = async |client| {
            for recipe in recipes {
                let made = make_template(&client, data_dir, recipe).await;
                made.with_context(|| format!("cannot make the template `{}`", recipe.name()))?;
            }
            Ok(())
        };
        with_server(args, data_dir, &kernel, make_all).await?;
    }
    match LocalServer::on(data_dir.clone()) {
        Some(server) => say(&format!("ready: the server is running on {}", server.url)),
        None => say("ready: `sudo aenv serve` starts the server"),
    }
    Ok(())
}

/// The guest kernel for a server that is about to start, which needs no set-up after a package.
pub fn kernel(data_dir: &DataDir) -> Result<Kernel> {
    let Some(bundled) = Bundle::find(Bundle::kernel) else {
        return Ok(Kernel::load(&data_dir.kernel())?);
    };
    // Another server would be booting guests from the files that this replaces.
    let _claim = Claim::take(data_dir)?;
    Ok(Kernel::adopt(&data_dir.kernel(), &bundled)?)
}

fn install_kernel(args: &Args, data_dir: &DataDir) -> Result<Kernel> {
    let dir = data_dir.kernel();
    let is_served = LocalServer::on(data_dir.clone()).is_some();
    let kernel = match (&args.kernel, Kernel::load(&dir)) {
        (None, _) if !is_served && Bundle::find(Bundle::kernel).is_some() => kernel(data_dir)?,
        (None, Ok(kernel)) => kernel,
        (None, Err(_)) => match Kernel::install(&dir, &KernelSource::Distribution, &say) {
            Err(error @ InstallError::Distribution(_)) => {
                let hint = "install a release, which has a kernel, or give --kernel and --modules";
                return Err(hinted(causes(&error), hint));
            }
            installed => installed?,
        },
        // It would replace the files from which that server boots guests.
        (Some(_), _) if is_served => {
            let hint = "stop the server first";
            return Err(hinted("cannot change the kernel under a running server", hint));
        }
        (Some(image), _) => {
            let source =
                KernelSource::Files { image: image.clone(), modules: args.modules.clone() };
            Kernel::install(&dir, &source, &say)?
        }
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
    let hint = "install it by hand and give --firecracker, or use --runtime qemu";
    let installed =
        firecracker::install(&firecracker::Release::pinned(), &data_dir.programs()).await;
    installed.map(drop).map_err(|error| hinted(causes(&error), hint))
}

/// Goes through the server if one is running, and otherwise stands in for it.
async fn with_server(
    args: &Args,
    data_dir: &DataDir,
    kernel: &Kernel,
    work: impl AsyncFnOnce(Client) -> Result<()>,
) -> Result<()> {
    if let Some(server) = LocalServer::on(data_dir.clone()) {
        return work(Client::new(&server.url, &server.key()?)?).await;
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let key = random_hex::<20>();
    let client = Client::new(&edge::local_url(listener.local_addr()?), &key)?;
    let stop = signals::stop()?;
    let engine = Engine::start(data_dir, kernel, &args.runtime, &Options::default(), None).await?;
    let gate = engine.gate(Some(&key), Default::default());
    let api = engine.api(gate.clone(), Default::default(), "localhost".into(), false);
    let worked = tokio::select! {
        never = aenv_api::serve(listener, api, None) => match never {},
        worked = work(client) => worked,
        () = stop => Err(anyhow!("interrupted")),
    };
    gate.flush().await;
    let stopped = engine.stop().await;
    worked.and(stopped)
}

/// A template that has the name already is left alone: it may be the user's own.
async fn make_template(client: &Client, data_dir: &DataDir, recipe: Recipe) -> Result<()> {
    let name = recipe.name();
    match client.request(Method::GET, &format!("/templates/aliases/{name}"), None).await {
        Ok(_) => {
            say(&format!("template {name}: already there"));
            return Ok(());
        }
        Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => {}
        Err(error) => return Err(error.into()),
    }
    let bundled = Bundle::find(|bundle| bundle.image(recipe));
    if bundled.is_none() && recipe == Recipe::Base && !rootfs::can_build() {
        say("template base: not made, as that needs Debian or Ubuntu with mmdebstrap");
        say(
            "  hint: install.sh brings a ready one, and `aenv pull IMAGE --name base` takes any image",
        );
        return Ok(());
    }
    let layout = bundled.clone().unwrap_or_else(|| data_dir.images().join(name));
    let request = PullRequest {
        image: Source::Layout { dir: layout.clone(), tag: None }.to_string(),
        name: name.into(),
        memory_mib: Some(recipe.memory_mib()),
        startup: recipe.startup().map(|(command, ready)| Startup {
            command: command.into(),
            ready: ready.into(),
            ..Startup::default()
        }),
        ..PullRequest::default()
    };
    if bundled.is_none() {
        tokio::task::spawn_blocking(move || rootfs::build(recipe, &layout, &say)).await??;
    }
    aenv_cli::pull(client, &request).await?;
    client.share_template(name, true).await?;
    say(&format!("template {name}: made, for every team"));
    Ok(())
}
