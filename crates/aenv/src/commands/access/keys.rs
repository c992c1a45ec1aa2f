//! `aenv key`.

use aenv_client::Client;
use aenv_types::Team;
use aenv_types::access::{NewKey, Role};
use anyhow::Result;
use serde_json::json;

use crate::Global;
use crate::commands::{explain, print, table};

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
            print::note(format_args!(
                "made the {role} key {} of team {}",
                issued.about.id, new.team
            ));
            print::plain(global, &issued.key, &json!(issued))
        }
        Command::List { team } => {
            let keys = client.keys(team.as_ref()).await?.iter().map(|key| json!(key)).collect();
            table::list(global, keys, ["ID", "TEAM", "ROLE", "NAME", "CREATED", "REVOKED"], |key| {
                let [id, team, role, name] =
                    ["id", "team", "role", "name"].map(|f| print::text(&key[f]));
                [
                    id,
                    team,
                    role,
                    name,
                    print::when(&key["created_at"]),
                    print::when(&key["revoked_at"]),
                ]
            })
        }
        Command::Revoke { ids } => {
            let mut results = Vec::new();
            for id in ids {
                results.push(client.revoke_key(&id).await.map_err(Into::into));
            }
            explain::all(results)
        }
    }
}
