//! Installed programs, with nothing of the checkout or of the user's environment.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use aenv_harness::{eventually, isolate, output_of};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use super::{KEY, URL};

pub const PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

/// An `aenv` whose server is at [`URL`].
pub struct Aenv {
    pub program: PathBuf,
    pub data_dir: PathBuf,
}

impl Aenv {
    pub fn in_prefix(prefix: &Path, data_dir: PathBuf) -> Self {
        Self { program: prefix.join("bin/aenv"), data_dir }
    }

    /// Another program, which will run this one.
    pub fn through(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.env_clear().env("PATH", PATH).current_dir("/").stdin(Stdio::null());
        command.envs(std::env::vars_os().filter(|(name, _)| name == "AENV_RUNTIME"));
        command.env("AENV_DATA_DIR", &self.data_dir).env("AENV_CONFIG", "/dev/null");
        command
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.through(&self.program);
        command.args(args);
        command
    }

    /// The output of a client's command, which must succeed.
    pub fn ok(&self, args: &[&str]) -> String {
        let key = fs::read_to_string(self.data_dir.join("api-key")).unwrap_or(KEY.into());
        output_of(self.command(args).env("AENV_URL", URL).env("AENV_API_KEY", key)).trim().into()
    }
}

/// A process that is asked to stop when this is dropped.
pub struct Service {
    child: Child,
    /// Who gets its signals.
    pub pid: Pid,
    log: NamedTempFile,
}

impl Service {
    pub fn spawn(command: &mut Command) -> Self {
        isolate();
        let log = NamedTempFile::new().unwrap();
        let output = || File::options().append(true).open(log.path()).unwrap();
        let child = command.stdout(output()).stderr(output()).spawn().unwrap();
        Self { pid: Pid::from_child(&child), child, log }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }

    pub async fn until(&mut self, what: &str, mut holds: impl AsyncFnMut() -> bool) {
        eventually(what, async || {
            assert_eq!(self.child.try_wait().unwrap(), None, "it ended before {what}");
            holds().await
        })
        .await;
    }

    pub async fn answers(&mut self, url: &str) {
        let asked = async || crate::http().get(url).send().await?.error_for_status();
        self.until(&format!("{url} answers"), async || asked().await.is_ok()).await;
    }

    pub fn end(&mut self, signal: Signal) -> ExitStatus {
        if self.child.try_wait().unwrap().is_none() {
            let _ = kill_process(self.pid, signal);
        }
        self.child.wait().unwrap()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.end(Signal::TERM);
        if std::thread::panicking() {
            eprintln!("--- a service's log ---\n{}", self.log());
        }
    }
}

/// Those that have ended and are not reaped too.
pub fn children(parent: Pid) -> Vec<Pid> {
    let child = |entry: fs::DirEntry| {
        let status = fs::read_to_string(entry.path().join("status")).ok()?;
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        status.contains(&format!("\nPPid:\t{}\n", parent.as_raw_nonzero())).then_some(pid)
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(child).collect()
}
