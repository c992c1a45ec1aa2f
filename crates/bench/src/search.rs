//! A greedy tree search, done in both ways. Each tries a level's steps at once, and has its pools.

use aenv_client::Sandbox;
use aenv_types::checkpoint::CheckpointFork;
use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;

use crate::measure::{Measure, Target, start};
use crate::report::Samples;
use crate::rig::Rig;

const WIDTH: u32 = 4;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// How many searches of each kind
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
    /// How many steps deep
    #[arg(long, default_value_t = 8, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    depth: u32,
}

pub async fn measure(args: &Args, rig: &Rig) -> Result<Samples> {
    let mut samples = Samples::default();
    for _ in 0..args.samples {
        let clock = start().await;
        let replayed = by_replay(rig, args.depth).await?;
        samples.add(Measure::SearchByReplay, clock.elapsed());
        let clock = start().await;
        let forked = by_fork(rig, args.depth).await?;
        samples.add(Measure::SearchByFork, clock.elapsed());
        ensure!(forked == replayed, "the searches found {forked:?} and {replayed:?}");
    }
    let [replay, fork] =
        [Measure::SearchByReplay, Measure::SearchByFork].map(|it| samples.percentile(it, 50));
    let gain = replay.zip(fork).map_or(0.0, |(replay, fork)| replay / fork);
    samples.figure("fork is faster than replay", gain, "times", Some(Target::AtLeast(2.5)));
    Ok(samples)
}

/// Runs a one-second step, and returns a score that depends on all the sandbox's steps so far.
async fn step(sandbox: &Sandbox, choice: u32) -> Result<u128> {
    let script = format!("sleep 1; echo {choice} >> /tmp/path; md5sum < /tmp/path");
    let output = sandbox.run(&script).await?;
    let said = String::from_utf8_lossy(&output.stdout).into_owned();
    let score = said.split(' ').next().and_then(|sum| u128::from_str_radix(sum, 16).ok());
    score.with_context(|| format!("a step said {said:?}"))
}

async fn by_replay(rig: &Rig, depth: u32) -> Result<Vec<u32>> {
    let mut path = Vec::new();
    for _ in 0..depth {
        let attempt = async |choice| {
            let sandbox = rig.create().await?;
            for earlier in &path {
                step(&sandbox, *earlier).await?;
            }
            let score = step(&sandbox, choice).await?;
            sandbox.kill().await?;
            anyhow::Ok((score, choice))
        };
        let best = try_join_all((0..WIDTH).map(attempt)).await?.into_iter().max();
        path.extend(best.map(|(_, choice)| choice));
    }
    Ok(path)
}

async fn by_fork(rig: &Rig, depth: u32) -> Result<Vec<u32>> {
    let (mut path, mut best, mut root) = (Vec::new(), rig.create().await?, None);
    for _ in 0..depth {
        let checkpoint = String::from(best.checkpoint(&Default::default()).await?.id);
        let fork = CheckpointFork { count: Some(WIDTH - 1), ..CheckpointFork::default() };
        let forks = rig.client.fork_checkpoint(&checkpoint, &fork).await?;
        let all: Vec<_> = [Ok(best)].into_iter().chain(forks).collect::<Result<_, _>>()?;
        let attempt =
            async |(choice, sandbox)| anyhow::Ok((step(&sandbox, choice).await?, choice, sandbox));
        let mut tried = try_join_all((0..).zip(all).map(attempt)).await?;
        tried.sort_by_key(|(score, choice, _)| (*score, *choice));
        let (_, choice, winner) = tried.pop().context("nothing was tried")?;
        try_join_all(tried.iter().map(|(.., loser)| loser.kill())).await?;
        path.push(choice);
        best = winner;
        root.get_or_insert(checkpoint);
    }
    rig.client.delete_checkpoint(&root.unwrap_or_default(), true).await?;
    Ok(path)
}
