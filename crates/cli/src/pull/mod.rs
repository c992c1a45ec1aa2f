//! `aenv pull`.

mod list;
pub(super) mod progress;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use aenv_client::Client;
use aenv_registry::{Source, docker_credentials};
use aenv_types::pull::{Credentials, PullRequest};
use aenv_types::{Startup, causes};
use anyhow::{Context, Result};
use serde_json::json;
use sha2::{Digest, Sha256};

use self::progress::Progress;
use super::wait::{Wait, reach};
use super::{explain, print};
use crate::failure::maybe_hinted;
use crate::global::Global;

const MOST_DISK_GIB: i64 = 8192;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// `[HOST/]NAME[:TAG][@DIGEST]`, `oci:DIR[:TAG]` or `docker-archive:FILE[:REF]`
    #[arg(value_name = "REF", required_unless_present = "file")]
    image: Option<String>,
    /// The template's name, with `:TAG` or without [default: the one that `start --image` uses]
    #[arg(long)]
    name: Option<String>,
    /// Pull each `REF [NAME]` line of a file, or of standard input for `-`, that has no template yet
    #[arg(long, short, conflicts_with_all = ["image", "name"])]
    file: Option<PathBuf>,
    /// How many of the file's images are pulled at once
    #[arg(long, short, value_name = "N", default_value = "4", conflicts_with = "image")]
    jobs: NonZeroUsize,
    /// Also pull those of the file's images that have a template
    #[arg(long, conflicts_with = "image")]
    again: bool,
    /// The template's vCPUs [default: 1]
    #[arg(long, value_name = "N")]
    cpu: Option<u32>,
    /// The template's memory [default: 512]
    #[arg(long, value_name = "MIB")]
    memory: Option<u32>,
    /// The size of its root disk, which is sparse [default: 64, or an overlaybd image's own]
    #[arg(long, value_name = "GIB", value_parser = clap::value_parser!(u32).range(1..=MOST_DISK_GIB))]
    disk: Option<u32>,
    /// A shell command that is already running in every sandbox of the template
    #[arg(long, value_name = "COMMAND")]
    start_cmd: Option<String>,
    /// A shell command that exits with 0 once the template may be captured
    #[arg(long, value_name = "COMMAND")]
    ready_cmd: Option<String>,
    /// Convert the image's own layers, even if the registry has an overlaybd version of it
    #[arg(long)]
    plain: bool,
    /// Run its sandboxes in virtual machines, for Docker, modules or all else that needs a real kernel
    #[arg(long)]
    vm: bool,
    #[command(flatten)]
    wait: Wait,
}

impl Args {
    fn request(&self, image: &str, name: Option<&str>) -> Result<PullRequest> {
        let mut image = Image::new(image, self.cpu, self.memory)?;
        image.disk_mib = self.disk.map(|gib| gib * 1024);
        image.startup = self.start_cmd.as_ref().or(self.ready_cmd.as_ref()).map(|_| Startup {
            command: self.start_cmd.clone().unwrap_or_default(),
            ready: self.ready_cmd.clone().unwrap_or_default(),
            ..Startup::default()
        });
        let name = name.map_or_else(|| image.template_name(), str::to_lowercase);
        Ok(PullRequest { plain: self.plain, vm: self.vm, ..image.anonymous_request(&name) })
    }
}

pub async fn run(client: &Client, args: Args, global: &Global) -> Result<()> {
    let level = args.wait.checked(client).await?;
    if let Some(file) = &args.file {
        return list::pull_all(client, file, &args, level, global).await;
    }
    let image = args.image.as_deref().unwrap_or_default();
    let request = with_login(args.request(image, args.name.as_deref())?)?;
    pull(client, &request).await?;
    print::plain(global, &request.name, &json!({"name": request.name}))?;
    reach(client, &request.name, level).await
}

/// An image, and the size of the template to make of it.
pub struct Image {
    pub source: Source,
    cpus: Option<u32>,
    memory_mib: Option<u32>,
    disk_mib: Option<u32>,
    startup: Option<Startup>,
}

impl Image {
    pub fn new(text: &str, cpus: Option<u32>, memory_mib: Option<u32>) -> Result<Self> {
        let source = parse(text)?;
        let here = std::env::current_dir().context("cannot find the working directory")?;
        Ok(Self { source: source.absolute(&here), cpus, memory_mib, disk_mib: None, startup: None })
    }

    /// Returns a readable name, whose hash keeps it apart from those of other images or sizes.
    pub fn template_name(&self) -> String {
        let full = self.source.to_string();
        let inputs = json!([full, self.cpus, self.memory_mib, self.disk_mib, self.startup]);
        let hash = Sha256::digest(inputs.to_string());
        self.source.name_prefix() + &hex::encode(&hash[..4])
    }

    pub fn request(&self, name: &str) -> Result<PullRequest> {
        with_login(self.anonymous_request(name))
    }

    fn anonymous_request(&self, name: &str) -> PullRequest {
        PullRequest {
            image: self.source.to_string(),
            name: name.to_owned(),
            cpus: self.cpus,
            memory_mib: self.memory_mib,
            disk_mib: self.disk_mib,
            startup: self.startup.clone(),
            ..PullRequest::default()
        }
    }
}

fn parse(image: &str) -> Result<Source> {
    image.parse::<Source>().map_err(|error| maybe_hinted(causes(&error), error.hint()))
}

/// Docker's login for the registry of `image`.
pub fn login_for(image: &str) -> Result<Option<Credentials>> {
    let login = parse(image)?.registry().map_or(Ok(None), docker_credentials);
    login.map_err(|error| maybe_hinted(causes(&error), error.hint()))
}

fn with_login(request: PullRequest) -> Result<PullRequest> {
    Ok(PullRequest { credentials: login_for(&request.image)?, ..request })
}

/// Shows bars on a terminal, and otherwise a line for each step.
pub async fn pull(client: &Client, request: &PullRequest) -> Result<()> {
    print::note(format_args!("pulling {}", request.image));
    let mut progress = Progress::default();
    client.pull(request, |event| progress.show(event)).await.map_err(|error| explain(error.into()))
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
