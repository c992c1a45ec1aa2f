//! `aenv pull --file`. The server knows what it has, so running it again is how it resumes.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::Path;
use std::{fs, io};

use aenv_client::{Client, Error};
use aenv_types::pull::{PullEvent, PullRequest};
use aenv_types::storage::Level;
use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, stream};
use serde_json::json;

use super::{Args, with_login};
use crate::failure::hinted;
use crate::global::Global;
use crate::wait::reach;
use crate::{explain, failure, print};

/// How many of the failed lines the last error lists.
const MOST_LISTED: usize = 20;

pub async fn pull_all(
    client: &Client,
    file: &Path,
    args: &Args,
    level: Option<Level>,
    global: &Global,
) -> Result<()> {
    let is_stdin = file == Path::new("-");
    let text = if is_stdin { io::read_to_string(io::stdin()) } else { fs::read_to_string(file) };
    let text = text.with_context(|| format!("cannot read {}", file.display()))?;
    let requests = requests(&text, args);
    let total = requests.len();
    if total == 0 {
        let hint = "write `REF [NAME]` on each line";
        return Err(hinted(format!("{} names no image", file.display()), hint));
    }
    let pulls = stream::iter(requests)
        .map(async |(line, request)| (line, pull(client, request, level).await));
    let mut pulls = pulls.buffer_unordered(args.jobs.get()).enumerate();
    let mut failed = Vec::new();
    while let Some((done, (line, outcome))) = pulls.next().await {
        match outcome {
            Ok((PullRequest { image, name, .. }, was_there)) => {
                let what = if was_there { "was pulled before" } else { "is ready" };
                print::note(format_args!("[{}/{total}] {image} {what}", done + 1));
                let fields = json!({"name": name, "image": image, "pulled": !was_there});
                print::plain(global, &name, &fields)?;
            }
            // Every other line would fail in the same way.
            Err(error) if error.downcast_ref().is_some_and(is_general) => return Err(error),
            Err(error) => {
                failure::report(&explain(error.context(format!("line {line}"))));
                failed.push(line);
            }
        }
    }
    summary(failed, total)
}

fn is_general(error: &Error) -> bool {
    matches!(error, Error::Unreachable { .. }) || error.status().is_some_and(|status| status == 401)
}

/// Pulls one image, and also returns whether its template was there already.
async fn pull(
    client: &Client,
    request: Result<PullRequest>,
    level: Option<Level>,
) -> Result<(PullRequest, bool)> {
    // A credential helper blocks, and its login may be good for minutes only.
    let request = tokio::task::spawn_blocking(|| with_login(request?)).await??;
    let mut was_there = false;
    client.pull(&request, |event| was_there |= *event == PullEvent::Kept).await?;
    reach(client, &request.name, level).await?;
    Ok((request, was_there))
}

fn summary(mut failed: Vec<usize>, total: usize) -> Result<()> {
    if failed.is_empty() {
        return Ok(());
    }
    failed.sort_unstable();
    let listed: Vec<_> = failed.iter().take(MOST_LISTED).map(usize::to_string).collect();
    let more = if failed.len() > MOST_LISTED { " and more" } else { "" };
    let message =
        format!("{} of {total} images failed: see line {}{more}", failed.len(), listed.join(", "));
    Err(hinted(message, "the same command tries those again, and keeps the others"))
}

/// The number and the words of each line that has any.
fn lines(text: &str) -> impl Iterator<Item = (usize, Vec<&str>)> {
    // Files that were joined have a byte-order mark at each join.
    let words = text.lines().map(|line| line.trim_start_matches('\u{feff}').split_whitespace());
    let words = words.map(|words| Vec::from_iter(words.take_while(|word| !word.starts_with('#'))));
    (1..).zip(words).filter(|(_, words)| !words.is_empty())
}

/// Makes a request of each line, with the line's number. A line that repeats another is left out.
fn requests(text: &str, args: &Args) -> Vec<(usize, Result<PullRequest>)> {
    let mut named = HashMap::new();
    let mut request = |line: usize, words: &[&str]| {
        let ([image] | [image, _]) = words else {
            bail!("it has more than a reference and a name")
        };
        let request = args.request(image, words.get(1).copied())?;
        match named.entry(request.name.clone()) {
            Entry::Vacant(free) => drop(free.insert((line, request.image.clone()))),
            Entry::Occupied(first) if first.get().1 == request.image => return Ok(None),
            Entry::Occupied(first) => {
                let (line, name) = (first.get().0, first.key());
                bail!("line {line} gives the name `{name}` to another image");
            }
        }
        Ok(Some(PullRequest { if_missing: !args.again, ..request }))
    };
    lines(text)
        .filter_map(|(line, words)| Some((line, request(line, &words).transpose()?)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_comments_and_line_ends_of_any_editor_are_passed_over() {
        let text = "\u{feff}a:1\r\n\r\n  # all\r\n\tb\tname # why\n\u{feff}oci:x#y";
        let expected = [(1, vec!["a:1"]), (4, vec!["b", "name"]), (5, vec!["oci:x#y"])];
        assert_eq!(Vec::from_iter(lines(text)), expected);
    }
}
