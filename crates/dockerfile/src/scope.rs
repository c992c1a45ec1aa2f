//! The variables and settings of one stage, as its instructions change them.

use aenv_types::Defaults;
use aenv_types::build::{Filter, join};

use crate::expand::{Syntax, expand};
use crate::instruction::{Command, Instruction, WrittenCopy, parse_trigger};
use crate::plan::{Strings, is_proxy};
use crate::{Action, Copy, Error, Plan, Result, Run, Source, Stage, Step};

pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Where Docker puts a here-document that is a program.
const SCRIPT_DIR: &str = "/dev/pipes";

/// What a stage inherits from its image or from an earlier stage, and hands on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub defaults: Defaults,
    /// An argument hides the variable of its name, until an `ENV` sets that again.
    pub args: Strings,
}

#[derive(Debug)]
pub struct Scope<'a> {
    pub settings: Settings,
    plan: &'a Plan,
    position: usize,
    has_own_cmd: bool,
}

impl<'a> Scope<'a> {
    pub fn new(plan: &'a Plan, stage: &Stage, mut settings: Settings) -> Result<Self> {
        settings.defaults.env.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
        // Each stage keeps a copy of all that it has inherited.
        let Settings { defaults, args } = &settings;
        let pairs = defaults.env.iter().chain(args).flat_map(|(name, value)| [name, value]);
        let words = [&defaults.shell, &defaults.on_build, &defaults.entrypoint, &defaults.cmd]
            .into_iter()
            .flatten();
        let texts = pairs.chain(words).chain(&defaults.user).chain(&defaults.workdir);
        let counted = plan.count(texts.map(|text| size_of::<String>() + text.len()).sum());
        counted.map_err(|error| error.at(stage.from.line))?;
        Ok(Self { settings, plan, position: stage.position, has_own_cmd: false })
    }

    /// Takes the `ONBUILD` instructions of the base, which run before the stage's own steps.
    pub fn take_triggers(&mut self, stage: &Stage) -> Result<Vec<Step>> {
        let step = |text: String| {
            let (line, first) = (stage.from.line, text.lines().next().unwrap_or_default());
            let instruction = parse_trigger(&text).map_err(|error| error.at(line))?;
            Ok(Step { line, text: format!("ONBUILD {first}"), instruction })
        };
        std::mem::take(&mut self.settings.defaults.on_build).into_iter().map(step).collect()
    }

    pub fn apply(&mut self, step: &Step) -> Result<Action> {
        self.act(&step.instruction).map_err(|error| error.at(step.line))
    }

    fn act(&mut self, instruction: &Instruction) -> Result<Action> {
        match instruction {
            Instruction::Run { command, mounts, network } => {
                let origin = |word: &str| self.plan.origin(word, self.position);
                let mounts = mounts.iter();
                let mounts = mounts.map(|m| m.resolve(self.workdir(), |w| self.word(w), origin));
                let (Settings { args, defaults, .. }, given) = (&self.settings, &self.plan.given);
                let proxies = given.clone().into_iter().filter(|(name, _)| is_proxy(name));
                let script = if let Command::Script(it) = command { Some(it) } else { None };
                return Ok(Action::Run(Run {
                    command: self.command(command),
                    script: script.map(|script| script.body.clone()),
                    env: defaults.env.clone().into_iter().chain(args.clone()).collect(),
                    proxies: proxies.collect(),
                    mounts: mounts.collect::<Result<_>>()?,
                    network: *network,
                }));
            }
            Instruction::Copy(copy) => return self.copy(copy).map(Action::Copy),
            Instruction::Workdir(word) => {
                let directory = join(self.workdir(), &self.word(word)?);
                self.settings.defaults.workdir = Some(directory.clone());
                if directory != "/" {
                    return Ok(Action::MakeDirectory(directory));
                }
            }
            Instruction::Arg(args) => {
                args.iter().try_for_each(|(name, usual)| self.declare(name, usual.as_deref()))?;
            }
            Instruction::Env(pairs) => {
                // All are expanded before any is set.
                let pair =
                    |(name, value): &(String, String)| Ok((self.word(name)?, self.word(value)?));
                let pairs = pairs.iter().map(pair).collect::<Result<Vec<_>>>()?;
                pairs.iter().for_each(|(name, _)| drop(self.settings.args.remove(name)));
                self.settings.defaults.env.extend(pairs);
            }
            Instruction::User(word) => {
                self.settings.defaults.user =
                    Some(self.word(word)?).filter(|user| !user.is_empty());
            }
            Instruction::NeedsVm => self.settings.defaults.vm = true,
            Instruction::OnBuild(text, _) => self.settings.defaults.on_build.push(text.clone()),
            Instruction::Shell(shell) => self.settings.defaults.shell = shell.clone(),
            Instruction::Cmd(command) => {
                self.settings.defaults.cmd = self.command(command);
                self.settings.defaults.startup = None;
                self.has_own_cmd = true;
            }
            Instruction::Entrypoint(command) => {
                self.settings.defaults.entrypoint = self.command(command);
                self.settings.defaults.startup = None;
                if !self.has_own_cmd {
                    self.settings.defaults.cmd.clear();
                }
            }
            Instruction::From { .. } | Instruction::Inert => return Ok(Action::Inert),
        }
        Ok(Action::Nothing)
    }

    fn workdir(&self) -> &str {
        self.settings.defaults.workdir.as_deref().unwrap_or("/")
    }

    fn expand(&self, text: &str, syntax: Syntax) -> Result<String> {
        let Settings { args, defaults, .. } = &self.settings;
        let variables = |name: &str| args.get(name).or_else(|| defaults.env.get(name)).cloned();
        self.plan.counted(expand(text, syntax, &variables).map_err(Error::new)?)
    }

    fn word(&self, word: &str) -> Result<String> {
        self.expand(word, Syntax::Word(self.plan.escape))
    }

    fn declare(&mut self, name: &str, usual: Option<&str>) -> Result<()> {
        let value = match (self.plan.given.get(name), usual) {
            (Some(given), _) => Some(given.clone()),
            (None, Some(word)) => Some(self.word(word)?),
            (None, None) => self.plan.globals.get(name).cloned(),
        };
        self.settings.args.extend(value.map(|value| (name.to_owned(), value)));
        Ok(())
    }

    fn command(&self, command: &Command) -> Vec<String> {
        match command {
            Command::Exec(words) => words.clone(),
            Command::Script(script) => {
                vec![join(SCRIPT_DIR, &script.name.replace(['/', '.'], "_"))]
            }
            Command::Shell(text) => match &self.settings.defaults.shell[..] {
                [] => ["/bin/sh", "-c", text].map(str::to_owned).into(),
                shell => shell.iter().chain([text]).cloned().collect(),
            },
        }
    }

    fn source(&self, copy: &WrittenCopy, path: String) -> Result<Source> {
        let checksum = copy.checksum.as_ref().map(|word| self.word(word)).transpose()?;
        if copy.is_url(&path)? {
            let checksum = checksum.as_deref().map(sha256).transpose()?;
            return Ok(Source::Url { url: path, checksum, unpacks: copy.unpacks == Some(true) });
        }
        if checksum.is_some() {
            return Err(Error::new("--checksum is only for a URL"));
        }
        // The parents are kept from the first `/./` on, or else from the root.
        let (root, only) = match path.split_once("/./").unwrap_or(("", &path)) {
            (root, rest) if copy.keeps_parents => {
                (join("/", root), join("/", rest)[1..].to_owned())
            }
            _ => (path, String::new()),
        };
        let exclude = copy.exclude.iter().map(|word| self.word(word)).collect::<Result<_>>()?;
        let (patterns, filter) =
            (vec![root], Filter { only: Some(only).filter(|it| !it.is_empty()), exclude });
        Ok(match copy.from.as_deref() {
            Some(from) => {
                Source::Other { from: self.plan.origin(from, self.position)?, patterns, filter }
            }
            None => {
                Source::Context { patterns, filter, unpacks: copy.unpacks.unwrap_or(copy.is_add) }
            }
        })
    }

    fn copy(&self, copy: &WrittenCopy) -> Result<Copy> {
        let mut sources = Vec::new();
        for word in &copy.paths {
            match (sources.last_mut(), self.source(copy, self.word(word)?)?) {
                // Each source takes a file on the host, so those that can share one do.
                (
                    Some(Source::Context { patterns, .. }),
                    Source::Context { patterns: more, .. },
                )
                | (Some(Source::Other { patterns, .. }), Source::Other { patterns: more, .. })
                    if !copy.keeps_parents =>
                {
                    patterns.extend(more)
                }
                (_, source) => sources.push(source),
            }
        }
        for heredoc in &copy.heredocs {
            let text = match heredoc.expands {
                true => self.expand(&heredoc.body, Syntax::Document)?,
                false => heredoc.body.clone(),
            };
            sources.push(Source::Text { name: heredoc.name.clone(), text });
        }
        let written = self.word(&copy.destination)?;
        let is_directory = matches!(written.rsplit('/').next(), Some("" | "." | ".."))
            || copy.paths.len() + copy.heredocs.len() > 1;
        let mut destination = join(self.workdir(), &written);
        if is_directory && destination != "/" {
            destination.push('/');
        }
        let option = |word: &Option<String>| {
            let value = word.as_ref().map(|word| self.word(word)).transpose()?;
            Ok(value.filter(|value| !value.is_empty()))
        };
        let mode = option(&copy.mode)?.map(|mode| mode.parse().map_err(Error::new)).transpose()?;
        let owner = option(&copy.owner)?;
        Ok(Copy { sources, destination, owner, mode: mode.unwrap_or_default() })
    }
}

fn sha256(checksum: &str) -> Result<String> {
    let is_hash = |hex: &&str| hex.len() == 64 && hex.bytes().all(|it| it.is_ascii_hexdigit());
    let wrong =
        || Error::new(format!("`{checksum:.80}` is not `sha256:` and 64 hexadecimal digits"));
    checksum.strip_prefix("sha256:").filter(is_hash).map(str::to_lowercase).ok_or_else(wrong)
}
