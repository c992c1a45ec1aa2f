//! `aenv ends`.

use std::time::Duration;

use aenv_client::{Client, EndFilter};
use aenv_types::end::Cause;
use aenv_types::now;
use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::global::Global;
use crate::pairs::Pair;
use crate::print::{text, when};
use crate::table::wants_table;
use crate::{pairs, print, table, units};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only this sandbox, by its whole id
    #[arg(conflicts_with_all = ["cause", "metadata", "since"])]
    id: Option<String>,
    /// Only those with this cause
    #[arg(long, value_parser = PossibleValuesParser::new(Cause::ALL.map(Cause::name)).try_map(|name| name.parse::<Cause>()))]
    cause: Option<Cause>,
    /// Only those with this label; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = pairs::pair)]
    metadata: Vec<Pair>,
    /// Only those of the last while, such as `2h`
    #[arg(long, value_name = "TIME", value_parser = units::seconds)]
    since: Option<u32>,
}

pub async fn run(client: &Client, args: Args, global: &Global) -> Result<()> {
    let Args { id, cause, metadata, since } = args;
    let after = since.map(|seconds| now() - Duration::from_secs(seconds.into()));
    let ends = match id {
        Some(id) if !wants_table(global) => return print::json(&client.end_of(&id).await?),
        Some(id) => vec![client.end_of(&id).await?],
        None => client.ends(&EndFilter { cause, after, metadata }).await?,
    };
    let headings = ["ID", "TEMPLATE", "ENDED", "CAUSE", "FAULT", "METADATA", "DETAIL"];
    table::list(global, ends, headings, |end| {
        let (id, template) = (end.sandbox.clone(), end.alias.as_ref().unwrap_or(&end.template));
        let [cause, fault] = [end.cause.name(), end.fault.name()].map(Into::into);
        let (metadata, detail) = (text(&end.metadata), text(&end.detail));
        [id, template.clone(), when(end.ended_at), cause, fault, metadata, detail]
    })
}
