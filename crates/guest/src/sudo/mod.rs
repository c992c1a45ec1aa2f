//! A `sudo` for images that have none. The file's mode lets only the group `sudo` run it, so it
//! has no policy and asks for no password.

mod broker;

use std::convert::Infallible;
use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use rustix::process::{Gid, geteuid, getgid, getuid};

pub(crate) use self::broker::{STAND_IN, serve, stand_in};
use crate::accounts::Accounts;

const USAGE: &str =
    "usage: sudo [-EHiknSsv] [-u USER] [-g GROUP] [NAME=VALUE]... [COMMAND [ARGUMENT]...]";
const KEPT_VARIABLES: [&str; 6] = ["PATH", "TERM", "LANG", "LANGUAGE", "TZ", "DISPLAY"];
const LONG_OPTIONS: [(&str, char); 10] = [
    ("user", 'u'),
    ("group", 'g'),
    ("preserve-env", 'E'),
    ("login", 'i'),
    ("shell", 's'),
    ("validate", 'v'),
    ("set-home", 'H'),
    ("non-interactive", 'n'),
    ("stdin", 'S'),
    ("reset-timestamp", 'k'),
];

#[derive(Debug, Default, PartialEq)]
struct Options {
    /// The letters of those that take no value.
    switches: String,
    user: Option<String>,
    group: Option<String>,
    kept: Vec<String>,
    variables: Vec<(String, String)>,
    command: Vec<OsString>,
}

pub fn run() -> ExitCode {
    if !geteuid().is_root() {
        return broker::ask().unwrap_or_else(|error| fail(&format!("cannot become root: {error}")));
    }
    broker::leave_to_images_own();
    let problem = match Options::parse(env::args_os().skip(1)) {
        Ok(options) if options.command.is_empty() && options.switches.contains(['v', 'k']) => {
            return ExitCode::SUCCESS;
        }
        Ok(options) => options.exec().map_or_else(|problem| problem, |never| match never {}),
        Err(problem) => problem,
    };
    fail(&problem)
}

fn fail(problem: &str) -> ExitCode {
    eprintln!("sudo: {problem}");
    ExitCode::FAILURE
}

impl Options {
    fn parse(words: impl Iterator<Item = OsString>) -> Result<Self, String> {
        let (mut options, mut words) = (Self::default(), words.peekable());
        let text = |word: OsString| word.to_string_lossy().into_owned();
        let unknown = |word: &str| format!("this small sudo does not take {word}\n{USAGE}");
        while let Some(word) = words.next_if(|word| word.as_encoded_bytes().starts_with(b"-")) {
            let word = text(word);
            let long = word.strip_prefix("--").map(|it| it.split_once('=').unwrap_or((it, "")));
            let letters = match long {
                Some(("", _)) => break,
                Some(("preserve-env", names)) if !names.is_empty() => {
                    options.kept.extend(names.split(',').map(str::to_owned));
                    continue;
                }
                Some((name, value)) => {
                    let known = LONG_OPTIONS.iter().find(|(long, _)| *long == name);
                    format!("{}{value}", known.ok_or_else(|| unknown(&word))?.1)
                }
                None => word[1..].to_owned(),
            };
            let (switches, rest) =
                letters.split_at(letters.find(['u', 'g']).unwrap_or(letters.len()));
            if !switches.chars().all(|letter| "EHiknSsv".contains(letter)) {
                return Err(unknown(&word));
            }
            options.switches.push_str(switches);
            if let Some((letter, attached)) = rest.split_at_checked(1) {
                let attached = (!attached.is_empty()).then(|| attached.to_owned());
                let value = attached.or_else(|| words.next().map(text));
                let value = value.ok_or(USAGE)?.trim_start_matches('#').to_owned();
                *(if letter == "u" { &mut options.user } else { &mut options.group }) = Some(value);
            }
        }
        let pair = |word: &OsString| {
            let (name, value) = word.to_str()?.split_once('=')?;
            (!name.contains('/')).then(|| (name.to_owned(), value.to_owned()))
        };
        while let Some(pair) = words.peek().and_then(pair) {
            options.variables.push(pair);
            words.next();
        }
        options.command = words.collect();
        Ok(options)
    }

    fn exec(self) -> Result<Infallible, String> {
        let accounts = Accounts::read("/");
        let name = self.user.as_deref().unwrap_or("root");
        let spec = format!("{name}:{}", self.group.as_deref().unwrap_or_default());
        let user = accounts.find(&spec).ok_or_else(|| format!("unknown user or group {spec}"))?;
        let mut command = self.program()?;
        if !self.switches.contains('E') {
            let kept = |name: &str| {
                KEPT_VARIABLES.contains(&name)
                    || name.starts_with("LC_")
                    || self.kept.iter().any(|kept| kept == name)
            };
            let variables = env::vars_os().filter(|(name, _)| name.to_str().is_some_and(kept));
            command.env_clear().envs(variables);
        }
        if !self.switches.contains('E') || self.switches.contains(['H', 'i']) {
            command.env("HOME", &user.home);
        }
        if self.switches.contains('i') && user.home.is_dir() {
            command.current_dir(&user.home);
        }
        let (uid, gid) = broker::invoker().unwrap_or((getuid().as_raw(), getgid().as_raw()));
        let name = accounts.user_name(user.uid);
        command.env_remove(broker::INVOKER);
        command.envs([("USER", &name), ("LOGNAME", &name)]);
        command.env("SUDO_USER", accounts.user_name(uid));
        command.envs([("SUDO_UID", uid.to_string()), ("SUDO_GID", gid.to_string())]);
        command.envs(self.variables);

        // This process has one thread, and std would drop the groups that it has not set itself.
        let groups: Vec<_> = user.groups.iter().map(|&gid| Gid::from_raw(gid)).collect();
        let (uid, gid) = (rustix::process::Uid::from_raw(user.uid), Gid::from_raw(user.gid));
        rustix::thread::set_thread_groups(&groups)
            .and_then(|()| rustix::thread::set_thread_res_gid(gid, gid, gid))
            .and_then(|()| rustix::thread::set_thread_res_uid(uid, uid, uid))
            .map_err(|error| format!("cannot become {name}: {error}"))?;
        let error = command.exec();
        Err(format!("{}: {error}", command.get_program().display()))
    }

    fn program(&self) -> Result<Command, String> {
        if !self.switches.contains(['i', 's']) {
            let (program, arguments) = self.command.split_first().ok_or(USAGE)?;
            let mut command = Command::new(program);
            command.args(arguments);
            return Ok(command);
        }
        let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
        let mut command = Command::new(shell);
        command.args(self.switches.contains('i').then_some("-l"));
        if !self.command.is_empty() {
            command.args(["-c", r#""$@""#, shell]).args(&self.command);
        }
        Ok(command)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Options, String> {
        Options::parse(line.split(' ').map(OsString::from))
    }

    #[test]
    fn options_end_at_the_command_and_unknown_ones_are_refused() {
        let options = parse("-nEu app --group=#7 A=b env -u C=d").unwrap();
        assert_eq!((&*options.switches, options.user.unwrap()), ("nE", "app".into()));
        assert_eq!(
            (options.group.unwrap(), options.variables),
            ("7".into(), vec![("A".into(), "b".into())])
        );
        assert_eq!(options.command, ["env", "-u", "C=d"]);
        assert!(["-b x", "--chroot=/ x", "-u"].iter().all(|line| parse(line).is_err()));
    }
}
