//! Reading the file of settings. No message repeats a value, which may be a password.

use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use clap::{Arg, ArgAction, Command, ValueHint};
use toml::{Spanned, Value};

use aenv_cli::failure::hinted;

const LEAST_LIKENESS: f64 = 0.8;

#[derive(Debug)]
pub(super) struct Setting<'a> {
    pub arg: &'a Arg,
    pub flags: Vec<OsString>,
}

pub(super) fn parse<'a>(text: &str, path: &Path, known: &'a [Arg]) -> Result<Vec<Setting<'a>>> {
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    let place = |offset: usize| {
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        format!("{}, line {line}", path.display())
    };
    let table: BTreeMap<Spanned<String>, Value> = toml::from_str(text).map_err(|error| {
        let place = place(error.span().map_or(0, |span| span.start));
        hinted(
            format!("{place}: {}", error.message()),
            r#"a line is `key = value`, with text in quotes: cache-size = "20G""#,
        )
    })?;
    let dir = path.parent().unwrap_or(path);
    let setting = |(key, value): (Spanned<String>, Value)| {
        let read = || {
            let found = known.iter().find(|arg| arg.get_long() == Some(key.get_ref()));
            let arg = found.ok_or_else(|| unknown(key.get_ref(), &value, known))?;
            let flags = flags(arg, &value, dir).with_context(|| format!("cannot use `{key}`"))?;
            anyhow::Ok(Setting { arg, flags })
        };
        read().with_context(|| place(key.span().start))
    };
    table.into_iter().map(setting).collect()
}

fn unknown(key: &str, value: &Value, known: &[Arg]) -> anyhow::Error {
    let plain = key.to_lowercase().replace('_', "-");
    let plain = plain.trim_start_matches("aenv-").trim_start_matches('-');
    let likeness = |name: &&str| strsim::jaro_winkler(name, plain);
    let names = known.iter().filter_map(Arg::get_long);
    let nearest = names.max_by(|one, other| likeness(one).total_cmp(&likeness(other)));
    let hint = match nearest.filter(|name| likeness(name) >= LEAST_LIKENESS) {
        _ if value.is_table() => "the file has no sections; write each key at its top level".into(),
        Some(name) => format!("did you mean `{name}`?"),
        None => "the keys are the flags of `aenv serve --help`, without their dashes".into(),
    };
    hinted(format!("`{}` is not a setting", key.escape_debug()), hint)
}

fn flags(arg: &Arg, value: &Value, dir: &Path) -> Result<Vec<OsString>> {
    let flag = format!("--{}", arg.get_long().unwrap_or_default());
    let values = match (arg.get_action(), value) {
        (ArgAction::SetTrue, Value::Boolean(on)) => {
            return Ok(on.then(|| flag.into()).into_iter().collect());
        }
        (ArgAction::SetTrue, _) => bail!("write true or false, without quotes"),
        (ArgAction::Append, Value::Array(values)) => values.as_slice(),
        (_, Value::Array(_)) => bail!("it takes one value, not a list"),
        (_, value) => std::slice::from_ref(value),
    };
    let one = |value: &Value| {
        let mut text = OsString::from(match value {
            Value::String(text) => text.clone(),
            Value::Integer(_) | Value::Float(_) | Value::Boolean(_) => value.to_string(),
            _ => bail!("write text or a number"),
        });
        check(arg, &text)?;
        if arg.get_value_hint() == ValueHint::AnyPath {
            text = dir.join(text).into();
        }
        Ok([format!("{flag}=").into(), text].into_iter().collect())
    };
    values.iter().map(one).collect()
}

fn check(arg: &Arg, value: &OsString) -> Result<()> {
    let alone = Arg::new("value").value_parser(arg.get_value_parser().clone());
    let alone = Command::new("").arg(alone.value_delimiter(arg.get_value_delimiter()));
    let line = [OsString::new(), "--".into(), value.clone()];
    let Err(error) = alone.try_get_matches_from(line) else { return Ok(()) };
    let choices = arg.get_possible_values();
    let choices: Vec<_> = choices.iter().map(|choice| choice.get_name()).collect();
    Err(match error.source() {
        Some(why) => anyhow!("{why}"),
        None if choices.is_empty() => anyhow!("it is empty"),
        None => anyhow!("it must be one of {}", choices.join(", ")),
    })
}

#[cfg(test)]
mod tests {
    use aenv_types::causes;

    use super::*;

    fn read(text: &str) -> Result<String> {
        let known = crate::settings::known(&crate::command());
        let settings = parse(text, Path::new("/etc/aenv/a.toml"), &known)?;
        let flags: Vec<_> = settings.into_iter().flat_map(|setting| setting.flags).collect();
        Ok(flags.join(" ".as_ref()).into_string().unwrap())
    }

    #[test]
    fn each_kind_of_value_becomes_its_flags() {
        let text = "\u{feff}# comment\r\ndns = ['10.0.0.1', \"10.0.0.2\"]\r\nidle-pause = 1_000\r\n\
            no-prefetch = true\r\nupstream-ca = 'ca.pem'\r\n";
        assert_eq!(
            read(text).unwrap(),
            "--dns=10.0.0.1 --dns=10.0.0.2 --idle-pause=1000 --no-prefetch --upstream-ca=/etc/aenv/ca.pem"
        );
        assert_eq!(read("no-prefetch = false\ndns = []").unwrap(), "");
    }

    #[test]
    fn a_mistake_is_named_with_its_line_and_without_its_value() {
        for (text, said) in [
            ("cache_size = 'secret'", "did you mean `cache-size`?"),
            ("AENV_LISTEN = 'secret'", "did you mean `listen`?"),
            ("domian = 'secret'", "did you mean `domain`?"),
            ("zzz = 'secret'", "aenv serve --help"),
            ("[server]\nlisten = 'secret'", "no sections"),
            ("listen = secret", "text in quotes"),
            ("cache-size = 'secret'", "cannot use `cache-size`: write a whole number"),
            ("runtime = 'secret'", "one of auto, gvisor, firecracker"),
            ("listen = ['secret']", "not a list"),
            ("no-prefetch = 'secret'", "true or false"),
            ("data-dir = ''", "it is empty"),
        ] {
            let error = read(&format!("\n{text}")).unwrap_err();
            let all = causes(error.as_ref()) + aenv_cli::failure::hint(&error).unwrap_or_default();
            assert!(all.starts_with("/etc/aenv/a.toml, line 2: "), "{all}");
            assert!(all.contains(said) && !all.contains("secret"), "{all}");
        }
    }
}
