//! Decides what a request means: which program, with which environment, in which directory.
#![forbid(unsafe_code)]

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use aenv_types::agent::Purpose;
use aenv_types::connect::{Contained, Limit};

use super::messages::Config;
use super::script::Script;
use crate::context::Caller;
use crate::wire::{Fault, Result};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Linux takes no longer argument, so a shell reads a command of this length from a file.
const MOST_ARGUMENT_BYTES: usize = 128 << 10;
/// What the SDKs run every command with.
pub const SDK_SHELL: &str = "/bin/bash";

/// Runs early in a login shell, after the lines of `/etc/profile` that reset PATH.
pub const PROFILE_SNIPPET: &str = "\
# Written by aenv. Gives a command back the PATH that /etc/profile has just reset.
if [ -n \"${AENV_PATH-}\" ]; then
    export PATH=\"$AENV_PATH\"
fi
";

type Variables<'a> = Vec<(&'a str, &'a str)>;

pub struct Launch {
    pub program: CString,
    pub arguments: Vec<CString>,
    pub environment: Vec<CString>,
    pub directory: CString,
    /// The file that holds a long command, which must last until the process has ended.
    pub script: Option<Script>,
    pub limits: Vec<Limit>,
}

pub fn plan(
    caller: &Caller<'_>,
    config: &Config,
    terminal: bool,
    container: Option<Contained>,
) -> Result<Launch> {
    let as_docker = container.is_some() || caller.context.purpose == Purpose::DockerfileSteps;
    let directory = directory(caller, config)?;
    let mut variables = variables(caller, config, terminal, as_docker);
    let path = variables.iter().find(|(name, _)| *name == "PATH").map_or("", |(_, value)| value);
    // Only the SDKs' commands get another shell in place of a missing bash.
    let (program, name) = match container.is_some() && config.cmd == SDK_SHELL {
        true => (SDK_SHELL.into(), SDK_SHELL),
        false => find_program(&config.cmd, path, &directory, is_executable)?,
    };
    // Any command may start a login shell.
    if !as_docker {
        set(&mut variables, "AENV_PATH", path);
    }
    let mut arguments =
        Vec::from_iter(std::iter::once(name).chain(config.args.iter().map(String::as_str)));
    let is_shell = config.cmd.ends_with("sh");
    let script = match arguments[..] {
        [.., "-c", command] if is_shell && command.len() >= MOST_ARGUMENT_BYTES => {
            let written = Script::write(&caller.context.root, &caller.user, command);
            Some(written.map_err(|error| Fault::internal(&error))?)
        }
        _ => None,
    };
    let source = script.as_ref().map(|script| format!(". '{}'", script.path().display()));
    if let Some((last, source)) = arguments.last_mut().zip(source.as_deref()) {
        *last = source;
    }
    let environment = variables.iter().map(|(name, value)| {
        if name.is_empty() || name.contains('=') {
            return Err(Fault::invalid(format!("{name:?} cannot be the name of a variable")));
        }
        c_string("a variable", [name, "=", value].concat())
    });
    let arguments = arguments.into_iter().map(|text| c_string("an argument", text));
    Ok(Launch {
        program: c_string("the command", program.as_os_str().as_bytes())?,
        arguments: arguments.collect::<Result<_, _>>()?,
        environment: environment.collect::<Result<_, _>>()?,
        directory: c_string("the directory", directory.as_os_str().as_bytes())?,
        script,
        limits: container.unwrap_or_default().limits,
    })
}

fn c_string(what: &str, bytes: impl Into<Vec<u8>>) -> Result<CString> {
    CString::new(bytes).map_err(|_| Fault::invalid(format!("{what} contains a NUL")))
}

fn directory(caller: &Caller<'_>, config: &Config) -> Result<PathBuf> {
    let asked = config.cwd.as_deref().unwrap_or_default();
    let directory = caller.resolve(asked)?;
    // System accounts have homes such as /nonexistent, and their commands must still run.
    let is_home = asked.is_empty() && caller.context.defaults.workdir.is_none();
    Ok(if is_home && !directory.is_dir() { "/".into() } else { directory })
}

fn variables<'a>(
    caller: &'a Caller,
    config: &'a Config,
    terminal: bool,
    as_docker: bool,
) -> Variables<'a> {
    let Caller { context, user, .. } = caller;
    let home = user.home.to_str().unwrap_or("/");
    let mut variables = vec![("PATH", DEFAULT_PATH), ("HOME", home)];
    if let Some(name) = user.name.as_ref().filter(|_| !as_docker) {
        variables.extend([("USER", &**name), ("LOGNAME", name)]);
    }
    if terminal {
        variables.push(("TERM", "xterm"));
    }
    let own = config.envs.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    for (name, value) in context.variables().chain(own) {
        set(&mut variables, name, value);
    }
    variables
}

fn set<'a>(variables: &mut Variables<'a>, name: &'a str, value: &'a str) {
    match variables.iter_mut().find(|variable| variable.0 == name) {
        Some(variable) => variable.1 = value,
        None => variables.push((name, value)),
    }
}

fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// The file to run and its `argv[0]`, by which BusyBox knows what to be.
fn find_program<'a>(
    cmd: &'a str,
    path: &str,
    directory: &Path,
    runs: impl Fn(&Path) -> bool,
) -> Result<(PathBuf, &'a str)> {
    let search = |name: &'a str, path: &str| {
        let mut files = path.split(':').map(|dir| directory.join(dir).join(name));
        files.find(|file| runs(file)).map(|file| (file, name))
    };
    if cmd == SDK_SHELL && !runs(Path::new(cmd)) {
        let shell = |name| search(name, path).or_else(|| search(name, DEFAULT_PATH));
        let missing = || Fault::invalid("the image has no shell: neither bash nor sh is in it");
        return shell("bash").or_else(|| shell("sh")).ok_or_else(missing);
    }
    let missing = || Fault::invalid(format!("cannot run '{cmd}': not found in PATH ({path})"));
    match cmd {
        "" => Err(Fault::invalid("the request names no command")),
        _ if cmd.contains('/') => Ok((cmd.into(), cmd)),
        _ => search(cmd, path).ok_or_else(missing),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell_among(files: &[&str]) -> Result<(PathBuf, &'static str)> {
        let runs = |file: &Path| files.iter().any(|known| Path::new(known) == file);
        find_program(SDK_SHELL, "/busybox", Path::new("/"), runs)
    }

    #[test]
    fn an_image_without_bin_bash_gets_its_own_bash_or_else_its_sh() {
        let found = |files| shell_among(files).unwrap();
        assert_eq!(found(&["/bin/bash", "/bin/sh"]), ("/bin/bash".into(), "/bin/bash"));
        assert_eq!(
            found(&["/usr/local/bin/bash", "/bin/sh"]),
            ("/usr/local/bin/bash".into(), "bash")
        );
        assert_eq!(found(&["/bin/sh"]), ("/bin/sh".into(), "sh"));
        assert_eq!(found(&["/busybox/sh"]), ("/busybox/sh".into(), "sh"));
    }

    #[test]
    fn an_image_without_a_shell_says_so() {
        assert!(shell_among(&[]).unwrap_err().message.contains("no shell"));
    }
}
