//! A daemon that can be killed.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use aenv_disks::{DaemonConfig, run_daemon};
use rustix::process::{Pid, Signal, kill_process};

/// A daemon in a process of its own: this program again, running a test that calls
/// [`Process::serve_if_asked`].
pub struct Process(Child);

impl Process {
    /// Is the daemon, if this process was started for that, and says whether it was.
    pub fn serve_if_asked() -> bool {
        let [Some(store), Some(run_dir)] = ["DAEMON_STORE", "DAEMON_RUN_DIR"].map(std::env::var_os)
        else {
            return false;
        };
        run_daemon(&DaemonConfig::new(store.into(), run_dir.into()), || println!("ready")).unwrap();
        true
    }

    pub fn start(config: &DaemonConfig) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--nocapture", "a_killed_daemon_is_cleared_up_after"]);
        command.env("DAEMON_STORE", &config.store).env("DAEMON_RUN_DIR", &config.run_dir);
        let mut process = Self(command.stdout(Stdio::piped()).spawn().unwrap());
        let mut lines = BufReader::new(process.0.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().ends_with("ready")));
        process
    }

    pub fn end(mut self, signal: Signal) -> bool {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
        self.0.wait().unwrap().success()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
