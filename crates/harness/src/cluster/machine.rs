//! One `aenv serve`, and the network namespace that stands for its machine.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal};
use tempfile::TempDir;

use super::HUB;
use crate::namespace::ip;
use crate::server::Leftovers;
use crate::storage::{point_at_minio, scratch};
use crate::{Background, binary, eventually, output_of};

/// A gateway or a node of a test's cluster. Dropping it kills all that runs on it.
#[derive(Debug)]
pub struct Machine {
    number: usize,
    pub flags: Vec<String>,
    process: Option<Child>,
    namespace: Background,
    dir: TempDir,
}

impl Machine {
    pub(super) fn new(number: usize, flags: &[&str]) -> Self {
        let mut holder = Command::new("unshare");
        holder.args(["--net", "sh", "-c", "echo; exec sleep infinity"]).stdout(Stdio::piped());
        let mut namespace = Background::spawn(&mut holder);
        BufReader::new(namespace.0.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        let flags = flags.iter().map(|&flag| flag.to_owned()).collect();
        let machine = Self { number, flags, process: None, namespace, dir: scratch("machine-") };

        let (hub_end, pid) = (format!("192.0.2.{}", 4 * number + 1), machine.namespace.0.id());
        ip(&format!("link add machine{number} type veth peer name uplink netns {pid}"));
        ip(&format!("address add {hub_end}/30 dev machine{number}"));
        ip(&format!("link set machine{number} up"));
        for line in [
            "link set lo up".to_owned(),
            format!("address add {}/30 dev uplink", machine.address()),
            "link set uplink up".to_owned(),
            format!("route add 192.0.2.0/24 via {hub_end}"),
        ] {
            output_of(machine.command("ip").args(line.split(' ')));
        }
        machine
    }

    /// Makes a command that runs in this machine's network namespace.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/proc/{}/ns/net", self.namespace.0.id())).arg(program);
        command
    }

    pub fn address(&self) -> String {
        format!("192.0.2.{}", 4 * self.number + 2)
    }

    pub fn url(&self) -> String {
        format!("http://{}:8000", self.address())
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir().join("log")).unwrap_or_default()
    }

    /// Starts its server, and waits until that answers `path`.
    pub async fn start(&mut self, path: &str) {
        let output = File::options().create(true).append(true).open(self.dir().join("log"));
        let mut command = self.command(binary());
        point_at_minio(&mut command).env("AWS_ENDPOINT_URL", format!("http://{HUB}:9000"));
        if self.flags.iter().any(|flag| flag == "--role=gateway") {
            command.env_remove("AENV_RUNTIME").env_remove("AENV_FIRECRACKER");
        }
        command.env("AENV_CONFIG", "/dev/null").arg("serve").arg("--data-dir").arg(self.dir());
        let mut process = command.args(&self.flags).stderr(output.unwrap()).spawn().unwrap();
        let status = || -> std::io::Result<[u8; 12]> {
            let (mut stream, mut line) = (TcpStream::connect((self.address(), 8000))?, [0; 12]);
            write!(stream, "GET {path} HTTP/1.0\r\n\r\n")?;
            stream.read_exact(&mut line).map(|()| line)
        };
        eventually("the server answers", async || {
            assert!(process.try_wait().unwrap().is_none(), "it did not start:\n{}", self.log());
            status().is_ok_and(|line| line.ends_with(b"200"))
        })
        .await;
        self.process = Some(process);
    }

    /// Signals its server, and waits for that to end.
    pub async fn end(&mut self, signal: Signal) -> ExitStatus {
        let mut process = self.process.take().unwrap();
        rustix::process::kill_process(Pid::from_child(&process), signal).unwrap();
        eventually("the server has ended", async || process.try_wait().unwrap().is_some()).await;
        process.wait().unwrap()
    }

    /// Kills its server, its disk daemon and its VMMs. Its disk is kept.
    pub fn switch_off(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
        Leftovers { dir: self.dir() }.remove();
    }

    /// Describes the machine's processes, mounts and control groups besides the server.
    pub fn leftovers(&self) -> Vec<String> {
        Leftovers { dir: self.dir() }.describe()
    }

    pub fn daemon(&self) -> Option<u32> {
        Leftovers { dir: self.dir() }.daemon()
    }

    pub fn vmms(&self) -> BTreeSet<u32> {
        Leftovers { dir: self.dir() }.vmms()
    }

    /// While it is cut off its packets vanish, in both directions, and nobody is told.
    pub fn cut_off(&self, is_cut: bool) {
        let rules = match is_cut {
            true => {
                "add table inet cut; \
                add chain inet cut in { type filter hook input priority -500; }; \
                add rule inet cut in iifname uplink drop; \
                add chain inet cut out { type filter hook postrouting priority 500; }; \
                add rule inet cut out oifname uplink drop"
            }
            false => "delete table inet cut",
        };
        output_of(self.command("nft").arg(rules));
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.switch_off();
        if std::thread::panicking() {
            eprintln!("--- the log of {} ---\n{}", self.address(), self.log());
        }
    }
}
