//! What a server has on the host besides itself, which outlives it if it is killed.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::mount::UnmountFlags;
use rustix::process::{Pid, Signal};
use sha2::{Digest, Sha256};

use super::Server;

const END_LIMIT: Duration = Duration::from_secs(10);

/// Sends SIGKILL, and waits until it has had its effect.
pub fn kill(pid: u32) {
    let _ = rustix::process::kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), Signal::KILL);
    let began = Instant::now();
    while runs(pid) && began.elapsed() < END_LIMIT {
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Whether any thread of the process is left.
pub fn runs(pid: u32) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.any(|thread| stat(&thread.path()).first().is_some_and(|state| state != "Z"))
}

/// The fields that follow the program's name.
fn stat(process: &Path) -> Vec<String> {
    let stat = fs::read_to_string(process.join("stat")).unwrap_or_default();
    let fields = stat.rsplit_once(") ").map_or("", |(_, fields)| fields);
    fields.split(' ').filter(|field| !field.is_empty()).map(str::to_owned).collect()
}

impl Server {
    /// Has the server exit as for an upgrade, and fails the test unless that goes well.
    pub fn leave(&mut self) {
        let status = self.signal(Signal::USR2);
        assert!(status.success(), "the server ended with {status}");
    }

    pub fn daemon(&self) -> Option<u32> {
        Leftovers { dir: &self.dir }.daemon()
    }

    pub fn services(&self) -> Option<u32> {
        Leftovers { dir: &self.dir }.listener_in("services")
    }

    pub fn leftovers(&self) -> Vec<String> {
        Leftovers { dir: &self.dir }.describe()
    }
}

/// The processes, mounts and control groups of the server whose data directory is `dir`.
pub(crate) struct Leftovers<'a> {
    pub dir: &'a Path,
}

impl Leftovers<'_> {
    /// The process id of its disk daemon, if one listens.
    pub fn daemon(&self) -> Option<u32> {
        self.listener_in("diskd")
    }

    fn listener_in(&self, name: &str) -> Option<u32> {
        let dir = File::open(self.dir.join("private/run").join(name)).ok()?;
        let socket = UnixStream::connect(format!("/proc/self/fd/{}/socket", dir.as_raw_fd()));
        let peer = rustix::net::sockopt::socket_peercred(socket.ok()?).ok()?;
        Some(peer.pid.as_raw_nonzero().get().cast_unsigned())
    }

    pub fn vmms(&self) -> BTreeSet<u32> {
        let jails = fs::read_dir(self.dir.join("private/run/jails")).unwrap().flatten();
        let pids = jails.filter_map(|jail| fs::read_to_string(jail.path().join("pid")).ok());
        pids.filter_map(|pid| pid.parse().ok()).collect()
    }

    /// Its processes, mounts and control groups, in words. A server that has stopped has none.
    pub fn describe(&self) -> Vec<String> {
        let processes = self.processes().into_iter().map(|pid| format!("process {pid}"));
        let paths = self.mounts().into_iter().chain(self.cgroups());
        processes.chain(paths.map(|path| path.display().to_string())).collect()
    }

    pub fn remove(&self) {
        self.processes().into_iter().for_each(kill);
        for mount in self.mounts() {
            let _ = rustix::mount::unmount(&mount, UnmountFlags::DETACH);
        }
        for group in self.cgroups() {
            let _ = fs::remove_dir(group);
        }
    }

    fn processes(&self) -> Vec<u32> {
        // A number that was noted long ago may be another program's by now.
        let vmm = |jail: fs::DirEntry| {
            let read = |name| fs::read_to_string(jail.path().join(name)).ok();
            let pid: u32 = read("pid")?.parse().ok()?;
            (stat(Path::new(&format!("/proc/{pid}"))).get(19) == Some(&read("started")?))
                .then_some(pid)
        };
        let jails = fs::read_dir(self.dir.join("private/run/jails")).into_iter().flatten();
        let mut all: Vec<_> = jails.flatten().filter_map(vmm).chain(self.daemon()).collect();
        all.extend(self.listener_in("services"));
        for group in self.cgroups() {
            let members = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
            all.extend(members.lines().flat_map(str::parse::<u32>));
        }
        all.retain(|pid| runs(*pid));
        all
    }

    fn mounts(&self) -> Vec<PathBuf> {
        let (mounts, run) =
            (fs::read_to_string("/proc/self/mounts").unwrap(), self.dir.join("private/run"));
        let points =
            mounts.lines().rev().filter_map(|line| line.split(' ').nth(1).map(PathBuf::from));
        points.filter(|point| point.starts_with(&run)).collect()
    }

    /// Children come before their parents.
    fn cgroups(&self) -> Vec<PathBuf> {
        let dir = self.dir.canonicalize().unwrap_or_else(|_| self.dir.to_owned());
        let digest = Sha256::digest(dir.as_os_str().as_encoded_bytes());
        let (name, mut found) = (format!("aenv-{}", hex::encode(&digest[..4])), Vec::new());
        find_groups(Path::new("/sys/fs/cgroup"), &name, &mut found);
        found
    }
}

fn find_groups(dir: &Path, name: &str, found: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            find_groups(&entry.path(), name, found);
        }
    }
    if dir.components().any(|part| part.as_os_str() == name) {
        found.push(dir.to_owned());
    }
}
