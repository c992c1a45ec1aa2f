//! `qemu-storage-daemon`'s FUSE export of a qcow2 chain.
//!
//! The chain is the shortest that there is, one base under the writable overlay. Like our layers,
//! its files go through the host's cache and are never flushed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::not_started;

const DAEMON: &str = "qemu-storage-daemon";

/// A qcow2 chain. Its file names are relative, as QEMU would parse commas in the directory's path.
#[derive(Debug)]
pub struct Chain {
    dir: PathBuf,
    /// How the daemon reads and writes.
    pub aio: &'static str,
}

/// An export of a [`Chain`]. Dropping it ends the daemon, and deletes what was written.
#[derive(Debug)]
pub struct Export {
    pub path: PathBuf,
    overlay: PathBuf,
    daemon: Child,
}

impl Chain {
    pub async fn convert(image: &Path, dir: PathBuf) -> Result<Self> {
        fs::create_dir(&dir)?;
        std::os::unix::fs::symlink(image, dir.join("raw"))?;
        let mut chain = Self { dir, aio: "io_uring" };
        chain.tool("convert -f raw -O qcow2 raw base")?;
        fs::remove_file(chain.dir.join("raw"))?;
        // It is quicker with io_uring, where the host allows that.
        if chain.export().await.is_err() {
            chain.aio = "threads";
        }
        Ok(chain)
    }

    pub fn base(&self) -> PathBuf {
        self.dir.join("base")
    }

    pub async fn export(&self) -> Result<Export> {
        self.tool("create -f qcow2 -b base -F qcow2 overlay")?;
        let (path, log) = (self.dir.join("export"), self.dir.join("log"));
        File::create(&path)?;
        let file = |name| format!("driver=file,filename={name},aio={},cache.no-flush=on", self.aio);
        let arguments = format!(
            "--blockdev {},node-name=base-file,read-only=on --blockdev {},node-name=overlay-file \
             --blockdev driver=qcow2,node-name=base,file=base-file,read-only=on \
             --blockdev driver=qcow2,node-name=overlay,file=overlay-file,backing=base \
             --export type=fuse,id=export,node-name=overlay,mountpoint=export,writable=on",
            file("base"),
            file("overlay"),
        );
        let mut command = Command::new(DAEMON);
        command.args(arguments.split(' ')).current_dir(&self.dir);
        let daemon = command.stdin(Stdio::null()).stderr(File::create(&log)?).spawn();
        let daemon = daemon.map_err(|error| not_started(DAEMON, "qemu-utils", &error))?;
        let mut export = Export { path, overlay: self.dir.join("overlay"), daemon };
        while !fs::metadata(&export.path).is_ok_and(|mounted| mounted.len() > 0) {
            if export.daemon.try_wait()?.is_some() {
                bail!("{DAEMON} did not start: {}", fs::read_to_string(log)?.trim());
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(export)
    }

    fn tool(&self, arguments: &str) -> Result<()> {
        let run =
            Command::new("qemu-img").args(arguments.split(' ')).current_dir(&self.dir).output();
        let output = run.map_err(|error| not_started("qemu-img", "qemu-utils", &error))?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(())
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // Unlike a kill, this has it unmount.
        if let Ok(None) = self.daemon.try_wait() {
            let _ = kill_process(Pid::from_child(&self.daemon), Signal::TERM);
            let _ = self.daemon.wait();
        }
        let _ = fs::remove_file(&self.overlay);
    }
}
