//! `aenv key`.

use aenv_client::Client;
use aenv_types::Team;
use aenv_types::access::{NewKey, Role};
use anyhow::Result;

use crate::global::Global;
use crate::print::text;
use crate::{explain, print, table};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Make a key, and its team if that is new, and print the key; it is never shown again
    Create {
        /// The team that it belongs to
        #[arg(long)]
        team: Team,
        /// What it may do
        #[arg(long, default_value = "user")]
        role: RoleName,
        /// What it is for
        #[arg(long)]
        name: Option<String>,
    },
    /// List keys by their ids
    #[command(visible_alias = "ls")]
    List {
        /// Only this team's
        #[arg(long)]
        team: Option<Team>,
    },
    /// Make keys stop working; their team's sandboxes run on
    Revoke {
        /// As `aenv key list` shows them
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
    },
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum RoleName {
    Admin,
    User,
    ReadOnly,
}

pub async fn run(client: &Client, command: Command, global: &Global) -> Result<()> {
    match command {
        Command::Create { team, role, name } => {
            let role = match role {
                RoleName::Admin => Role::Admin,
                RoleName::User => Role::User,
                RoleName::ReadOnly => Role::ReadOnly,
            };
            let new = NewKey { team, role, name: name.unwrap_or_default() };
            let issued = client.create_key(&new).await?;
            let id = &issued.about.id;
            print::note(format_args!("made the {role} key {id} of team {}", new.team));
            print::plain(global, &issued.key, &issued)
        }
        Command::List { team } => {
            let headings = ["ID", "TEAM", "ROLE", "NAME", "CREATED", "REVOKED"];
            table::list(global, client.keys(team.as_ref()).await?, headings, |key| {
                let [created, revoked] = [key.created_at, key.revoked_at].map(print::when);
                let name = key.name.clone();
                [text(&key.id), text(&key.team), text(&key.role), name, created, revoked]
            })
        }
        Command::Revoke { ids } => {
            explain::each(&ids, 1, async |id| Ok(client.revoke_key(id).await?)).await
        }
    }
}
