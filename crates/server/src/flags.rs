//! Refusing the settings that a role would ignore.

use aenv_cli::failure::hinted;
use anyhow::Result;
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};

use crate::cluster::{self, NodeArgs, Role};
use crate::{edge, engine, log, runtime};

/// The ids of the arguments that have more than their default.
#[derive(Clone, Debug)]
pub struct Given(Vec<String>);

impl FromArgMatches for Given {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let is_given = |id: &&str| matches.value_source(id) != Some(ValueSource::DefaultValue);
        Ok(Self(matches.ids().map(|id| id.as_str()).filter(is_given).map(Into::into).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}

impl Args for Given {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

fn ids<T: Args>() -> Vec<String> {
    T::augment_args(Command::new("")).get_arguments().map(|arg| arg.get_id().to_string()).collect()
}

impl Given {
    pub fn check(&self, role: Option<Role>) -> Result<()> {
        let (foreign, kept, whose) = match role {
            None => (ids::<cluster::Args>(), Vec::new(), "a server with --role"),
            Some(Role::Node) => (ids::<edge::Args>(), vec!["listen".into()], "gateways"),
            Some(Role::Gateway) => {
                let all = [ids::<runtime::Args>(), ids::<engine::Options>(), ids::<NodeArgs>()];
                (all.concat(), ids::<log::Args>(), "nodes")
            }
        };
        let Some(id) = self.0.iter().find(|id| foreign.contains(id) && !kept.contains(id)) else {
            return Ok(());
        };
        let problem = format!("--{} is for {whose}", id.replace('_', "-"));
        Err(hinted(problem, "take it out of this server's flags, variables and settings file"))
    }
}
