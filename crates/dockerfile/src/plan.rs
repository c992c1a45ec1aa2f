//! A Dockerfile's stages, and which of them a target needs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::expand::{Syntax, expand};
use crate::instruction::{self, Instruction};
use crate::{Error, Origin, Result, lines};

/// A small Dockerfile can use one large value thousands of times.
const MOST_MADE_MIB: usize = 16;
const PLATFORMS: [&str; 3] = ["linux/amd64", "linux/x86_64", "linux"];
const PLATFORM_ARGS: [(&str, &str); 4] =
    [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];
/// These build arguments reach `RUN` without an `ARG`, in upper or lower case.
const PROXY_ARGS: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];

pub(crate) type Strings = BTreeMap<String, String>;

#[derive(Clone, Debug)]
pub struct Step {
    pub line: usize,
    /// The instruction on one line, without its here-documents.
    pub text: String,
    pub(crate) instruction: Instruction,
}

impl Step {
    pub fn has_cache_mounts(&self) -> bool {
        self.instruction.has_cache_mounts()
    }
}

#[derive(Debug)]
pub struct Dockerfile {
    escape: char,
    steps: Vec<Step>,
}

#[derive(Debug)]
pub struct Stage {
    pub position: usize,
    pub from: Step,
    pub origin: Origin,
    pub steps: Vec<Step>,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// The stages to build, each after those that it needs. The last is the target.
    pub stages: Vec<Stage>,
    /// Build arguments that no `ARG` declares.
    pub unused_args: Vec<String>,
    /// The templates and images that the stages name.
    pub named: BTreeSet<String>,
    pub(crate) escape: char,
    pub(crate) given: Strings,
    pub(crate) globals: Strings,
    names: Vec<Option<String>>,
    /// How much text the build has made so far, by expanding variables and by copying them.
    made_bytes: AtomicUsize,
}

impl Dockerfile {
    pub fn parse(text: &str) -> Result<Self> {
        let (escape, lines) = lines::read(text)?;
        let step = |line: &lines::Line| {
            let instruction = instruction::parse(line, escape).map_err(|e| e.at(line.number))?;
            let words = line.arguments.split_whitespace().collect::<Vec<_>>().join(" ");
            Ok(Step { line: line.number, text: format!("{} {words}", line.keyword), instruction })
        };
        let steps = lines.iter().map(step).collect::<Result<Vec<_>>>()?;
        match steps.iter().find(|step| !matches!(step.instruction, Instruction::Arg(_))) {
            Some(Step { instruction: Instruction::From { .. }, .. }) => Ok(Self { escape, steps }),
            Some(step) => Err(Error::new("only ARG may come before the first FROM").at(step.line)),
            None => Err(Error::new("it has no FROM")),
        }
    }

    pub fn plan(self, target: Option<&str>, args: &Strings) -> Result<Plan> {
        let unused_args = args.keys().filter(|name| !self.declares(name)).cloned().collect();
        let mut plan =
            Plan { unused_args, escape: self.escape, given: args.clone(), ..Plan::default() };
        for (name, value) in PLATFORM_ARGS {
            plan.globals.insert(format!("BUILD{name}"), value.to_owned());
            plan.globals.insert(format!("TARGET{name}"), value.to_owned());
        }
        for step in self.steps {
            let line = step.line;
            plan.add(step).map_err(|error| error.at(line))?;
        }
        let last = target.map_or(Ok(plan.stages.len() - 1), |target| plan.target(target))?;
        plan.keep_needed(last)?;
        Ok(plan)
    }

    fn declares(&self, name: &str) -> bool {
        is_proxy(name)
            || self.steps.iter().any(|step| {
                matches!(&step.instruction, Instruction::Arg(args) if args.iter().any(|a| a.0 == name))
            })
    }
}

pub(crate) fn is_proxy(name: &str) -> bool {
    PROXY_ARGS.iter().any(|proxy| proxy.eq_ignore_ascii_case(name))
}

impl Plan {
    pub fn reads_context(&self) -> bool {
        self.instructions().any(|instruction| match instruction {
            Instruction::Copy(copy) => {
                copy.from.is_none() && copy.paths.iter().any(|path| copy.is_url(path) != Ok(true))
            }
            Instruction::Run { mounts, .. } => mounts.iter().any(|mount| mount.reads_context()),
            _ => false,
        })
    }

    pub fn needs_vm(&self) -> bool {
        self.instructions().any(|instruction| matches!(instruction, Instruction::NeedsVm))
    }

    pub fn has_cache_mounts(&self) -> bool {
        self.instructions().any(Instruction::has_cache_mounts)
    }

    fn instructions(&self) -> impl Iterator<Item = &Instruction> {
        self.stages.iter().flat_map(|stage| self.run_by(stage)).map(|(_, instruction)| instruction)
    }

    /// What a stage runs, with each line. The triggers of a template or an image are not known yet.
    fn run_by<'a>(&'a self, stage: &'a Stage) -> impl Iterator<Item = (usize, &'a Instruction)> {
        let base = match stage.origin {
            Origin::Stage(base) => self.stages.binary_search_by_key(&base, |it| it.position).ok(),
            _ => None,
        };
        let triggers = base.into_iter().flat_map(|base| &self.stages[base].steps);
        let triggers = triggers.filter_map(|step| match &step.instruction {
            Instruction::OnBuild(_, trigger) => Some((step.line, &**trigger)),
            _ => None,
        });
        triggers.chain(stage.steps.iter().map(|step| (step.line, &step.instruction)))
    }

    fn expand(&self, word: &str) -> Result<String> {
        let variables = |name: &str| self.globals.get(name).cloned();
        self.counted(expand(word, Syntax::Word(self.escape), &variables).map_err(Error::new)?)
    }

    /// Counts text that the build has made, and fails once there is too much of it in all.
    pub(crate) fn count(&self, bytes: usize) -> Result<()> {
        if self.made_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes > MOST_MADE_MIB << 20 {
            let problem = format!("its variables expand to over {MOST_MADE_MIB} MiB in all");
            return Err(Error::new(problem));
        }
        Ok(())
    }

    pub(crate) fn counted(&self, text: String) -> Result<String> {
        self.count(text.len()).map(|()| text)
    }

    fn add(&mut self, step: Step) -> Result<()> {
        match (&step.instruction, self.stages.last_mut()) {
            (Instruction::From { name, .. }, _) => {
                if let Some(name) = name.as_ref().filter(|_| self.names.contains(name)) {
                    return Err(Error::new(format!("an earlier stage is also named `{name}`")));
                }
                let (position, origin) = (self.names.len(), Origin::Scratch);
                self.names.push(name.clone());
                self.stages.push(Stage { position, from: step, origin, steps: Vec::new() });
            }
            (_, Some(stage)) => stage.steps.push(step),
            (Instruction::Arg(args), None) => {
                for (name, usual) in args {
                    let usual = || usual.as_ref().map(|word| self.expand(word));
                    if let Some(value) = self.given.get(name).cloned().map(Ok).or_else(usual) {
                        self.globals.insert(name.clone(), value?);
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|own| own.as_ref().is_some_and(|o| o.eq_ignore_ascii_case(name)))
    }

    fn target(&self, name: &str) -> Result<usize> {
        self.position(name).ok_or_else(|| {
            let names: Vec<_> = self.names.iter().flatten().map(String::as_str).collect();
            let hint = match names.is_empty() {
                true => "name one with `FROM IMAGE AS NAME`".to_owned(),
                false => format!("its stages are {}", names.join(", ")),
            };
            Error::new(format!("it has no stage named `{name}`")).hint(hint)
        })
    }

    /// What `--from` means in the stage at `position`.
    pub(crate) fn origin(&self, word: &str, position: usize) -> Result<Origin> {
        let name = self.expand(word)?;
        match self.position(&name).or_else(|| name.parse().ok()) {
            Some(stage) if stage < position => Ok(Origin::Stage(stage)),
            Some(_) => Err(Error::new(format!("the stage `{name}` does not come before this one"))),
            None => outside(name, word),
        }
    }

    fn base(&self, stage: &Stage) -> Result<Origin> {
        let Instruction::From { image, platform, .. } = &stage.from.instruction else {
            return Ok(Origin::Scratch);
        };
        let platform = platform.as_ref().map(|word| self.expand(word)).transpose()?;
        if let Some(other) = platform.filter(|p| !p.is_empty() && !PLATFORMS.contains(&p.as_str()))
        {
            return Err(Error::new(format!("sandboxes are linux/amd64, not {other}")));
        }
        let name = self.expand(image)?;
        // `FROM node AS node` means the image.
        let earlier = self.position(&name).filter(|&found| found < stage.position);
        earlier.map_or_else(|| outside(name, image), |found| Ok(Origin::Stage(found)))
    }

    fn keep_needed(&mut self, target: usize) -> Result<()> {
        let mut needed = BTreeSet::from([Origin::Stage(target)]);
        for position in (0..=target).rev() {
            if !needed.contains(&Origin::Stage(position)) {
                continue;
            }
            let stage = &self.stages[position];
            let origin = self.base(stage).map_err(|error| error.at(stage.from.line))?;
            needed.insert(origin.clone());
            self.stages[position].origin = origin;
            for (line, instruction) in self.run_by(&self.stages[position]) {
                let words: Vec<_> = match instruction {
                    Instruction::Copy(copy) => copy.from.as_deref().into_iter().collect(),
                    Instruction::Run { mounts, .. } => {
                        mounts.iter().filter_map(|mount| mount.from()).collect()
                    }
                    _ => Vec::new(),
                };
                for word in words {
                    needed.insert(self.origin(word, position).map_err(|error| error.at(line))?);
                }
            }
        }
        self.stages.retain(|stage| needed.contains(&Origin::Stage(stage.position)));
        let name = |origin| if let Origin::Named(name) = origin { Some(name) } else { None };
        self.named = needed.into_iter().filter_map(name).collect();
        Ok(())
    }
}

fn outside(name: String, written: &str) -> Result<Origin> {
    match name.as_str() {
        "" => Err(Error::new(format!("`{written}` names no image"))
            .hint("declare its variable with ARG before the first FROM, and give it a value")),
        "scratch" => Ok(Origin::Scratch),
        _ => Ok(Origin::Named(name)),
    }
}
