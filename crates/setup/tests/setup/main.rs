//! What `aenv setup` does, against real tools and a server on loopback.

#![expect(clippy::unwrap_used, reason = "fixtures fail as their tests do")]

mod firecracker;
mod kernel;
mod rootfs;

use std::ffi::OsStr;
use std::process::Command;

/// Runs a script with arguments, and returns what it printed.
fn sh(script: &str, arguments: &[&dyn AsRef<OsStr>]) -> String {
    let output = Command::new("sh").args(["-euc", script, "sh"]).args(arguments).output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{script}: {out}{err}");
    out.into_owned()
}

#[track_caller]
fn assert_says<T>(result: Result<T, impl std::error::Error>, words: &str) {
    let said = aenv_types::causes(&result.err().expect("it should fail"));
    assert!(said.contains(words), "{said:?} lacks {words:?}");
}
