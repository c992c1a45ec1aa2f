//! `aenv docker`.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use aenv_client::Client;
use aenv_docker::{Engine, Size};
use anyhow::{Context, Result, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::net::{UnixListener, UnixSocket, UnixStream};

use crate::global::{Global, Output};
use crate::{build, print};

const BACKLOG: u32 = 1024;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Where to listen [default: aenv-docker.sock in $XDG_RUNTIME_DIR, or else in your home]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// The run that its containers belong to [default: one for this host and socket]
    #[arg(long, value_name = "NAME")]
    run: Option<String>,
    /// The vCPUs of a container without --cpus
    #[arg(long, default_value_t = 2, value_name = "N")]
    cpu: u32,
    /// The memory of a container without --memory
    #[arg(long, default_value_t = 4096, value_name = "MIB")]
    memory: u32,
}

pub async fn run(client: Client, args: Args, global: &Global) -> Result<()> {
    let usual = || {
        let directory =
            std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).or_else(std::env::home_dir);
        Some(directory?.join("aenv-docker.sock"))
    };
    let socket = std::path::absolute(
        args.socket.or_else(usual).context("there is no home directory: give --socket")?,
    )?;
    let address = format!("unix://{}", socket.to_str().context("the socket's path is not UTF-8")?);
    let run = args.run.unwrap_or_else(|| {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        format!("docker-{host}-{}", hex::encode(&Sha256::digest(&address)[..4]))
    });
    // Each container and each of its commands has connections of its own.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    let interrupted = build::interruption()?;
    let listener =
        listen(&socket).await.with_context(|| format!("cannot listen on {}", socket.display()))?;
    let serve = async {
        let engine =
            Engine::open(client, run.clone(), Size { cpus: args.cpu, memory_mib: args.memory })
                .await?;
        // With BuildKit on, Docker's client builds through a plugin that needs a real engine.
        if global.output == Some(Output::Json) {
            print::line(json!({"DOCKER_HOST": address, "DOCKER_BUILDKIT": "0"}))?;
        } else {
            print::line(format_args!(
                "export DOCKER_HOST={} DOCKER_BUILDKIT=0",
                shlex::try_quote(&address)?
            ))?;
        }
        print::note(format_args!("containers belong to the run `{run}`, and outlive this process"));
        match engine.serve(listener).await {}
    };
    let served = interrupted.run_until_cancelled(serve).await;
    let _ = fs::remove_file(&socket);
    served.unwrap_or(Ok(()))
}

/// Whoever can open the socket acts with this user's key, so it is closed to others before it listens.
async fn listen(path: &Path) -> Result<UnixListener> {
    if path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket()) {
        match UnixStream::connect(path).await {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path)?,
            _ => bail!("another process is listening there"),
        }
    }
    let socket = UnixSocket::new_stream()?;
    socket.bind(path)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    Ok(socket.listen(BACKLOG)?)
}
