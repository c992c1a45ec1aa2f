//! Makes the base image's root filesystem with mmdebstrap.

use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{ChildStdout, Command, Stdio};
use std::{fs, panic, thread};

use super::recipe::{CUSTOMIZE, DPKG_OPTIONS, OPTIONAL_PACKAGES, PACKAGES};
use super::{BuildError, apt};
use crate::distribution::Distribution;
use crate::files::{self, At};
use crate::tool::{self, MMDEBSTRAP, ToolError};

/// `$1` is the image's root. The download options may hold a proxy's password.
const LAST_HOOK: &str = r#"chroot "$1" /bin/sh -s <"$AENV_INPUTS/customize.sh" &&
    rm -f "$1"/etc/apt/sources.list.d/* &&
    install -m 644 "$AENV_INPUTS/public.list" "$1/etc/apt/sources.list" &&
    rm -f "$1/etc/apt/apt.conf.d/99mmdebstrap""#;

/// Streams the root filesystem's tar into `keep`.
pub(super) fn run<T: Send>(
    host: &Distribution,
    scratch: &Path,
    progress: &dyn Fn(&str),
    keep: impl FnOnce(ChildStdout) -> io::Result<T> + Send,
) -> Result<T, BuildError> {
    let program = MMDEBSTRAP.program.to_owned();
    let lost = |source| ToolError::Spawn { program: program.clone(), source };
    let mut child = command(host, scratch)?.spawn().map_err(lost)?;
    let (tar, messages) = child.stdout.take().zip(child.stderr.take()).expect("both are piped");
    let mut log = String::new();
    let kept = thread::scope(|scope| {
        let writer = scope.spawn(|| keep(tar));
        for line in BufReader::new(messages).split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line);
            match line.strip_prefix("I: ") {
                Some(step) if step.ends_with("...") => progress(step.trim_end_matches('.')),
                Some(_) => {}
                None => log.extend([&line, "\n"]),
            }
        }
        writer.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    });
    let status = child.wait().map_err(lost)?;
    // If the layer could not be written, mmdebstrap failed only for the closed pipe.
    let kept = kept.map_err(BuildError::Layer)?;
    if !status.success() {
        return Err(ToolError::Failed { program, status, said: tool::last_lines(&log) }.into());
    }
    Ok(kept)
}

fn command(host: &Distribution, scratch: &Path) -> Result<Command, BuildError> {
    let mut command = MMDEBSTRAP.command()?;
    let sources = apt::sources(host)?;
    let inputs = scratch.join("inputs");
    files::make_dir(&inputs)?;
    files::set_mode(&inputs, 0o700)?;
    // apt downloads as a user of its own, who must be able to get to the new root.
    files::set_mode(scratch, 0o711)?;
    for (name, text) in [
        ("host.list", sources.iter().map(apt::Source::line).collect()),
        ("public.list", sources.iter().map(apt::Source::public_line).collect()),
        ("apt.conf", apt::download_options()?),
        ("dpkg.cfg", DPKG_OPTIONS.to_owned()),
        ("customize.sh", CUSTOMIZE.to_owned()),
    ] {
        fs::write(inputs.join(name), text).at("write to", &inputs)?;
    }
    // In a mount namespace of its own, so that no end of it leaves /dev bound in `scratch`.
    command.args(["--mode=unshare", "--variant=apt", "--format=tar", "--architectures=amd64"]);
    command.args(PACKAGES.split(' ').map(|name| format!("--include={name}")));
    // A pattern that matches nothing is no error.
    command.args(OPTIONAL_PACKAGES.split(' ').map(|name| format!("--include=?exact-name({name})")));
    command.arg("--aptopt").arg(inputs.join("apt.conf"));
    command.arg("--dpkgopt").arg(inputs.join("dpkg.cfg"));
    command
        .args(["--customize-hook", LAST_HOOK, &host.codename, "-"])
        .arg(inputs.join("host.list"));
    command.env("TMPDIR", scratch).env("AENV_INPUTS", &inputs);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    Ok(command)
}
