//! Another namespace, which is all the internet that a test's guests can reach.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::namespace::ip;
use crate::{Background, isolate};

/// Every address of 198.51.100.0/24 and 10.99.0.0/24 answers there, and every name under `test`
/// resolves to 198.51.100.7, but for `broken.test`. Ports 80 and 443 reply with the request's headers.
#[derive(Debug)]
pub struct Internet {
    servers: Background,
    dir: tempfile::TempDir,
}

impl Internet {
    /// The test's own address on the way there.
    pub const HOST: &str = "203.0.113.1";
    pub const RESOLVER: &str = "198.51.100.53";

    pub fn start() -> Self {
        isolate();
        let dir = tempfile::tempdir().unwrap();
        let mut command = Command::new("unshare");
        command.args(["--net", "python3", "-c", include_str!("internet.py")]).current_dir(&dir);
        let mut servers = Background::spawn(command.stdout(Stdio::piped()));
        let mut line = String::new();
        BufReader::new(servers.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "ready\n");

        let pid = servers.0.id();
        ip(&format!("link add outside type veth peer name inside netns {pid}"));
        ip(&format!("address add {}/24 dev outside", Self::HOST));
        ip("link set outside up");
        for arguments in ["address add 203.0.113.2/24 dev inside", "link set inside up"] {
            let mut there = Command::new("nsenter");
            there.arg(format!("--net=/proc/{pid}/ns/net")).arg("ip");
            crate::output_of(there.args(arguments.split(' ')));
        }
        // Only these ranges lead anywhere: there is still no default route.
        for range in ["198.51.100.0/24", "10.99.0.0/24"] {
            ip(&format!("route add {range} via 203.0.113.2"));
        }
        Self { servers, dir }
    }

    /// The authority behind its HTTPS, for `api.example.test` and its address.
    pub fn authority(&self) -> impl AsRef<Path> + use<> {
        self.dir.path().join("ca.crt")
    }

    /// Has every server there give `text` for `/files/NAME`. `/moved/NAME` redirects to that.
    pub fn publish(&self, name: &str, text: &str) {
        std::fs::write(self.dir.path().join(name), text).unwrap();
    }

    /// While it is frozen nothing there answers.
    pub fn freeze(&self, frozen: bool) {
        let signal = if frozen { Signal::STOP } else { Signal::CONT };
        kill_process(Pid::from_child(&self.servers.0), signal).unwrap();
    }

    /// Every name that its resolver has been asked for.
    pub fn queries(&self) -> String {
        std::fs::read_to_string(self.dir.path().join("queries")).unwrap_or_default()
    }
}
