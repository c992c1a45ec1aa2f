//! The commands, as a user types them.

mod exec;
mod finding;
mod images;
mod lifecycle;
mod mock;
mod operating;
mod shell;
mod terminal;
mod transfer;

use std::io::Write;
use std::process::{Command, Output, Stdio};

use aenv_harness::{Server, output_of};
use serde_json::Value;

trait Cli {
    fn aenv(&self, args: &[&str]) -> Command;

    /// Its output without the last newline. It must succeed.
    fn ok(&self, args: &[&str]) -> String {
        output_of(&mut self.aenv(args)).trim_end_matches('\n').to_owned()
    }

    fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.ok(args)).unwrap()
    }

    #[track_caller]
    fn fails(&self, args: &[&str], code: i32, words: &str) {
        fails(&mut self.aenv(args), code, words);
    }
}

impl Cli for Server {
    fn aenv(&self, args: &[&str]) -> Command {
        let mut command = self.cli();
        command.args(args).stdin(Stdio::null());
        command
    }
}

/// It exits with `code`, says `words`, and prints no result.
#[track_caller]
fn fails(command: &mut Command, code: i32, words: &str) {
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(code), "{command:?}: {said}");
    assert!(said.contains(words), "{command:?}: {said}");
    assert_eq!(output.stdout, b"", "{command:?}");
}

fn fed(command: &mut Command, input: &[u8]) -> Output {
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        // A command is free to stop reading.
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    })
}

/// Every byte value, in an order that shows a piece that is lost or out of place.
fn noise(length: u32) -> Vec<u8> {
    (0..length).map(|at| (at ^ (at >> 9)).wrapping_mul(2_654_435_761).to_be_bytes()[0]).collect()
}
