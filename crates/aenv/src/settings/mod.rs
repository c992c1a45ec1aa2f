//! Every flag of `aenv serve` is also a variable and a key of one TOML file.
//!
//! A flag counts before a variable, and a variable before the file. What is left of the file is
//! turned into flags, so all three pass the same checks.

mod file;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::builder::BoolishValueParser;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

use self::file::Setting;
use aenv_cli::failure::hinted;

const USUAL_FILE: &str = "/etc/aenv/aenv.toml";
const CONFIG: &str = "config";
/// The one setting that every command needs.
const DATA_DIR: &str = "data-dir";
/// Those that must see the machine as the server will.
const CONFIGURED: [&str; 3] = ["serve", "setup", "doctor"];
/// Those that no flag stands for.
const OTHER_VARIABLES: [&str; 3] = ["AENV_URL", "AENV_API_KEY", "AENV_TEAM"];

/// Adds `--config` and the variables. A build without the server has no settings.
pub fn extend(mut command: Command) -> Command {
    if command.find_subcommand("serve").is_none() {
        return command;
    }
    let known = known(&command);
    for name in CONFIGURED {
        let extend = |arg: Arg| match known.iter().any(|own| own.get_long() == arg.get_long()) {
            true => with_variable(arg),
            false => arg,
        };
        command = command.mut_subcommand(name, |subcommand| subcommand.mut_args(extend));
    }
    let config = Arg::new(CONFIG).long(CONFIG).env("AENV_CONFIG").global(true).value_name("FILE");
    let help = format!("The server's settings, in TOML [default: {USUAL_FILE}, if it exists]");
    command
        .arg(config.value_parser(value_parser!(PathBuf)).help(help).help_heading("Global options"))
}

fn known(command: &Command) -> Vec<Arg> {
    let serve = command.find_subcommand("serve").into_iter().flat_map(Command::get_arguments);
    let data_dir = command.get_arguments().filter(|arg| arg.get_long() == Some(DATA_DIR));
    serve.chain(data_dir).filter(|arg| arg.get_long().is_some()).cloned().collect()
}

fn with_variable(mut arg: Arg) -> Arg {
    if arg.get_env().is_none() {
        let name = arg.get_long().unwrap_or_default().replace('-', "_").to_uppercase();
        arg = arg.env(format!("AENV_{name}"));
    }
    // A value may hold a password.
    arg = arg.hide_env_values(true);
    match arg.get_action() {
        ArgAction::Append => arg.value_delimiter(','),
        ArgAction::SetTrue => arg.value_parser(BoolishValueParser::new()),
        _ => arg,
    }
}

/// The command line, with a flag added for each setting that only the file gives.
pub fn complete(command: &Command, mut line: Vec<OsString>) -> Result<Vec<OsString>> {
    // What is wrong with the line itself is reported when it is parsed for good.
    let Ok(given) = command.clone().ignore_errors(true).try_get_matches_from(&line) else {
        return Ok(line);
    };
    let Some((name, given)) = given.subcommand() else { return Ok(line) };
    let subcommand = command.find_subcommand(name).filter(|found| !found.is_hide_set());
    let (Some(subcommand), Ok(named)) = (subcommand, given.try_get_one::<PathBuf>(CONFIG)) else {
        return Ok(line);
    };
    let (known, configured) = (known(command), CONFIGURED.contains(&name));
    if name == "serve" {
        check_variables(&known, std::env::vars_os().map(|(name, _)| name))?;
    }
    let path = named.map_or(Path::new(USUAL_FILE), PathBuf::as_path);
    let text = match std::fs::read_to_string(path) {
        Err(error) if named.is_none() && may_do_without(error.kind(), configured) => {
            return Ok(line);
        }
        text => text.with_context(|| format!("cannot read the settings in {}", path.display()))?,
    };
    for Setting { arg, flags } in file::parse(&text, path, &known)? {
        if arg.get_long() == Some(DATA_DIR) && !is_given(given, arg) {
            line.splice(1..1, flags);
        } else if configured
            && let Some(own) =
                subcommand.get_arguments().find(|own| own.get_long() == arg.get_long())
            && !is_given(given, own)
        {
            line.extend(flags);
        }
    }
    Ok(line)
}

/// A file with passwords in it is root's alone, and other users still use the server.
fn may_do_without(error: ErrorKind, configured: bool) -> bool {
    error == ErrorKind::NotFound || error == ErrorKind::PermissionDenied && !configured
}

fn is_given(given: &ArgMatches, arg: &Arg) -> bool {
    given.value_source(arg.get_id().as_str()).is_some_and(|from| from != ValueSource::DefaultValue)
}

/// Others make variables with our prefix too, Kubernetes for one, so only a near miss is refused.
fn check_variables(known: &[Arg], set: impl Iterator<Item = OsString>) -> Result<()> {
    let ours = || known.iter().filter_map(|arg| arg.get_env()?.to_str()).chain(OTHER_VARIABLES);
    for name in set.filter_map(|name| name.into_string().ok()) {
        let is_near = |own: &&str| strsim::damerau_levenshtein(own, &name) == 1;
        if name.starts_with("AENV_")
            && ours().all(|own| own != name)
            && let Some(meant) = ours().find(is_near)
        {
            return Err(hinted(
                format!("the variable {name} is not a setting"),
                format!("did you mean {meant}?"),
            ));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistyped_variable_is_refused_and_a_strangers_is_not() {
        let known = known(&crate::command());
        let check = |name: &str| check_variables(&known, [name.into()].into_iter());
        let error = check("AENV_CACHE_SZIE").unwrap_err();
        assert_eq!(aenv_cli::failure::hint(&error), Some("did you mean AENV_CACHE_SIZE?"));
        for name in
            ["AENV_CACHE_SIZE", "AENV_URL", "AENV_PORT", "AENV_SERVICE_HOST", "AENV_TEST_CACHE"]
        {
            check(name).unwrap();
        }
    }
}
