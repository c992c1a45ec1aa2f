//! Lines for the host to read. Standard error of PID 1 and of the agent is the console.

use std::io::Write;

/// Prints a line in one write, so that no message of the kernel's lands inside it.
pub fn say(line: &str) {
    // There is nowhere else to report a console that fails.
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

pub fn warn(cause: &str) {
    say(&format!("aenv: {cause}"));
}

/// Reports a failure that the guest can live with.
pub(crate) fn tolerate<E: std::error::Error>(outcome: Result<(), E>) {
    if let Err(error) = outcome {
        warn(&aenv_types::causes(&error));
    }
}
