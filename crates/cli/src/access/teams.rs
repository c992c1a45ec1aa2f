//! `aenv team`.

use aenv_client::{Client, StatusCode};
use aenv_types::Team;
use aenv_types::access::{LastStates, TeamNetwork, TeamSettings, Webhook};
use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::failure::hinted;
use crate::global::Global;
use crate::table::{Table, wants_table};
use crate::{print, table, units};

const USUAL_LAST_STATES_MIB: u32 = 10 * 1024;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// List teams, with what each uses of its quotas
    #[command(visible_alias = "ls")]
    List,
    /// Show a team's quotas, what it uses of them, its rate and its network policy
    Show {
        /// The team [default: your own]
        team: Option<Team>,
    },
    /// Change a team's settings and keep the others; `none` removes one
    Set(Box<SetArgs>),
}

#[derive(Debug, clap::Args)]
pub struct SetArgs {
    /// The team, which is made if it is new
    team: Team,
    /// The most sandboxes that are not paused
    #[arg(long, value_name = "N", value_parser = limit)]
    sandboxes: Option<Limit>,
    /// The most vCPUs that those have together
    #[arg(long, value_name = "N", value_parser = limit)]
    cpus: Option<Limit>,
    /// The most memory that those have together
    #[arg(long, value_name = "MIB", value_parser = limit)]
    memory: Option<Limit>,
    /// The most sandboxes, paused ones too
    #[arg(long, value_name = "N", value_parser = limit)]
    total_sandboxes: Option<Limit>,
    /// The most templates and snapshots
    #[arg(long, value_name = "N", value_parser = limit)]
    templates: Option<Limit>,
    /// The most volumes
    #[arg(long, value_name = "N", value_parser = limit)]
    volumes: Option<Limit>,
    /// The most secrets
    #[arg(long, value_name = "N", value_parser = limit)]
    secrets: Option<Limit>,
    /// The most that its captures, templates and volumes hold together
    #[arg(long, value_name = "MIB", value_parser = limit)]
    stored: Option<Limit>,
    /// The most builds, pulls and pushes under way on each node
    #[arg(long, value_name = "N", value_parser = limit)]
    builds: Option<Limit>,
    /// The most requests a second to each server or gateway
    #[arg(long, value_name = "N", value_parser = limit)]
    requests_per_second: Option<Limit>,
    /// A range that none of its guests may reach; may be repeated, and replaces the whole policy
    #[arg(long, value_name = "CIDR")]
    deny_out: Vec<String>,
    /// An address, a range or a domain to spare from --deny-out; may be repeated
    #[arg(long, value_name = "WHERE", requires = "deny_out")]
    allow_out: Vec<String>,
    /// Remove its network policy
    #[arg(long, conflicts_with = "deny_out")]
    open_network: bool,
    /// How long to keep each sandbox as it was when it was killed or timed out, such as `6h`
    #[arg(long, value_name = "TIME", value_parser = time)]
    keep_last_states: Option<Limit>,
    /// The most that those hold together; the oldest go first [default: 10240]
    #[arg(long, value_name = "MIB", requires = "keep_last_states")]
    last_states_size: Option<u32>,
    /// Where to send an event when a sandbox is created, paused, resumed or ended
    #[arg(long, value_name = "URL")]
    webhook: Option<String>,
    /// The name of the team's secret that signs those events
    #[arg(long, value_name = "NAME", requires = "webhook")]
    webhook_secret: Option<String>,
}

#[derive(Clone, Copy, Debug)]
struct Limit(Option<u32>);

fn limit(text: &str) -> Result<Limit> {
    let number = (text != "none").then(|| text.parse()).transpose();
    number.map(Limit).ok().context("write a whole number, or `none`")
}

fn time(text: &str) -> Result<Limit> {
    Ok(Limit((text != "none").then(|| units::seconds(text)).transpose()?))
}

/// Formats the use of a quota, such as `3/10`, or `3` where there is no limit.
fn share(team: &Value, field: &str) -> String {
    let parts = [&team["usage"][field], &team["settings"]["quota"][field]];
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_null()).map(print::text)).join("/")
}

pub async fn run(client: &Client, command: Command, global: &Global) -> Result<()> {
    match command {
        Command::List => {
            let teams = Vec::from_iter(client.teams().await?.iter().map(|team| json!(team)));
            let headings = ["TEAM", "RUNNING", "VCPUS", "MIB", "SANDBOXES", "TEMPLATES"];
            table::list(global, teams, headings, |team| {
                let [running, cpus, memory, all, templates] =
                    ["sandboxes", "cpus", "memory_mib", "total_sandboxes", "templates"]
                        .map(|field| share(team, field));
                [print::text(&team["name"]), running, cpus, memory, all, templates]
            })
        }
        Command::Show { team: Some(team) } => show(client, &team, global).await,
        Command::Show { team: None } => show(client, &client.own_team().await?, global).await,
        Command::Set(args) => set(client, *args).await,
    }
}

async fn show(client: &Client, team: &Team, global: &Global) -> Result<()> {
    let team = json!(client.team(team).await?);
    if !wants_table(global) {
        return print::json(&team);
    }
    let (mut table, settings) = (Table::new(["WHAT", "USED", "SETTING"]), &team["settings"]);
    for (name, most) in settings["quota"].as_object().into_iter().flatten() {
        table.row([name.clone(), print::text(&team["usage"][name]), print::text(most)]);
    }
    for (name, value) in [
        ("requests_per_second", &settings["requests_per_second"]),
        ("deny_out", &settings["network"]["deny"]),
        ("allow_out", &settings["network"]["allow"]),
        ("last_states", &settings["last_states"]),
        ("webhook", &settings["webhook"]),
    ] {
        table.row([name.into(), String::new(), print::text(value)]);
    }
    table.print()
}

async fn set(client: &Client, args: SetArgs) -> Result<()> {
    let mut settings = match client.team(&args.team).await {
        Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => TeamSettings::default(),
        team => team?.settings,
    };
    let quota = &mut settings.quota;
    for (setting, given) in [
        (&mut quota.sandboxes, args.sandboxes),
        (&mut quota.cpus, args.cpus),
        (&mut quota.memory_mib, args.memory),
        (&mut quota.total_sandboxes, args.total_sandboxes),
        (&mut quota.templates, args.templates),
        (&mut quota.volumes, args.volumes),
        (&mut quota.secrets, args.secrets),
        (&mut quota.stored_mib, args.stored),
        (&mut quota.builds, args.builds),
        (&mut settings.requests_per_second, args.requests_per_second),
    ] {
        *setting = given.map_or(*setting, |Limit(most)| most);
    }
    if let Some(Limit(seconds)) = args.keep_last_states {
        let mib = args.last_states_size.or(settings.last_states.map(|kept| kept.mib));
        let mib = mib.unwrap_or(USUAL_LAST_STATES_MIB);
        settings.last_states = seconds.map(|seconds| LastStates { seconds, mib });
    }
    if let Some(url) = args.webhook {
        let secret = args.webhook_secret.or(settings.webhook.take().map(|old| old.secret));
        let unsigned =
            || hinted("a webhook's events are signed", "name a secret with --webhook-secret");
        settings.webhook = match url.as_str() {
            "none" => None,
            _ => Some(Webhook { url, secret: secret.ok_or_else(unsigned)? }),
        };
    }
    if args.open_network {
        settings.network = None;
    } else if !args.deny_out.is_empty() {
        settings.network = Some(TeamNetwork { allow: args.allow_out, deny: args.deny_out });
    }
    Ok(client.set_team(&args.team, &settings).await?)
}
