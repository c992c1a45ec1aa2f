//! Building from a list of steps, with the meaning that E2B gives them.

use std::collections::BTreeMap;
use std::sync::Arc;

use aenv_builder::build::{Archive, BuildSession, Disk, Files, Operation, Run, StepError};
use aenv_dockerfile::{DEFAULT_PATH, expand_variables};
use aenv_types::agent::Purpose;
use aenv_types::build::guest::{NewUser, Placement};
use aenv_types::build::{Failure, LogKind, ModeChange, join};
use aenv_types::pull::Credentials;
use aenv_types::{Defaults, Refusal, SnapshotId, Startup};

use super::Builds;
use super::bases::{self, Outcome};
use super::job::Work;
use crate::attempts::{failure, no_such_build};
use crate::jobs::Job;
use crate::{Result, limits};

const USER: &str = "user";
const HOME: &str = "/home/user";
/// E2B's default for a start command that comes with no ready command.
const DEFAULT_READY: &str = "sleep 20";

#[derive(Debug)]
pub struct StepList {
    pub base: Base,
    /// The steps in order. From the first whose flag is set, none is taken from the cache.
    pub steps: Vec<(Step, bool)>,
    pub force: bool,
    pub start_command: Option<String>,
    pub ready_command: Option<String>,
}

#[derive(Debug)]
pub enum Base {
    Image(String, Option<Credentials>),
    Template(String),
}

#[derive(Debug)]
pub enum Step {
    Run {
        command: String,
        user: Option<String>,
    },
    Copy {
        upload: String,
        source: String,
        destination: String,
        owner: Option<String>,
        mode: ModeChange,
    },
    Env(Vec<(String, String)>),
    Workdir(String),
    User(String),
}

impl Step {
    fn text(&self) -> String {
        match self {
            Self::Run { command, .. } => format!("RUN {command}"),
            Self::Copy { source, destination, .. } => format!("COPY {source} {destination}"),
            // Values may be tokens.
            Self::Env(pairs) => {
                pairs.iter().fold("ENV".into(), |text, (name, _)| text + " " + name)
            }
            Self::Workdir(path) => format!("WORKDIR {path}"),
            Self::User(name) => format!("USER {name}"),
        }
    }
}

struct Prepared {
    list: StepList,
    uploads: BTreeMap<String, Arc<Archive>>,
}

fn at(step: impl ToString) -> impl FnOnce(Failure) -> Failure {
    move |cause| Failure { step: Some(step.to_string()), ..cause }
}

impl Builds {
    pub async fn start_build(&self, template: &str, build: &str, list: StepList) -> Result<()> {
        let attempt = self.attempts.attempt(build).await?;
        let attempt = attempt.filter(|a| [a.template.as_str(), &a.name].contains(&template));
        let attempt = attempt.ok_or_else(|| no_such_build(build))?;
        let mut uploads = BTreeMap::new();
        for (step, _) in &list.steps {
            if let Step::Copy { upload, source, .. } = step {
                let missing =
                    || Refusal::invalid(format!("the files of `{source}` were not uploaded"));
                let archive = self.contexts.uploaded(upload).await?.ok_or_else(missing)?;
                uploads.insert(upload.clone(), archive);
            }
        }
        let (Base::Image(base, _) | Base::Template(base)) = &list.base;
        let source = format!("steps on {base:.500}");
        let slot = self.jobs.begin(Job::Build)?;
        self.launch(attempt, slot, source, Prepared { list, uploads }).await
    }
}

impl Work for Prepared {
    async fn perform(&self, builds: &Builds, session: &mut BuildSession) -> Outcome<SnapshotId> {
        let StepList { base, steps, start_command, ready_command, .. } = &self.list;
        session.set_purpose(Purpose::TemplateSteps);
        let (mut disk, mut defaults) = provide(builds, base, session).await.map_err(at("base"))?;
        let (mut force, base_env) = (self.list.force, defaults.env.clone());
        for (number, (step, forced)) in (1..).zip(steps) {
            force |= forced;
            session.log(LogKind::Step, format!("[{number}/{}] {:.500}", steps.len(), step.text()));
            if let Some(operation) = self.operation(step, &mut defaults).map_err(at(number))? {
                let applied = session.apply(&disk, &operation, force).await;
                disk = applied.map_err(|error| explain(step, error)).map_err(at(number))?;
            }
        }
        // On E2B a step's variables reach later steps and the start command but no other command,
        // so programs pass tokens in them.
        let mut env = std::mem::replace(&mut defaults.env, base_env);
        env.retain(|name, value| defaults.env.get(name) != Some(value));
        if start_command.is_some() || ready_command.is_some() {
            let ready = ready_command.clone().unwrap_or_else(|| DEFAULT_READY.into());
            defaults.startup =
                Some(Startup { command: start_command.clone().unwrap_or_default(), ready, env });
        }
        bases::finish(session, &disk, defaults, false, force).await.map_err(at("finalize"))
    }
}

/// Gives the base with E2B's user added, who is the default unless the base names another.
async fn provide(
    builds: &Builds,
    base: &Base,
    session: &mut BuildSession,
) -> Outcome<(Disk, Defaults)> {
    let (Base::Image(name, _) | Base::Template(name)) = base;
    session.log(LogKind::Step, format!("FROM {name:.500}"));
    let (disk, settings) = match base {
        Base::Image(_, login) => {
            bases::from_image(session, &builds.sources.source(name)?, |_| login.clone()).await?
        }
        Base::Template(_) => {
            let build = builds.templates.named(name, "build on").await?;
            bases::from_template(session, &build).await?
        }
    };
    let mut defaults = settings.defaults;
    if !defaults.on_build.is_empty() {
        let message = format!("{name} has ONBUILD instructions, which only `aenv build` runs");
        return Err(failure(message));
    }
    defaults.env.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
    if defaults.user.is_none() {
        defaults.user = Some(USER.into());
        defaults.workdir.take_if(|workdir| workdir == "/");
    }
    session.log(LogKind::Step, format!("adding the user `{USER}`, with sudo"));
    let user = Operation::AddUser(NewUser { name: USER.into(), privileged: true });
    Ok((session.apply(&disk, &user, false).await?, defaults))
}

/// Describes a failed step in the words of E2B's own builder, which programs look for.
fn explain(step: &Step, error: StepError) -> Failure {
    let code = if let StepError::UnknownUser(_) = error { "unauthenticated: " } else { "" };
    let cause = Failure::from(error);
    let what = match step {
        Step::Run { command, .. } => {
            format!("failed to run command '{command:.500}': command failed")
        }
        _ => format!("`{:.500}` failed", step.text()),
    };
    Failure { message: format!("{what}: {code}{}", cause.message), ..cause }
}

impl Prepared {
    fn operation(&self, step: &Step, defaults: &mut Defaults) -> Outcome<Option<Operation>> {
        let user = defaults.user.clone().unwrap_or_else(|| USER.into());
        // E2B has root's shell expand these.
        let expand = |text: &str| {
            let home = |name| (name == "HOME").then(|| "/root".to_owned());
            let value =
                |name: &str| defaults.env.get(name).cloned().or_else(|| home(name.to_owned()));
            expand_variables(text, &value)
                .map_err(|e| failure(format!("`{:.500}` failed: {e}", step.text())))
        };
        Ok(match step {
            Step::Run { command, user: own } => Some(Operation::Run(Run {
                command: ["/bin/bash", "-l", "-c", command].map(str::to_owned).into(),
                user: own.clone().unwrap_or(user),
                workdir: defaults.workdir.clone(),
                env: defaults.env.clone(),
                ..Run::default()
            })),
            Step::Copy { upload, source, destination, owner, mode } => {
                let selection = self.uploads[upload].select_matched(source);
                let selection = selection.map_err(|error| explain(step, error.into()))?;
                let mut destination = expand(destination)?;
                if let Some(workdir) =
                    defaults.workdir.as_ref().filter(|_| !destination.starts_with('/'))
                {
                    destination = format!("{}/{destination}", workdir.trim_end_matches('/'));
                }
                let owner = owner.as_deref().map(expand).transpose()?.or(Some(user.clone()));
                let placement = Placement {
                    destination,
                    user: Some(user),
                    owner,
                    mode: *mode,
                    spares_directories: true,
                    replaces: false,
                };
                let files = vec![Files::Uploaded { selection, unpacks: false }];
                Some(Operation::Copy(files, placement))
            }
            Step::Env(pairs) => {
                let (mut env, mut added) = (defaults.env.clone(), 0);
                for (name, value) in pairs {
                    let value = expand(value)?;
                    added += value.len();
                    // One large value, used many times over, would fill the server's memory.
                    if added > limits::MOST_ENV_BYTES {
                        let most = limits::MOST_ENV_BYTES;
                        let message = format!("the variables are over {most} bytes together");
                        return Err(failure(message));
                    }
                    env.insert(name.clone(), value);
                }
                limits::env(&env)?;
                defaults.env = env;
                None
            }
            Step::Workdir(path) => {
                let destination = join(defaults.workdir.as_deref().unwrap_or("/"), &expand(path)?);
                defaults.workdir = Some(destination.clone());
                // Every Dockerfile gets these two from the SDKs, and neither is worth a boot.
                (!["/", HOME].contains(&destination.as_str())).then(|| {
                    let placement =
                        Placement { destination, owner: Some(user), ..Placement::default() };
                    Operation::Copy(vec![Files::EmptyDirectory], placement)
                })
            }
            Step::User(spec) => {
                let spec = expand(spec)?;
                let name = spec.split(':').next().unwrap_or_default().to_owned();
                defaults.user = Some(spec);
                let exists = ["root", USER].contains(&name.as_str()) || name.parse::<u32>().is_ok();
                (!exists).then_some(Operation::AddUser(NewUser { name, privileged: false }))
            }
        })
    }
}
