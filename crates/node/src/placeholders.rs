//! Putting secrets into the headers that are injected outside the guest.

use aenv_catalog::{Catalog, CatalogError};
use aenv_types::network::Egress;

const OPENING: &str = "${e2b.secrets.";

#[derive(Debug, thiserror::Error)]
pub enum PlaceholderError {
    #[error("a network rule names the secret `{0}`, which does not exist")]
    Unknown(String),
    #[error(transparent)]
    Catalog(#[from] CatalogError),
}

/// Replaces each `${e2b.secrets.NAME}` in the rules' headers. A header whose secret is missing
/// is left out, and the secret's name is returned.
pub(crate) async fn fill(
    catalog: &Catalog,
    egress: &Egress,
) -> Result<(Egress, Option<String>), CatalogError> {
    let (mut egress, mut missing) = (egress.clone(), None);
    for headers in egress.headers.values_mut() {
        for (name, template) in std::mem::take(headers) {
            match fill_value(catalog, &template).await? {
                Ok(value) => headers.push((name, value)),
                Err(secret) => missing = Some(secret),
            }
        }
    }
    Ok((egress, missing))
}

/// Like [`fill`], for a policy that is being given, where a missing secret is a mistake.
pub async fn resolve_secrets(
    catalog: &Catalog,
    egress: &Egress,
) -> Result<Egress, PlaceholderError> {
    match fill(catalog, egress).await? {
        (egress, None) => Ok(egress),
        (_, Some(secret)) => Err(PlaceholderError::Unknown(secret)),
    }
}

async fn fill_value(
    catalog: &Catalog,
    mut rest: &str,
) -> Result<Result<String, String>, CatalogError> {
    let mut value = String::new();
    while let Some((before, after)) = rest.split_once(OPENING)
        && let Some((name, after)) = after.split_once('}')
    {
        let Some(secret) = catalog.secret_value(&name.to_lowercase()).await? else {
            return Ok(Err(name.to_owned()));
        };
        value.extend([before, &secret]);
        rest = after;
    }
    Ok(Ok(value + rest))
}
