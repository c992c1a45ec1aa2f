//! Other programs on the host.

use std::process::{Child, Command};

/// Returns the standard output of `command`, and fails the test unless the command succeeds.
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let (status, stdout) = (output.status, String::from_utf8_lossy(&output.stdout));
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(status.success(), "{command:?} failed with {status}:\n{stdout}{stderr}");
    stdout.into_owned()
}

/// A process that is killed when this is dropped.
#[derive(Debug)]
pub struct Background(pub Child);

impl Background {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
