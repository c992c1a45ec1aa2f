//! One instruction as it is written, before any variable is expanded.

use aenv_types::build::VM_LABEL;

use crate::expand::{ExpandError, Syntax, expand};
use crate::lines::{self, Heredoc, Line};
use crate::mount::WrittenMount;
use crate::{Error, Result, words};

/// These instructions are ignored: they describe a container's surroundings, not a sandbox's.
const INERT: [&str; 6] = ["LABEL", "MAINTAINER", "EXPOSE", "VOLUME", "STOPSIGNAL", "HEALTHCHECK"];

#[derive(Clone, Debug)]
pub enum Instruction {
    From {
        image: String,
        name: Option<String>,
        platform: Option<String>,
    },
    Run {
        command: Command,
        mounts: Vec<WrittenMount>,
        network: bool,
    },
    Copy(WrittenCopy),
    Arg(Vec<(String, Option<String>)>),
    Env(Vec<(String, String)>),
    Workdir(String),
    User(String),
    Shell(Vec<String>),
    Cmd(Command),
    Entrypoint(Command),
    /// The text of an instruction for the stages that build on this one, and that instruction.
    OnBuild(String, Box<Instruction>),
    /// A `LABEL` which says that the image needs a real kernel.
    NeedsVm,
    Inert,
}

impl Instruction {
    pub fn has_cache_mounts(&self) -> bool {
        matches!(self, Self::Run { mounts, .. } if mounts.iter().any(WrittenMount::is_cache))
    }
}

#[derive(Clone, Debug)]
pub enum Command {
    Shell(String),
    Exec(Vec<String>),
    /// A here-document that names its own interpreter.
    Script(Heredoc),
}

#[derive(Clone, Debug, Default)]
pub struct WrittenCopy {
    pub paths: Vec<String>,
    pub heredocs: Vec<Heredoc>,
    pub destination: String,
    pub from: Option<String>,
    pub owner: Option<String>,
    pub mode: Option<String>,
    pub checksum: Option<String>,
    pub exclude: Vec<String>,
    pub keeps_parents: bool,
    pub is_add: bool,
    /// Without `--unpack`, `ADD` unpacks the archives of the context and no others.
    pub unpacks: Option<bool>,
}

pub fn parse(line: &Line, escape: char) -> Result<Instruction> {
    let (keyword, arguments) = (line.keyword.as_str(), line.arguments.as_str());
    let (flags, rest) = words::flags(arguments, escape);
    let instruction = match keyword {
        "FROM" => from(&flags, rest, escape)?,
        "RUN" => run(&flags, rest, &line.heredocs)?,
        "COPY" | "ADD" => Instruction::Copy(copy(line, &flags, rest, escape)?),
        "ARG" => {
            let pair = |word: &str| match word.split_once('=') {
                Some((name, value)) => (name.to_owned(), Some(value.to_owned())),
                None => (word.to_owned(), None),
            };
            Instruction::Arg(words::split(arguments, escape).into_iter().map(pair).collect())
        }
        "ENV" => Instruction::Env(pairs(arguments, escape)?),
        "WORKDIR" => Instruction::Workdir(arguments.to_owned()),
        "USER" => Instruction::User(arguments.to_owned()),
        "SHELL" => {
            let shell = words::json_list(arguments).filter(|shell| !shell.is_empty());
            let wrong =
                || Error::new("SHELL takes a JSON list").hint(r#"write ["/bin/bash", "-c"]"#);
            Instruction::Shell(shell.ok_or_else(wrong)?)
        }
        "CMD" => Instruction::Cmd(command(arguments)),
        "ENTRYPOINT" => Instruction::Entrypoint(command(arguments)),
        "ONBUILD" if !rest.is_empty() => {
            let text = line.whole_arguments();
            let instruction = parse_trigger(&text)?.into();
            Instruction::OnBuild(text, instruction)
        }
        "ONBUILD" => Instruction::Inert,
        "LABEL" if asks_for_vm(arguments, escape) => Instruction::NeedsVm,
        _ if INERT.contains(&keyword) => Instruction::Inert,
        _ => {
            return Err(Error::new(format!("`{keyword:.40}` is not an instruction"))
                .hint(format!("if it continues the line above, end that line with `{escape}`")));
        }
    };
    if rest.is_empty() && !["CMD", "ENTRYPOINT"].contains(&keyword) {
        return Err(Error::new(format!("{keyword} needs an argument")));
    }
    check_quotes(&instruction, escape)?;
    Ok(instruction)
}

/// Parses what follows `ONBUILD`.
pub fn parse_trigger(text: &str) -> Result<Instruction> {
    match &lines::read(text)?.1[..] {
        [line] if !["ONBUILD", "FROM", "MAINTAINER"].contains(&&*line.keyword) => parse(line, '\\'),
        _ => Err(Error::new(format!("`{text:.40}` cannot follow ONBUILD"))),
    }
}

fn asks_for_vm(labels: &str, escape: char) -> bool {
    let is = |word, text| expand(word, Syntax::Word(escape), &|_| None).is_ok_and(|it| it == text);
    let pairs = pairs(labels, escape).unwrap_or_default();
    pairs.iter().any(|(name, value)| is(name, VM_LABEL) && is(value, "true"))
}

/// Finds now what would otherwise fail only once the steps before it have run.
fn check_quotes(instruction: &Instruction, escape: char) -> Result<()> {
    let words: Vec<&String> = match instruction {
        Instruction::Copy(copy) => copy.paths.iter().chain([&copy.destination]).collect(),
        Instruction::Arg(pairs) => pairs.iter().filter_map(|(_, value)| value.as_ref()).collect(),
        Instruction::Env(pairs) => pairs.iter().flat_map(|(name, value)| [name, value]).collect(),
        Instruction::Workdir(word) | Instruction::User(word) => vec![word],
        _ => Vec::new(),
    };
    words.into_iter().try_for_each(|word| match expand(word, Syntax::Word(escape), &|_| None) {
        Ok(_) | Err(ExpandError::Required { .. }) => Ok(()),
        Err(error) => Err(Error::new(error)),
    })
}

fn unknown_flag(keyword: &str, name: &str, value: &str) -> Error {
    let value = if value == "true" { String::new() } else { format!("={value}") };
    Error::new(format!("`{keyword} --{name}{value}` is not supported"))
}

fn from(flags: &[(&str, &str)], rest: &str, escape: char) -> Result<Instruction> {
    let mut platform = None;
    for &(name, value) in flags {
        if name != "platform" {
            return Err(unknown_flag("FROM", name, value));
        }
        platform = Some(value.to_owned());
    }
    let (image, name) = match words::split(rest, escape)[..] {
        [image] => (image, None),
        [image, word, name] if word.eq_ignore_ascii_case("as") => (image, Some(name)),
        _ => return Err(Error::new("FROM takes an image, and then `AS NAME` or nothing")),
    };
    let fits = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let is_name = |name: &&str| name.starts_with(char::is_alphabetic) && name.chars().all(fits);
    if let Some(name) = name.filter(|name| !is_name(name)) {
        return Err(Error::new(format!("`{name}` cannot be the name of a stage")));
    }
    Ok(Instruction::From { image: image.to_owned(), name: name.map(str::to_lowercase), platform })
}

fn command(text: &str) -> Command {
    match words::json_list(text) {
        Some(words) => Command::Exec(words),
        None if text.is_empty() => Command::Exec(Vec::new()),
        None => Command::Shell(text.to_owned()),
    }
}

fn run(flags: &[(&str, &str)], rest: &str, heredocs: &[Heredoc]) -> Result<Instruction> {
    let (mut mounts, mut network) = (Vec::new(), true);
    for &flag in flags {
        match flag {
            ("mount", fields) => mounts.push(WrittenMount::parse(fields)?),
            ("network", "none") => network = false,
            // A step is root of a machine of its own, which is all that `insecure` asks for.
            ("network", "default") | ("security", "sandbox" | "insecure") => {}
            (name, value) => return Err(unknown_flag("RUN", name, value)),
        }
    }
    let alone = |name: &str| {
        let opened = rest.strip_prefix("<<").map(|rest| rest.trim_start_matches('-').trim_start());
        opened.is_some_and(|rest| rest.trim_matches(['"', '\'']) == name)
    };
    let command = match heredocs {
        [] => command(rest),
        [only] if alone(&only.name) && only.body.starts_with("#!") => Command::Script(only.clone()),
        [only] if alone(&only.name) => Command::Shell(only.body.clone()),
        _ => Command::Shell(heredocs.iter().fold(format!("{rest}\n"), |script, heredoc| {
            format!("{script}{}{}\n", heredoc.body, heredoc.name)
        })),
    };
    if matches!(&command, Command::Exec(words) if words.is_empty()) {
        return Err(Error::new("RUN needs a command"));
    }
    Ok(Instruction::Run { command, mounts, network })
}

fn copy(line: &Line, flags: &[(&str, &str)], rest: &str, escape: char) -> Result<WrittenCopy> {
    let (keyword, is_add) = (&line.keyword, line.keyword == "ADD");
    let mut copy = WrittenCopy { is_add, ..WrittenCopy::default() };
    for &flag in flags {
        match flag {
            ("from", from) if !is_add => copy.from = Some(from.to_owned()),
            ("chown", owner) => copy.owner = Some(owner.to_owned()),
            ("chmod", mode) => copy.mode = Some(mode.to_owned()),
            ("unpack", value @ ("true" | "false")) if is_add => {
                copy.unpacks = Some(value == "true")
            }
            ("parents", value @ ("true" | "false")) if !is_add => {
                copy.keeps_parents = value == "true"
            }
            ("checksum", checksum) if is_add => copy.checksum = Some(checksum.to_owned()),
            ("exclude", pattern) => copy.exclude.push(pattern.to_owned()),
            // It is about how Docker caches the files, not about what they are.
            ("link", "true" | "false") => {}
            (name, value) => return Err(unknown_flag(keyword, name, value)),
        }
    }
    let split = || words::split(rest, escape).into_iter().map(str::to_owned).collect();
    let mut words = words::json_list(rest).unwrap_or_else(split).into_iter();
    let destination = words.next_back().filter(|_| words.len() > 0);
    let missing = || Error::new(format!("{keyword} needs a source and a destination"));
    copy.destination = destination.filter(|word| !word.starts_with("<<")).ok_or_else(missing)?;
    copy.heredocs = line.heredocs.clone();
    while let Some(word) = words.next() {
        match word.strip_prefix("<<").filter(|_| !copy.heredocs.is_empty()) {
            Some("" | "-") => drop(words.next()),
            Some(_) => {}
            None => copy.paths.push(word),
        }
    }
    copy.paths.iter().try_for_each(|path| copy.is_url(path).map(drop))?;
    if copy.checksum.is_some() && (copy.paths.len(), copy.heredocs.len()) != (1, 0) {
        return Err(Error::new("--checksum takes one source"));
    }
    Ok(copy)
}

impl WrittenCopy {
    /// Whether a source is a file to download. A Git repository is refused.
    pub fn is_url(&self, path: &str) -> Result<bool> {
        let begins = |starts: &[&str]| starts.iter().any(|start| path.starts_with(start));
        let is_url = begins(&["http://", "https://"]);
        let address = path.split(['#', '?']).next().unwrap_or_default();
        if self.is_add
            && (begins(&["git@", "git://", "ssh://"]) || is_url && address.ends_with(".git"))
        {
            return Err(Error::new("ADD of a Git repository is not supported")
                .hint("clone it in a RUN step"));
        }
        if is_url && !self.is_add {
            return Err(Error::new("COPY takes no URL").hint("use ADD"));
        }
        Ok(is_url)
    }
}

fn pairs(arguments: &str, escape: char) -> Result<Vec<(String, String)>> {
    if let Some((name, value)) = words::first(arguments, escape)
        && !name.contains('=')
    {
        if value.is_empty() {
            return Err(Error::new(format!("`{name}` has no value")).hint("write NAME=VALUE"));
        }
        return Ok(vec![(name.to_owned(), value.to_owned())]);
    }
    let pair = |word: &str| match word.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.to_owned(), value.to_owned())),
        _ => Err(Error::new(format!("`{word}` is not NAME=VALUE"))
            .hint("put quotes around a value that has spaces")),
    };
    words::split(arguments, escape).into_iter().map(pair).collect()
}
