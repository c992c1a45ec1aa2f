//! From the policy that a sandbox was given to the one that is enforced: with its team's secrets in
//! the injected headers, and within its team's own policy.

use aenv_catalog::{Catalog, CatalogError};
use aenv_types::Team;
use aenv_types::network::Egress;
use aenv_types::{Kind, Refusable};

const OPENING: &str = "${e2b.secrets.";

#[derive(Debug, thiserror::Error)]
pub enum PlaceholderError {
    #[error("a network rule names the secret `{0}`, which does not exist")]
    Unknown(String),
    #[error(transparent)]
    Catalog(#[from] CatalogError),
}

impl Refusable for PlaceholderError {
    fn kind(&self) -> Kind {
        match self {
            Self::Unknown(_) => Kind::Invalid,
            Self::Catalog(error) => error.kind(),
        }
    }
}

/// Replaces each `${e2b.secrets.NAME}` in the rules' headers. A header whose secret is missing
/// is left out, and the secret's name is returned.
pub(crate) async fn fill(
    catalog: &Catalog,
    team: &Team,
    egress: &Egress,
) -> Result<(Egress, Option<String>), CatalogError> {
    let (mut egress, mut missing) =
        (Egress { within: bounds(catalog, team), ..egress.clone() }, None);
    for headers in egress.headers.values_mut() {
        for (name, template) in std::mem::take(headers) {
            match fill_value(catalog, team, &template).await? {
                Ok(value) => headers.push((name, value)),
                Err(secret) => missing = Some(secret),
            }
        }
    }
    Ok((egress, missing))
}

fn bounds(catalog: &Catalog, team: &Team) -> Option<Box<Egress>> {
    catalog.teams.roster().teams.get(team)?.egress.clone().map(Box::new)
}

/// All that a guest of this team may reach. It is for guests that have no policy of their own.
pub fn widest_egress(catalog: &Catalog, team: &Team) -> Egress {
    Egress { within: bounds(catalog, team), ..Egress::default() }
}

/// Fills a new policy's secrets in, and fails if one of them does not exist.
pub async fn resolve_secrets(
    catalog: &Catalog,
    team: &Team,
    egress: &Egress,
) -> Result<Egress, PlaceholderError> {
    match fill(catalog, team, egress).await? {
        (egress, None) => Ok(egress),
        (_, Some(secret)) => Err(PlaceholderError::Unknown(secret)),
    }
}

async fn fill_value(
    catalog: &Catalog,
    team: &Team,
    mut rest: &str,
) -> Result<Result<String, String>, CatalogError> {
    let mut value = String::new();
    while let Some((before, after)) = rest.split_once(OPENING)
        && let Some((name, after)) = after.split_once('}')
    {
        let Some(secret) = catalog.secrets.value(team, &name.to_lowercase()).await? else {
            return Ok(Err(name.to_owned()));
        };
        value.extend([before, &secret]);
        rest = after;
    }
    Ok(Ok(value + rest))
}
