//! A team's quotas, its rate, its network policy, and what it is told and keeps of its sandboxes.

use aenv_catalog::TeamRecord;
use aenv_types::access::{Caller, Need, TeamNetwork, TeamSettings, TeamStatus, Webhook};
use aenv_types::e2b::NetworkUpdate;
use aenv_types::network::Egress;
use aenv_types::{Kind, Refusal, Team};

use super::{Gate, require};
use crate::{Result, outbound};

const MOST_KEPT_SECONDS: u32 = 30 * 24 * 3600;

fn no_such_team(name: &Team) -> Refusal {
    Refusal::new(Kind::NotFound, format!("the team `{name}` does not exist"))
        .hint("its first key makes it, as does `aenv team set`")
}

impl Gate {
    /// Switches the caller to the team that its request names. Only an admin may name another.
    pub async fn act_within(&self, caller: &mut Caller, team: Team) -> Result<()> {
        if team != caller.team {
            require(caller, Need::Admin)?;
            let exists = || self.0.catalog.teams.roster().teams.contains_key(&team);
            if !exists() {
                self.0.catalog.teams.catch_up().await?;
            }
            exists().then_some(()).ok_or_else(|| no_such_team(&team))?;
            caller.team = team;
        }
        Ok(())
    }

    /// Lists all teams for an admin, and for anybody else only their own.
    pub async fn teams(&self, caller: &Caller) -> Result<Vec<TeamStatus>> {
        self.0.catalog.teams.catch_up().await?;
        let mut teams = Vec::new();
        for (name, record) in &self.0.catalog.teams.roster().teams {
            if *name == caller.team || caller.may(Need::Admin) {
                teams.push(self.status(name, &record.settings).await?);
            }
        }
        Ok(teams)
    }

    pub async fn team(&self, caller: &Caller, name: &Team) -> Result<TeamStatus> {
        self.0.catalog.teams.catch_up().await?;
        let roster = self.0.catalog.teams.roster();
        let may_see = *name == caller.team || caller.may(Need::Admin);
        let settings = roster.settings(name).filter(|_| may_see);
        self.status(name, settings.ok_or_else(|| no_such_team(name))?).await
    }

    async fn status(&self, name: &Team, settings: &TeamSettings) -> Result<TeamStatus> {
        let usage = self.0.catalog.quotas.usage(name).await?;
        Ok(TeamStatus { name: name.clone(), settings: settings.clone(), usage })
    }

    async fn check_webhook(&self, team: &Team, Webhook { url, secret }: &Webhook) -> Result<()> {
        let is_sound = url.parse::<http::Uri>().is_ok_and(|url| {
            matches!(url.scheme_str(), Some("http" | "https"))
                && url.authority().is_some_and(|it| !it.as_str().contains('@'))
        });
        if !is_sound {
            return Err(Refusal::invalid("a webhook is an http or https URL with no login in it"));
        }
        if self.0.catalog.secrets.value(team, secret).await?.is_none() {
            return Err(Refusal::invalid(format!("team `{team}` has no secret {secret:.200?}"))
                .hint("store the key that signs its events as a secret first; names are in lower case"));
        }
        Ok(())
    }

    /// Makes the team if it is new. A quota below what it has now takes nothing away.
    pub async fn set_team(
        &self,
        caller: &Caller,
        name: &Team,
        settings: TeamSettings,
    ) -> Result<()> {
        require(caller, Need::Admin)?;
        if settings.requests_per_second == Some(0) {
            return Err(Refusal::invalid("`requests_per_second` must be at least 1")
                .hint("to shut a team out, revoke its keys"));
        }
        if let Some(kept) = settings.last_states
            && (kept.mib == 0 || !(1..=MOST_KEPT_SECONDS).contains(&kept.seconds))
        {
            let message = "last states are kept for 1 second to 30 days, in 1 MiB or more";
            return Err(Refusal::invalid(message));
        }
        // One whose secret has been deleted must not stand in the way of other changes.
        if let Some(webhook) = &settings.webhook
            && self.0.catalog.teams.webhook(name).as_ref() != Some(webhook)
        {
            self.check_webhook(name, webhook).await?;
        }
        let check = |TeamNetwork { allow, deny }| {
            let (allow_out, deny_out) = (Some(allow), Some(deny));
            outbound::check(NetworkUpdate { allow_out, deny_out, ..Default::default() })
        };
        let egress = settings.network.clone().map(check).transpose()?.map(|policy| policy.egress);
        let record = TeamRecord { egress: egress.filter(|e| *e != Egress::default()), settings };
        self.0.catalog.teams.put(name, &record).await?;
        match &self.0.node {
            Some(node) => node.enforce_outbound(name).await.map_err(Refusal::midway),
            None => Ok(()),
        }
    }
}
