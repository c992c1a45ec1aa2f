//! The disk daemon as a process of its own, which a crash of the server does not end.

use std::fs::{self, File};
use std::process::Stdio;

use aenv_disks::{DaemonConfig, Disks};
use anyhow::{Context, Result, bail};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

use crate::data_dir::DataDir;

/// The daemon's own `main`.
pub fn run(data_dir: &DataDir) -> Result<()> {
    rustix::process::setsid().context("cannot leave the server's session")?;
    super::start_log(tracing::Level::INFO)?;
    let config = DaemonConfig::new(data_dir.store(), data_dir.run());
    Ok(aenv_disks::run_daemon(&config, || println!("ready"))?)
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
            bail!(
                "the disk daemon did not start: {}",
                fs::read_to_string(log)?.trim().trim_start_matches("error: ")
            );
        }
        Ok(Self { disks: Disks::connect(&data_dir.run()).await?, process })
    }

    pub async fn stop(mut self) -> Result<()> {
        if self.process.try_wait()?.is_none() {
            self.disks.shutdown().await.context("cannot end the disk daemon")?;
        }
        self.process.wait().await?;
        Ok(())
    }
}
