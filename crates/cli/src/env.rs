//! `aenv env`.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::data_dir::DataDir;
use crate::discover::Server;
use crate::failure::hinted;
use crate::global::{Global, Output};
use crate::local::LocalServer;
use crate::{discover, print};

/// Variables that would send a sandbox's traffic elsewhere, if they were left from another server.
const OVERRIDES: [&str; 2] = ["E2B_DEBUG", "E2B_SANDBOX_URL"];

pub async fn run(global: &Global) -> Result<()> {
    let Server { client, key, .. } = discover::find(global)?;
    if std::env::var_os("AENV_TEAM").is_some_and(|team| !team.is_empty()) {
        let hint = "unset it, and put a key from `aenv key create` in AENV_API_KEY";
        return Err(hinted("E2B's SDKs cannot act within the team that AENV_TEAM names", hint));
    }
    let info = client.info().await?;
    let url = if info.tls { format!("https://api.{}", info.domain) } else { client.url().into() };
    let authority = own_data_dir(global, &key).map(|dir| dir.certificate());
    let mut variables = vec![
        ("E2B_API_URL", url.clone()),
        ("E2B_API_KEY", key),
        ("E2B_DOMAIN", info.domain),
        ("E2B_VOLUME_API_URL", url.clone()),
    ];
    if !info.tls {
        variables.push(("E2B_SANDBOX_URL", url));
    } else if let Some(path) = authority.filter(|path| path.exists()) {
        let path = path.to_str().context("the data directory's path is not UTF-8")?;
        variables.extend(["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"].map(|name| (name, path.into())));
    }

    if global.output == Some(Output::Json) {
        return print::json(&Value::from_iter(variables));
    }
    for (name, value) in &variables {
        print::line(format_args!("export {name}={}", shlex::try_quote(value)?))?;
    }
    let mut stale = OVERRIDES.into_iter().filter(|name| {
        std::env::var_os(name).is_some() && variables.iter().all(|(set, _)| set != name)
    });
    stale.try_for_each(|name| print::line(format_args!("unset {name}")))
}

/// The server's data directory, if it is on this machine, by whatever URL it was reached.
fn own_data_dir(global: &Global, key: &str) -> Option<DataDir> {
    let local = LocalServer::find(global.data_dir.as_deref()).ok()?;
    (local.key().ok()? == key).then_some(local.data_dir)
}
