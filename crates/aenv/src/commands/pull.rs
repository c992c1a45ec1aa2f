//! `aenv pull`.

use std::time::Duration;

use aenv_client::Client;
use aenv_image::{Source, docker_credentials};
use aenv_types::causes;
use aenv_types::pull::{LayerStage, PullEvent, PullLayer, PullRequest};
use anyhow::{Context, Result, anyhow};
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{explain, print};
use crate::Global;
use crate::failure::hinted;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// `[HOST/]NAME[:TAG][@DIGEST]`, `oci:DIR[:TAG]` or `docker-archive:FILE[:REF]`
    #[arg(value_name = "REF")]
    image: String,
    /// The template's name, with `:TAG` or without [default: the one that `start --image` uses]
    #[arg(long)]
    name: Option<String>,
    /// The template's vCPUs [default: 1]
    #[arg(long, value_name = "N")]
    cpu: Option<u32>,
    /// The template's memory [default: 512]
    #[arg(long, value_name = "MIB")]
    memory: Option<u32>,
}

pub async fn run(client: &Client, args: Args, global: &Global) -> Result<()> {
    let image = Image::new(&args.image, args.cpu, args.memory)?;
    let name = args.name.unwrap_or_else(|| image.template_name());
    pull(client, &image.request(&name)?).await?;
    let name = name.to_lowercase();
    print::plain(global, &name, &json!({"name": name}))
}

/// An image, and the size of the template to make of it.
pub struct Image {
    pub source: Source,
    cpus: Option<u32>,
    memory_mib: Option<u32>,
}

impl Image {
    pub fn new(text: &str, cpus: Option<u32>, memory_mib: Option<u32>) -> Result<Self> {
        let source = text.parse::<Source>().map_err(|error| with_hint(&error, error.hint()))?;
        let here = std::env::current_dir().context("cannot find the working directory")?;
        Ok(Self { source: source.absolute(&here), cpus, memory_mib })
    }

    /// Readable, and with a hash so that it replaces no template of another image or size.
    pub fn template_name(&self) -> String {
        let full = self.source.to_string();
        let last = full.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        let words = last.split(|c: char| !c.is_ascii_alphanumeric() && c != '.');
        let words = words.map(|word| word.trim_matches('.')).filter(|word| !word.is_empty());
        let readable = words.map(|word| format!("{word:.24}-")).take(4).collect::<String>();
        let hash = Sha256::digest(json!([full, self.cpus, self.memory_mib]).to_string());
        readable.to_lowercase() + &hex::encode(&hash[..4])
    }

    pub fn request(&self, name: &str) -> Result<PullRequest> {
        let login = self.source.registry().map_or(Ok(None), docker_credentials);
        Ok(PullRequest {
            image: self.source.to_string(),
            name: name.to_owned(),
            cpus: self.cpus,
            memory_mib: self.memory_mib,
            credentials: login.map_err(|error| with_hint(&error, error.hint()))?,
            ..PullRequest::default()
        })
    }
}

fn with_hint(error: &dyn std::error::Error, hint: Option<String>) -> anyhow::Error {
    hint.map_or_else(|| anyhow!(causes(error)), |hint| hinted(causes(error), hint))
}

/// Shows bars on a terminal, and otherwise a line for each step.
pub async fn pull(client: &Client, request: &PullRequest) -> Result<()> {
    print::note(format_args!("pulling {}", request.image));
    let mut progress = Progress::default();
    client.pull(request, |event| progress.show(event)).await.map_err(|error| explain(error.into()))
}

#[derive(Default)]
struct Progress {
    all: MultiProgress,
    layers: Vec<ProgressBar>,
    boot: Option<ProgressBar>,
}

fn style(template: &str) -> ProgressStyle {
    let style = ProgressStyle::with_template(template);
    style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ")
}

impl Progress {
    fn show(&mut self, event: &PullEvent) {
        match event {
            PullEvent::Resolved { layers } => {
                self.layers = layers.iter().map(|layer| self.bar(layer)).collect();
            }
            PullEvent::Layer { index, stage, bytes } => {
                if let Some(bar) = self.layers.get(*index) {
                    self.advance(bar, *stage, *bytes);
                }
            }
            PullEvent::Booting if self.all.is_hidden() => print::note("booting it once"),
            PullEvent::Booting => {
                let boot = self.all.add(ProgressBar::new_spinner());
                boot.set_style(style("{spinner} booting it once ({elapsed})"));
                boot.enable_steady_tick(Duration::from_millis(100));
                self.boot = Some(boot);
            }
            PullEvent::Done { name, .. } => {
                self.boot.take().inspect(|boot| boot.finish_and_clear());
                self.all.suspend(|| print::note(format_args!("the template `{name}` is ready")));
            }
            PullEvent::Kept | PullEvent::Failed { .. } => {}
        }
    }

    fn bar(&self, layer: &PullLayer) -> ProgressBar {
        let digest = layer.digest.trim_start_matches("sha256:");
        let bar = self.all.add(ProgressBar::new(layer.size));
        bar.set_style(style("{prefix} {msg:11} [{bar:24}] {bytes}/{total_bytes}"));
        bar.set_prefix(print::escaped(&format!("{digest:.12}")));
        bar.set_message("waiting");
        bar.with_finish(ProgressFinish::Abandon)
    }

    fn advance(&self, bar: &ProgressBar, stage: LayerStage, bytes: u64) {
        let word = match stage {
            LayerStage::Downloading => "downloading",
            LayerStage::Converting => "converting",
            LayerStage::Converted => "converted",
            LayerStage::Reused => "reused",
            LayerStage::Linked => "linked",
            LayerStage::Copied => "copied",
        };
        if bar.message() != word {
            bar.set_message(word);
            if self.all.is_hidden() {
                print::note(format_args!("{} {word}", bar.prefix()));
            }
        }
        bar.set_position(bytes);
        if !matches!(stage, LayerStage::Downloading | LayerStage::Converting) {
            bar.finish();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(image: &str) -> String {
        Image::new(image, None, None).unwrap().template_name()
    }

    #[test]
    fn one_image_has_one_name_however_it_is_written() {
        assert!(name("python:3.12-slim").starts_with("python-3.12-slim-"));
        assert_eq!(name("alpine"), name("docker.io/library/alpine:latest"));
        assert_ne!(name("a.test/app"), name("b.test/app"));
    }

    #[test]
    fn any_image_gets_a_name_that_the_server_takes() {
        let by_digest =
            format!("{}:{}@sha256:{}", "a".repeat(200), "B".repeat(128), "0".repeat(64));
        for image in ["oci:/", "oci:/x/.é _/", "docker-archive:/-My App.tar", &by_digest] {
            let name = name(image);
            let fits = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
            assert!(name.len() <= 128 && name.starts_with(fits), "{name}");
            assert!(name.chars().all(|c| fits(c) || ".-".contains(c)), "{name}");
        }
    }
}
