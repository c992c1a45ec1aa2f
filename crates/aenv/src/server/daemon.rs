//! The disk daemon as a process of its own, which a crash of the server does not end.

use std::fs::{self, File};
use std::process::Stdio;

use aenv_disks::{DaemonError, Disks};
use aenv_types::causes;
use anyhow::{Context, Result, anyhow};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

use super::storage;
use crate::data_dir::DataDir;
use crate::failure::hinted;

/// The daemon's own `main`.
pub fn run(data_dir: &DataDir) -> Result<()> {
    rustix::process::setsid().context("cannot leave the server's session")?;
    super::start_log(tracing::Level::INFO)?;
    let config = storage::daemon_config(data_dir)?;
    aenv_disks::run_daemon(&config, || println!("ready")).map_err(|error| {
        let hint = if let DaemonError::Store(error) = &error { error.hint() } else { None };
        hint.map_or_else(|| anyhow!(causes(&error)), |hint| hinted(causes(&error), hint))
    })
}

#[derive(Debug)]
pub struct Daemon {
    pub disks: Disks,
    process: Child,
}

impl Daemon {
    /// Starts one, after ending the one that a crashed server left.
    pub async fn start(data_dir: &DataDir) -> Result<Self> {
        if let Ok(leftover) = Disks::connect(&data_dir.run()).await {
            leftover.shutdown().await.context("cannot end the previous disk daemon")?;
            leftover.closed().await;
        }
        let log = data_dir.run().join("disks.log");
        let mut process = Command::new(std::env::current_exe()?)
            .arg("disk-daemon")
            .arg("--data-dir")
            .arg(data_dir.path())
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(File::create(&log)?)
            .spawn()
            .context("cannot start the disk daemon")?;
        if process
            .stdout
            .as_mut()
            .context("the disk daemon has no output")?
            .read_u8()
            .await
            .is_err()
        {
            process.wait().await?;
            let log = fs::read_to_string(log)?;
            let why = log
                .rsplit_once("\nerror: ")
                .map_or(log.trim_start_matches("error: "), |(_, why)| why);
            return Err(anyhow!("the disk daemon did not start: {}", why.trim()));
        }
        let daemon = Self { disks: Disks::connect(&data_dir.run()).await?, process };
        match storage::remember_store(data_dir) {
            Ok(()) => Ok(daemon),
            Err(error) => daemon.stop().await.and(Err(error)),
        }
    }

    pub async fn stop(mut self) -> Result<()> {
        if self.process.try_wait()?.is_none() {
            self.disks.shutdown().await.context("cannot end the disk daemon")?;
        }
        self.process.wait().await?;
        Ok(())
    }
}
