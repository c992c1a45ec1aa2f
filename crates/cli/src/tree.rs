//! `aenv tree`.

use std::collections::{HashMap, HashSet};

use aenv_client::Client;
use aenv_types::checkpoint::Tree;
use anyhow::Result;

use crate::global::{Global, Output};
use crate::{ids, print};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The id of a sandbox, a checkpoint or a tree
    id: String,
}

pub async fn run(client: &Client, args: &Args, global: &Global) -> Result<()> {
    let tree = client.tree(&ids::complete(client, &args.id).await?).await?;
    if global.output == Some(Output::Json) {
        return print::json(&tree);
    }
    draw(&tree).iter().try_for_each(|line| print::line(print::escaped(line)))?;
    if tree.truncated {
        print::note("the tree has more sandboxes than these");
    }
    Ok(())
}

fn draw(tree: &Tree) -> Vec<String> {
    let known = HashSet::<_>::from_iter(tree.checkpoints.iter().map(|it| &it.id));
    let mut below = HashMap::<_, Vec<_>>::new();
    for it in &tree.checkpoints {
        let labels = it.labels.iter().map(|(key, value)| format!("{key}={value}"));
        let words =
            [format!("checkpoint {}", it.id)].into_iter().chain(it.name.clone()).chain(labels);
        let parent = it.parent.as_ref().filter(|id| known.contains(id));
        below.entry(parent).or_default().push((Some(&it.id), Vec::from_iter(words).join("  ")));
    }
    for it in &tree.sandboxes {
        let state = if it.paused { "paused" } else { "running" };
        let origin =
            it.forked_from.as_ref().map(|id| format!("  forked from {id}")).unwrap_or_default();
        let parent = it.checkpoint.as_ref().filter(|id| known.contains(id));
        let label = format!("sandbox {}  {state}{origin}", it.id);
        below.entry(parent).or_default().push((None, label));
    }

    let mut lines = vec![format!("tree {}", tree.id)];
    let mut open = vec![(String::new(), below.remove(&None).unwrap_or_default().into_iter())];
    while let Some((indent, siblings)) = open.last_mut() {
        let Some((id, text)) = siblings.next() else {
            open.pop();
            continue;
        };
        let (branch, stem) =
            if siblings.len() == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
        lines.push(format!("{indent}{branch}{text}"));
        let indent = format!("{indent}{stem}");
        let children = id.and_then(|id| below.remove(&Some(id)));
        open.extend(children.map(|children| (indent, children.into_iter())));
    }
    lines
}
