//! Builds and pulls.

mod pulls;

use std::collections::BTreeSet;
use std::time::Instant;

use aenv_catalog::{BuildFilter, Catalog, PageRequest};
use aenv_cli::Global;
use aenv_cli::local::LocalServer;
use aenv_client::Client;
use aenv_image::Source;
use aenv_store::Store;
use aenv_types::build::{BuildRequest, Tally};
use aenv_types::{BlobId, MIB, random_hex};
use anyhow::{Context, Result, anyhow};
use futures_util::future::try_join_all;
use serde::Serialize;
use serde_json::json;

use self::pulls::Pulls;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The image to pull and build on, which must have a shell, and no zstd layers, as umoci reads none
    #[arg(long, value_name = "REF")]
    image: String,
    /// How many templates to build on it
    #[arg(long, default_value_t = 20, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    templates: u32,
    /// How many times to pull it, and to have skopeo and umoci do the same
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = clap::value_parser!(u32).range(1..100))]
    pulls: u32,
}

#[derive(Debug, Serialize)]
struct Timed {
    seconds: f64,
    work: Tally,
}

#[derive(Debug, Serialize)]
struct Sharing {
    templates: u32,
    copies_of_base: usize,
    base_bytes: u64,
    /// The size of all the templates' disks, the base included.
    total_bytes: u64,
}

#[derive(Debug, Serialize)]
struct Report {
    image: String,
    first: Timed,
    unchanged: Timed,
    last_step: Timed,
    pull: Pulls,
    sharing: Sharing,
}

struct Bench {
    server: LocalServer,
    client: Client,
    image: Source,
    /// The one template that the benchmark makes, with a tag for each build.
    name: String,
}

pub async fn run(args: &Args, global: &Global) -> Result<()> {
    let server = LocalServer::find(global.data_dir.as_deref())
        .context("the baselines need the server's own machine")?;
    let image = args.image.parse::<Source>()?;
    let bench = Bench {
        client: Client::new(&server.url, &server.key()?)?,
        image: image.absolute(&std::env::current_dir()?),
        name: format!("bench-{}", random_hex::<4>()),
        server,
    };
    let report = tokio::select! {
        report = bench.measure(args) => report,
        () = aenv_server::signals::stop()? => Err(anyhow!("interrupted")),
    };
    // It does not exist if the first pull failed.
    let _ = bench.client.delete_template(&bench.name).await;
    report.map(|report| report.print(global))
}

impl Bench {
    async fn measure(&self, args: &Args) -> Result<Report> {
        let pull = pulls::measure(self, args.pulls).await?;
        // The first build is not to be charged for pulling.
        self.build("base", "", true).await?;
        let steps = |last: &str| {
            format!(
                "RUN echo {} > /name\nCOPY <<EOF /app/settings\nanswer=42\nEOF\n\
                 RUN head -c 16777216 /dev/urandom > /app/data\nRUN echo {last} > /app/version",
                self.name
            )
        };
        Ok(Report {
            image: self.image.to_string(),
            first: self.build("app", &steps("1"), false).await?,
            unchanged: self.build("app", &steps("1"), false).await?,
            last_step: self.build("app", &steps("2"), false).await?,
            sharing: self.sharing(args.templates).await?,
            pull,
        })
    }

    async fn build(&self, tag: &str, steps: &str, lazy: bool) -> Result<Timed> {
        let name = format!("{}:{tag}", self.name);
        let dockerfile = format!("FROM {}\n{steps}", self.image);
        let clock = Instant::now();
        let request = BuildRequest { name, dockerfile, lazy, ..BuildRequest::default() };
        let started = self.client.start_build(&request).await?;
        let ended = self.client.follow_build(&started.build, |_| {}).await?;
        let work = ended.map_err(|failure| anyhow!("a build failed: {}", failure.message))?;
        Ok(Timed { seconds: clock.elapsed().as_secs_f64(), work })
    }

    async fn sharing(&self, templates: u32) -> Result<Sharing> {
        let catalog = Catalog::open(&self.server.data_dir.catalog()).await?;
        let disk = async |tag: &str| {
            let filter =
                BuildFilter { template: Some(&self.name), tag: Some(tag), ..Default::default() };
            let (team, page) = (Default::default(), PageRequest::ALL);
            let build = catalog.templates.builds(&team, &filter, &page).await?.items.pop();
            anyhow::Ok(build.context("a template has gone")?.snapshot.manifest.disk)
        };
        let one = async |number| {
            let tag = format!("task-{number}");
            self.build(&tag, &format!("RUN echo {} {number} > /task", self.name), true).await?;
            disk(&tag).await
        };
        let (base, disks) = (disk("base").await?, try_join_all((0..templates).map(one)).await?);

        let store = Store::open(&self.server.data_dir.store())?;
        let bytes = |blobs: BTreeSet<&BlobId>| {
            blobs.into_iter().map(|b| store.size(b)).sum::<Result<u64, _>>()
        };
        let copies: BTreeSet<_> =
            disks.iter().map(|disk| disk.split_last().map(|(_, below)| below)).collect();
        Ok(Sharing {
            templates,
            copies_of_base: copies.len(),
            base_bytes: bytes(base.iter().collect())?,
            total_bytes: bytes(disks.iter().flatten().collect())?,
        })
    }
}

impl Report {
    fn print(&self, global: &Global) {
        if !aenv_cli::wants_table(global) {
            return println!("{:#}", json!(self));
        }
        println!(
            "{}\n\n{:20}{:>9}{:>10}{:>11}{:>7}",
            self.image, "", "seconds", "of first", "steps run", "boots"
        );
        let builds = [
            ("first build", &self.first),
            ("unchanged", &self.unchanged),
            ("last step changed", &self.last_step),
        ];
        for (name, Timed { seconds, work }) in builds {
            let percent = 100.0 * seconds / self.first.seconds;
            println!("{name:20}{seconds:9.3}{percent:9.2}%{:11}{:7}", work.steps_run, work.boots);
        }
        let Pulls { seconds, baseline_seconds } = self.pull;
        println!(
            "\nPulling and converting takes {seconds:.2} s, {:.2} x skopeo and umoci's {baseline_seconds:.2} s.",
            seconds / baseline_seconds
        );
        let Sharing { templates, copies_of_base, base_bytes, total_bytes } = self.sharing;
        let [base, total] = [base_bytes, total_bytes].map(|bytes| bytes as f64 / MIB as f64);
        println!(
            "The disks of {templates} templates take {total:.1} MiB. Copies of their {base:.1} MiB base: {copies_of_base}."
        );
    }
}
