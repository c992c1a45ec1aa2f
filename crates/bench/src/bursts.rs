//! Many starts at once.

use aenv_catalog::{BuildFilter, PageRequest};
use aenv_client::{Command, Sandbox};
use aenv_types::pull::PullRequest;
use anyhow::{Context, Result};
use futures_util::future::try_join_all;

use crate::measure::{COMMAND, Measure, start};
use crate::report::Samples;
use crate::rig::{Rig, run};

const BURST: u32 = 16;
const SIBLINGS: usize = 4;
/// Touches memory and frees it. The kernel reports it to the balloon two seconds later.
const CHURN: &str =
    "while dd if=/dev/zero of=/dev/null bs=64M count=1 2> /dev/null; do sleep 3; done";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// How many times to measure each thing
    #[arg(long, default_value_t = 50, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
    /// How many new templates to make of the template's image, and to start 16 times each
    #[arg(long, default_value_t = 20, value_name = "N")]
    templates: u32,
}

pub async fn measure(args: &Args, rig: &Rig) -> Result<Samples> {
    let mut samples = Samples::default();
    rig.pool(Some(0)).await?;
    for _ in 0..args.samples {
        fork(rig, &mut samples, [Measure::BareBurst, Measure::ForkBurst], BURST).await?;
    }
    new_templates(args, rig, &mut samples).await?;
    beside_siblings(args, rig, &mut samples).await?;
    Ok(samples)
}

/// Times `count` bare restores at once, and then a fork into as many, to the last first result.
pub async fn fork(
    rig: &Rig,
    samples: &mut Samples,
    [bare, forked]: [Measure; 2],
    count: u32,
) -> Result<()> {
    rig.settle().await?;
    samples.add(bare, rig.baseline.burst(count).await?);
    let parent = rig.used_sandbox().await?;
    rig.settle().await?;
    let clock = start().await;
    let children: Vec<_> = parent.fork(count).await?.into_iter().collect::<Result<_, _>>()?;
    try_join_all(children.iter().map(|child| run(child, COMMAND))).await?;
    samples.add(forked, clock.elapsed());
    rig.delete_sandboxes().await
}

async fn new_templates(args: &Args, rig: &Rig, samples: &mut Samples) -> Result<()> {
    let filter = BuildFilter { template: Some(&rig.template), ..BuildFilter::default() };
    let (team, page) = (Default::default(), PageRequest::ALL);
    let build = rig.catalog.templates.builds(&team, &filter, &page).await?.items.pop();
    let image = build.context("give the template without a tag")?.source;
    let machine = rig.manifest.machine;
    for index in 0..args.templates {
        let name = format!("{}-{index}", rig.mark);
        let request = PullRequest {
            image: image.clone(),
            name: name.clone(),
            cpus: Some(machine.cpus),
            memory_mib: Some(machine.memory_mib),
            ..PullRequest::default()
        };
        rig.client.pull(&request, |_| {}).await?;
        let clock = start().await;
        try_join_all((0..BURST).map(async |_| run(&rig.create_from(&name).await?, COMMAND).await))
            .await?;
        samples.add(Measure::ColdBurst, clock.elapsed());
        rig.delete_sandboxes().await?;
        rig.client.delete_template(&name).await?;
    }
    Ok(())
}

async fn beside_siblings(args: &Args, rig: &Rig, samples: &mut Samples) -> Result<()> {
    let siblings: Vec<Sandbox> = try_join_all((0..SIBLINGS).map(|_| rig.used_sandbox())).await?;
    let mut churning = Vec::new();
    for measure in [Measure::QuietStart, Measure::StartBesideFreeing] {
        for sibling in siblings.iter().filter(|_| measure == Measure::StartBesideFreeing) {
            churning.push(sibling.start(&Command::shell(CHURN)).await?);
        }
        for _ in 0..args.samples {
            let clock = start().await;
            let sandbox = rig.used_sandbox().await?;
            samples.add(measure, clock.elapsed());
            sandbox.kill().await?;
        }
    }
    Ok(())
}
