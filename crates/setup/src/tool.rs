//! Finding and running the host's programs.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{env, io, thread};

#[derive(Debug, thiserror::Error)]
pub enum ToolError {
    #[error("`{program}` is not installed: `apt-get install {package}` provides it")]
    Missing { program: &'static str, package: &'static str },
    #[error("cannot run `{program}`")]
    Spawn { program: String, source: io::Error },
    #[error("`{program}` failed ({status}): {said}")]
    Failed { program: String, status: ExitStatus, said: String },
}

/// A program, and the package that has it on both Debian and Ubuntu.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tool {
    pub program: &'static str,
    pub package: &'static str,
}

pub(crate) const APT_CACHE: Tool = Tool { program: "apt-cache", package: "apt" };
pub(crate) const APT_CONFIG: Tool = Tool { program: "apt-config", package: "apt" };
pub(crate) const APT_GET: Tool = Tool { program: "apt-get", package: "apt" };
pub(crate) const DEPMOD: Tool = Tool { program: "depmod", package: "kmod" };
pub(crate) const DPKG_DEB: Tool = Tool { program: "dpkg-deb", package: "dpkg" };
pub(crate) const MKE2FS: Tool = Tool { program: "mke2fs", package: "e2fsprogs" };
pub(crate) const MMDEBSTRAP: Tool = Tool { program: "mmdebstrap", package: "mmdebstrap" };

impl Tool {
    pub fn command(self) -> Result<Command, ToolError> {
        let Self { program, package } = self;
        let path = on_path(program).next().ok_or(ToolError::Missing { program, package })?;
        let mut command = Command::new(path);
        command.env("LC_ALL", "C").stdin(Stdio::null());
        Ok(command)
    }
}

/// Every executable of this name, best first. An ordinary user's `PATH` lacks `sbin`.
pub(crate) fn on_path(program: &str) -> impl Iterator<Item = PathBuf> {
    let mut dirs: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    dirs.extend(["/usr/sbin", "/sbin"].map(PathBuf::from));
    dirs.into_iter()
        .filter(|dir| dir.is_absolute())
        .map(move |dir| dir.join(program))
        .filter(|path| is_executable(path))
}

pub(crate) fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|meta| meta.is_file() && meta.permissions().mode() & 0o111 != 0)
}

/// Runs a command to its end and returns its standard output.
pub(crate) fn run(command: &mut Command) -> Result<String, ToolError> {
    let program = command.get_program().to_string_lossy().into_owned();
    let cannot_spawn = |source| ToolError::Spawn { program: program.clone(), source };
    let output = command.output().map_err(cannot_spawn)?;
    if !output.status.success() {
        let said = last_lines(&String::from_utf8_lossy(&output.stderr));
        return Err(ToolError::Failed { program, status: output.status, said });
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// What a program prints for `--version`.
pub(crate) fn version_output(program: &Path) -> Result<String, ToolError> {
    let ask = || run(Command::new(program).arg("--version").stdin(Stdio::null()));
    for _ in 0..100 {
        match ask() {
            // A file just written stays open in any child that another thread is starting.
            Err(ToolError::Spawn { source, .. })
                if source.kind() == io::ErrorKind::ExecutableFileBusy =>
            {
                thread::sleep(Duration::from_millis(10));
            }
            outcome => return outcome,
        }
    }
    ask()
}

/// The end of a log, where the cause of a failure is.
pub(crate) fn last_lines(log: &str) -> String {
    let lines: Vec<_> = log.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    lines[lines.len().saturating_sub(12)..].join("\n")
}
