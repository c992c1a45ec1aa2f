//! A server of the benchmark's own, whose cache it may empty.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::time::Duration;

use aenv_cli::data_dir::DataDir;
use aenv_cli::local::LocalServer;
use aenv_client::Client;
use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal};
use tempfile::TempDir;
use tokio::process::{Child, Command};

#[derive(Debug)]
pub struct Scratch {
    data_dir: DataDir,
    /// Further flags for `aenv serve`.
    pub flags: Vec<String>,
    /// Replaces the S3 endpoint of the environment.
    pub endpoint: Option<String>,
    process: Option<Child>,
    _dir: TempDir,
}

impl Scratch {
    /// Makes a data directory that links to the kernel and the programs in `real`.
    pub fn beside(real: &DataDir) -> Result<Self> {
        aenv_setup::Kernel::load(&real.kernel())?;
        let dir = TempDir::with_prefix_in("bench-", real.path())?;
        let data_dir = DataDir::new(Some(dir.path()))?;
        aenv_server::claim::create(&data_dir)?;
        for part in [DataDir::kernel, DataDir::programs] {
            std::os::unix::fs::symlink(part(real), part(&data_dir))?;
        }
        Ok(Self { data_dir, flags: Vec::new(), endpoint: None, process: None, _dir: dir })
    }

    /// Starts the server afresh, with nothing in its cache or in its memory.
    pub async fn start_cold(&mut self, prefetch: bool) -> Result<Client> {
        self.stop().await?;
        match fs::remove_dir_all(self.data_dir.store().join("cache")) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
            _ => {}
        }
        let log = self.data_dir.path().join("log");
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["serve", "--listen", "127.0.0.1:0", "--data-dir"]).arg(self.data_dir.path());
        // A pool would fetch and start guests of its own while the first is timed.
        command.args(["--pool-memory", "0"]);
        command.args(&self.flags).args((!prefetch).then_some("--no-prefetch"));
        if let Some(endpoint) = &self.endpoint {
            command.env_remove("AWS_ENDPOINT").env_remove("AWS_ENDPOINT_URL_S3");
            command.env("AWS_ENDPOINT_URL", endpoint);
        }
        let process = command.env_remove("AENV_DOMAIN").stderr(File::create(&log)?).spawn()?;
        let process = self.process.insert(process);
        while process.try_wait()?.is_none() {
            if let Some(server) = LocalServer::on(self.data_dir.clone()) {
                return Ok(Client::new(&server.url, &server.key()?)?);
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        bail!("the benchmark's server did not start: {}", fs::read_to_string(log)?.trim());
    }

    pub async fn stop(&mut self) -> Result<()> {
        let Some(mut process) = self.process.take() else { return Ok(()) };
        if let Some(pid) = process.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            rustix::process::kill_process(pid, Signal::TERM)?;
        }
        process.wait().await.map(drop).context("cannot stop the benchmark's server")
    }
}
