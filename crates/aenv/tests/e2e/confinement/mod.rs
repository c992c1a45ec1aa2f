//! Guests that misbehave, and what holds them in.

mod agents;
mod ends;
mod jails;
mod limits;
mod neighbours;
mod users;
mod wedged;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use aenv_harness::{isolate, output_of};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

fn proc(pid: u32, name: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap()
}

fn field(status: &str, name: &str) -> String {
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
}

/// What a process holds that is no file's.
fn anonymous_mib(pid: u32) -> u64 {
    field(&proc(pid, "status"), "RssAnon").trim_end_matches(" kB").parse::<u64>().unwrap() / 1024
}

fn has_cgroup_v2() -> bool {
    Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
}

/// The directory of a process's group, with the hierarchies mounted in the usual places.
fn cgroup(pid: u32, controller: &str) -> PathBuf {
    let controller = if has_cgroup_v2() { "" } else { controller };
    let groups = proc(pid, "cgroup");
    let mut groups = groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let (_, path) = groups.find(|(names, _)| names.split(',').any(|it| it == controller)).unwrap();
    format!("/sys/fs/cgroup/{controller}{path}").into()
}

fn memory_limit_file(pid: u32) -> PathBuf {
    cgroup(pid, "memory").join(if has_cgroup_v2() { "memory.max" } else { "memory.limit_in_bytes" })
}

/// Two ports in the test's own namespace, for a server that has [`Sink::FLAG`].
struct Sink {
    received: Arc<AtomicU64>,
}

impl Sink {
    const FLAG: &str = "--allow-private=203.0.113.1";
    /// Reads all that it is sent.
    const TAKES: &str = "203.0.113.1 9000";
    /// Sends a mebibyte.
    const GIVES: &str = "203.0.113.1 9001";

    async fn start() -> Self {
        isolate();
        output_of(Command::new("ip").args(["address", "add", "203.0.113.1/32", "dev", "lo"]));
        let bind = |address: &str| TcpListener::bind(address.replace(' ', ":"));
        let (takes, gives) = (bind(Self::TAKES).await.unwrap(), bind(Self::GIVES).await.unwrap());
        let received = Arc::<AtomicU64>::default();
        let count = Arc::clone(&received);
        tokio::spawn(async move {
            let mut buffer = vec![0; 1 << 16];
            while let Ok((mut stream, _)) = takes.accept().await {
                while let Ok(length @ 1..) = stream.read(&mut buffer).await {
                    count.fetch_add(length as u64, Ordering::Relaxed);
                }
            }
        });
        tokio::spawn(async move {
            while let Ok((mut stream, _)) = gives.accept().await {
                stream.write_all(&vec![7; 1 << 20]).await.unwrap();
            }
        });
        Self { received }
    }

    fn received(&self) -> u64 {
        self.received.load(Ordering::Relaxed)
    }
}
