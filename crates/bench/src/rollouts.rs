//! The work that a trainer waits for, in sandboxes and under `runc` on the same files. Sandboxes under
//! gVisor are also compared with the stock `runsc`.

use std::time::Duration;

use aenv_cli::failure::hinted;
use aenv_client::{Command, Sandbox};
use aenv_types::RuntimeKind;
use aenv_types::checkpoint::CheckpointFork;
use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use indicatif::ProgressBar;

use crate::containers::{Bundle, Container, RUNC, RUNSC};
use crate::measure::Target;
use crate::measure::{Measure, start};
use crate::report::Samples;
use crate::rig::Rig;

const COMPILE: &str = r#"cd "$(mktemp -d)" && printf '%s\n' '#include <math.h>' '#include <stdio.h>' \
    '#include <stdlib.h>' 'int main(int n, char **v) { printf("%f", sqrt(atof(v[n - 1]))); }' > root.c \
    && for n in 1 2 3 4 5; do gcc -O2 -o root$n root.c -lm || exit; done"#;
const GIT: &str = r#"export GIT_DIR="$(mktemp -d)" GIT_WORK_TREE=. && git init -q && git add -A \
    && git -c user.name=bench -c user.email=bench@localhost commit -q -m all"#;
const SPAWNS: &str = "for n in $(seq 100); do /bin/true || exit; done";

const FORK_EVERY: u32 = 5;
const FORK_WIDTH: u32 = 4;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// How many times to measure each thing
    #[arg(long, default_value_t = 5, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
    /// The command that runs the tests of the project in the template's working directory
    #[arg(long, default_value = "python3 -m pytest -q", value_name = "COMMAND")]
    tests: String,
    /// How many steps an episode has
    #[arg(long, default_value_t = 20, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
}

pub async fn measure(args: &Args, rig: &Rig) -> Result<Samples> {
    let (mut samples, bar) = (Samples::default(), ProgressBar::new(args.samples.into()));
    let bundle = Bundle::unpack(rig).await?;
    let container = bundle.start(RUNC).await?;
    container.run(&args.tests).await.map_err(|error| {
        let hint = "name a template that has a project, such as that of `examples/rollouts`";
        hinted(format!("{error:#}"), hint)
    })?;
    let work = [
        (args.tests.as_str(), Measure::RuncTests, Measure::RunscTests, Measure::Tests),
        (COMPILE, Measure::RuncCompile, Measure::RunscCompile, Measure::Compile),
        (GIT, Measure::RuncGit, Measure::RunscGit, Measure::Git),
        (SPAWNS, Measure::RuncSpawns, Measure::RunscSpawns, Measure::Spawns),
    ];
    let is_gvisor = rig.baseline.platform().runtime == RuntimeKind::Gvisor;
    let cores = std::thread::available_parallelism()?.get();
    for sample in 0..args.samples {
        let sandbox = rig.used_sandbox().await?;
        // The container has run the tests before, and so has their bytecode and a warm cache.
        as_root(&sandbox, &args.tests).await?;
        let stock = if is_gvisor { Some(bundle.start(RUNSC).await?) } else { None };
        for (script, under_runc, under_runsc, in_sandbox) in work {
            if let Some(stock) = &stock {
                let clock = start().await;
                stock.run(script).await?;
                samples.add(under_runsc, clock.elapsed());
            }
            let clock = start().await;
            container.run(script).await?;
            samples.add(under_runc, clock.elapsed());
            let clock = start().await;
            as_root(&sandbox, script).await?;
            samples.add(in_sandbox, clock.elapsed());
        }
        drop(stock);
        sandbox.kill().await?;

        let logs = (0..cores).map(|core| format!("/tmp/steps-{sample}-{core}"));
        let commands = logs.map(|log| commands_of_episode(&container, log, args.steps));
        samples.add(Measure::RuncEpisode, time_all(commands).await?);
        samples
            .add(Measure::Episode, time_all((0..cores).map(|_| episode(rig, args.steps))).await?);
        if is_gvisor {
            samples.add(
                Measure::RunscEpisode,
                time_all((0..cores).map(|_| stock_episode(&bundle, args.steps))).await?,
            );
        }
        bar.inc(1);
    }
    bar.finish_and_clear();
    for (_, under_runc, _, in_sandbox) in work.into_iter().filter(|_| is_gvisor) {
        let [own, bare] =
            [in_sandbox, under_runc].map(|it| samples.percentile(it, 50).unwrap_or(0.0));
        let target = (in_sandbox == Measure::Tests).then_some(Target::AtMost(1.5));
        samples.figure(in_sandbox.name(), own / bare, "x runc", target);
    }
    for (name, measure) in
        [("episodes", Measure::Episode), ("episodes' commands under runc", Measure::RuncEpisode)]
    {
        let hourly = samples.percentile(measure, 50).map_or(0.0, |ms| 3_600_000.0 / ms);
        samples.figure(name, hourly, "an hour for each core", None);
    }
    Ok(samples)
}

/// Runs them at once, and returns the time until the last has ended.
async fn time_all(all: impl Iterator<Item: Future<Output = Result<()>>>) -> Result<Duration> {
    let clock = start().await;
    try_join_all(all).await?;
    Ok(clock.elapsed())
}

async fn as_root(sandbox: &Sandbox, script: &str) -> Result<Vec<u8>> {
    let command = Command { user: Some("root".into()), ..Command::shell(script) };
    let output = sandbox.start(&command).await?.wait().await?;
    ensure!(output.code == 0, "`{script}` ended with {}: {output:?}", output.code);
    Ok(output.stdout)
}

/// An agent's step: it searches the project, edits `log`, and has Python count the edits so far.
fn step(log: &str) -> String {
    let count = format!("print(len(open('{log}').readlines()))");
    format!("grep -rl import . | wc -l >> {log} && python3 -c \"{count}\"")
}

/// Fails unless the step's output shows that it followed exactly the steps before it.
fn check(output: &[u8], number: u32) -> Result<()> {
    let said = String::from_utf8_lossy(output);
    ensure!(said.trim() == number.to_string(), "step {number} counted {said:?} steps");
    Ok(())
}

/// Takes a checkpoint after each step. After every fifth, four forks each try one step and end.
async fn episode(rig: &Rig, steps: u32) -> Result<()> {
    let (sandbox, step, mut first) = (rig.create().await?, step("/tmp/steps"), None);
    for number in 1..=steps {
        check(&as_root(&sandbox, &step).await?, number)?;
        let checkpoint = String::from(sandbox.checkpoint(&Default::default()).await?.id);
        if number % FORK_EVERY == 0 {
            let options =
                CheckpointFork { count: Some(FORK_WIDTH), timeout: Some(3600), metadata: None };
            let forks = rig.client.fork_checkpoint(&checkpoint, &options).await?;
            let attempt = async |fork: Result<Sandbox, aenv_client::Error>| {
                let fork = fork?;
                check(&as_root(&fork, &step).await?, number + 1)?;
                anyhow::Ok(fork.kill().await?)
            };
            try_join_all(forks.into_iter().map(attempt)).await?;
        }
        first.get_or_insert(checkpoint);
    }
    rig.client.delete_checkpoint(&first.unwrap_or_default(), true).await?;
    Ok(())
}

/// An [`episode`] with `runsc`'s own commands.
async fn stock_episode(bundle: &Bundle, steps: u32) -> Result<()> {
    let (container, step) = (bundle.start(RUNSC).await?, &step("/var/tmp/steps"));
    for number in 1..=steps {
        check(&container.run(step).await?, number)?;
        let checkpoint = container.checkpoint().await?;
        let attempt =
            async || check(&bundle.restore(checkpoint.path()).await?.run(step).await?, number + 1);
        if number % FORK_EVERY == 0 {
            try_join_all((0..FORK_WIDTH).map(|_| attempt())).await?;
        }
    }
    Ok(())
}

/// Runs as many steps as an [`episode`] and its forks do. `runc` alone can neither take a
/// checkpoint nor fork, so this is the least that an episode could cost.
async fn commands_of_episode(container: &Container<'_>, log: String, steps: u32) -> Result<()> {
    for number in 1..=steps + steps / FORK_EVERY * FORK_WIDTH {
        check(&container.run(&step(&log)).await?, number)?;
    }
    Ok(())
}
