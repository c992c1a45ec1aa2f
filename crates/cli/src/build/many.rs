//! Building every task in a folder. Running it again takes up where it left off.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use aenv_client::Client;
use aenv_types::build::BuildRequest;
use aenv_types::causes;
use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::task::{self, Task};
use super::{Args, plain};
use crate::failure::hinted;
use crate::global::Global;
use crate::table::wants_table;
use crate::{explain, failure, print};

/// How deep tasks are looked for, which is enough for `set/task/environment/Dockerfile`.
const MOST_DEPTH: usize = 3;

const COMPOSE_FILES: [&str; 4] =
    ["docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml"];

fn compose_file_in(dir: &Path) -> Option<PathBuf> {
    COMPOSE_FILES.into_iter().map(|name| dir.join(name)).find(|file| file.is_file())
}

/// The Dockerfile or the Compose file of each task, by the name of its template.
type Tasks = BTreeMap<String, PathBuf>;

fn find(args: &Args, task: &Path, tasks: &mut Tasks) -> Result<()> {
    let dir = args.dir.join(task);
    // Harbor keeps a task's Dockerfile apart from its tests and its solution.
    let environment = dir.join("environment");
    let compose = compose_file_in(&dir).filter(|_| task.iter().count() > 0);
    let file = compose.or_else(|| compose_file_in(&environment));
    let file =
        file.or_else(|| task::dockerfile_in(&dir)).or_else(|| task::dockerfile_in(&environment));
    if let Some(file) = file {
        let own = if task.iter().count() == 0 {
            dir.canonicalize()?.file_name().unwrap_or_default().into()
        } else {
            task.to_owned()
        };
        let (prefix, tag) = args.name.as_deref().map_or(("", None), |name| {
            name.split_once(':').map_or((name, None), |(prefix, tag)| (prefix, Some(tag)))
        });
        let name = task::name_for(Path::new(prefix).join(own));
        match tasks.entry(tag.map_or(name.clone(), |tag| format!("{name}:{}", tag.to_lowercase())))
        {
            Entry::Vacant(free) => drop(free.insert(file)),
            Entry::Occupied(other) => {
                let (first, second) = (other.get().display(), file.display());
                bail!("{first} and {second} would both be named `{name}`")
            }
        }
    } else if task.iter().count() < MOST_DEPTH {
        for entry in dir.read_dir().with_context(|| format!("cannot read {}", dir.display()))? {
            let name = entry?.file_name();
            if dir.join(&name).is_dir() && !name.as_encoded_bytes().starts_with(b".") {
                find(args, &task.join(name), tasks)?;
            }
        }
    }
    Ok(())
}

pub async fn run(
    client: &Client,
    args: &Args,
    interrupted: &CancellationToken,
    global: &Global,
) -> Result<()> {
    let mut tasks = Tasks::new();
    find(args, Path::new(""), &mut tasks)?;
    if tasks.is_empty() {
        let message =
            format!("there is no Dockerfile in {} or in its directories", args.dir.display());
        return Err(hinted(message, "name one with -f"));
    }
    // A build's source is a digest of its name, its files and its options.
    let templates =
        if args.no_cache || args.refresh { Vec::new() } else { client.templates().await? };
    let built: BTreeSet<_> = templates.iter().map(|template| template.image.as_str()).collect();

    let total = tasks.len();
    let builds = stream::iter(tasks).take_until(interrupted.cancelled()).map(async |(name, file)| {
        let request = BuildRequest { name: name.clone(), ..args.request() };
        let outcome = async {
            let dir = file.parent().unwrap_or(&file).to_owned();
            if COMPOSE_FILES.iter().any(|name| file.ends_with(name)) {
                let hint = "run the task through aenv's environment for Harbor, or name its Dockerfile's directory to build that alone";
                return Err(hinted("a template cannot be built from a Compose file", hint));
            }
            let task = Task::read(dir, file.clone(), request).await?;
            if task.request.source.as_deref().is_some_and(|source| built.contains(source)) {
                task.reach(client, args.wait, interrupted).await?;
                return Ok(json!({"status": "unchanged"}));
            }
            Ok(match task.build(client, interrupted, |_| {}).await? {
                Ok((build, tally)) => {
                    task.reach(client, args.wait, interrupted).await?;
                    json!({"status": "built", "build": build, "work": tally})
                }
                Err(why) => json!({"status": "failed", "error": why.message, "hint": why.hint, "output": why.output}),
            })
        };
        let mut outcome = outcome.await.map_err(explain).unwrap_or_else(|error| {
            json!({"status": "failed", "error": causes(error.as_ref()), "hint": failure::hint(&error)})
        });
        (outcome["name"], outcome["dockerfile"]) = (name.into(), file.to_string_lossy().into());
        outcome
    });
    let mut outcomes = Vec::new();
    let mut builds = std::pin::pin!(builds.buffer_unordered(args.jobs.into()));
    while let Some(outcome) = builds.next().await {
        let (name, status) = (print::text(&outcome["name"]), print::text(&outcome["status"]));
        print::note(format_args!("[{}/{total}] {name}: {status}", outcomes.len() + 1));
        outcomes.push(outcome);
    }
    outcomes.sort_by_key(|outcome| print::text(&outcome["name"]));
    report(outcomes, total, global)
}

fn report(outcomes: Vec<Value>, total: usize, global: &Global) -> Result<()> {
    let failed: Vec<_> = outcomes.iter().filter(|outcome| outcome["status"] == "failed").collect();
    for outcome in &failed {
        let text = |field: &str| print::text(&outcome[field]);
        print::note(format_args!("{}: {}", text("dockerfile"), text("error")));
        for line in outcome["output"].as_array().into_iter().flatten() {
            print::note(format_args!("  ! {}", plain(&print::text(line))));
        }
        outcome["hint"].as_str().inspect(|hint| print::note(format_args!("  hint: {hint}")));
    }
    let missing = total - outcomes.len() + failed.len();
    if wants_table(global) {
        print::line(format_args!("{} of {total} templates are ready", total - missing))?;
    } else {
        print::json(&outcomes)?;
    }
    if missing > 0 {
        let hint = "the same command builds only those";
        return Err(hinted(format!("{missing} of {total} tasks were not built"), hint));
    }
    Ok(())
}
