//! The labels by which sandboxes and their ends are found.

use std::collections::BTreeMap;

use crate::database::{Result, Tx, indexable, sql};

pub(crate) async fn insert(
    tx: &mut Tx,
    table: &'static str,
    sandbox: &str,
    metadata: &BTreeMap<String, String>,
) -> Result<()> {
    if metadata.is_empty() {
        return Ok(());
    }
    let mut insert = sql("INSERT INTO ").bind(sandbox);
    insert.push(table).push(" (sandbox, key, value) VALUES ");
    for (n, (key, value)) in metadata.iter().enumerate() {
        insert.push(if n == 0 { "($1, " } else { ", ($1, " }).push_bind(indexable(key));
        insert.push(", ").push_bind(indexable(value)).push(")");
    }
    insert.execute(tx).await
}
