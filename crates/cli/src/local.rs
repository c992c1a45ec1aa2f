//! How the commands find a server on this machine without being told.
//!
//! A server writes its address into its data directory, and links that from `/run/aenv`.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::data_dir::DataDir;
use crate::failure::hinted;

const LINKS: &str = "/run/aenv";

#[derive(Debug, Serialize, Deserialize)]
struct Address {
    url: String,
    pid: u32,
    /// A loopback address means something else in each network namespace.
    network: u64,
}

fn this_network() -> u64 {
    fs::metadata("/proc/thread-self/ns/net").map_or(0, |namespace| namespace.ino())
}

#[derive(Debug)]
pub struct LocalServer {
    pub url: String,
    pub pid: u32,
    pub data_dir: DataDir,
}

impl LocalServer {
    /// The server that is running on `data_dir`.
    pub fn on(data_dir: DataDir) -> Option<Self> {
        let address: Address = serde_json::from_slice(&fs::read(data_dir.address()).ok()?).ok()?;
        let is_here = address.network == this_network()
            && Path::new(&format!("/proc/{}", address.pid)).exists();
        is_here.then_some(Self { url: address.url, pid: address.pid, data_dir })
    }

    /// The server on `given`, or else the one on the default directory, or else the only one.
    pub fn find(given: Option<&Path>) -> Result<Self> {
        let data_dir = DataDir::new(given)?;
        if let Some(server) = Self::on(data_dir.clone()) {
            return Ok(server);
        }
        let start = "start one with `sudo aenv serve`, or name one with AENV_URL and AENV_API_KEY";
        if given.is_some() {
            let problem = format!("no server is running on {}", data_dir.path().display());
            return Err(hinted(problem, start));
        }
        let links = fs::read_dir(LINKS).into_iter().flatten().flatten();
        let mut servers: Vec<_> =
            links.filter_map(|link| Self::on(DataDir::new(Some(&link.path())).ok()?)).collect();
        if servers.len() > 1 {
            let dirs: Vec<_> =
                servers.iter().map(|server| server.data_dir.path().display().to_string()).collect();
            let hint = format!("give --data-dir as one of {}", dirs.join(", "));
            return Err(hinted("several servers are running here", hint));
        }
        servers.pop().ok_or_else(|| hinted("no server is running on this machine", start))
    }

    pub fn key(&self) -> Result<String> {
        let path = self.data_dir.key();
        let key = fs::read_to_string(&path).map_err(|error| {
            let hint = "it belongs to whoever ran `sudo aenv serve`; use sudo, or set AENV_API_KEY";
            hinted(format!("cannot read the API key in {}: {error}", path.display()), hint)
        })?;
        Ok(key.trim().to_owned())
    }
}

/// Lets the commands find this process's server, until it is dropped.
#[derive(Debug)]
pub struct Announcement([PathBuf; 2]);

impl Announcement {
    pub fn make(data_dir: &DataDir, url: &str) -> Result<Self> {
        let address =
            Address { url: url.to_owned(), pid: std::process::id(), network: this_network() };
        let link = Path::new(LINKS).join(data_dir.instance());
        let write = || -> io::Result<()> {
            fs::create_dir_all(LINKS)?;
            // What killed servers have left.
            for stale in fs::read_dir(LINKS)?.flatten().map(|entry| entry.path()) {
                if stale == link || !stale.exists() {
                    let _ = fs::remove_file(stale);
                }
            }
            std::os::unix::fs::symlink(data_dir.path(), &link)?;
            let partial = data_dir.address().with_extension("partial");
            fs::write(&partial, serde_json::to_vec(&address)?)?;
            fs::rename(partial, data_dir.address())
        };
        write().context("cannot record the server's address")?;
        #[cfg(target_os = "linux")]
        let _ = tell_systemd();
        Ok(Self([data_dir.address(), link]))
    }
}

/// The protocol of `Type=notify`, so that `systemctl start` returns once the server answers.
/// The variable may be left from some other service, so a failure counts for nothing.
#[cfg(target_os = "linux")]
pub fn tell_systemd() -> io::Result<()> {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixDatagram};

    let Some(socket) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match socket.as_encoded_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name)?,
        _ => SocketAddr::from_pathname(socket)?,
    };
    UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address).map(drop)
}

impl Drop for Announcement {
    fn drop(&mut self) {
        for path in &self.0 {
            let _ = fs::remove_file(path);
        }
    }
}
