//! `docker build`, as the classic builder's API has it. The server builds by BuildKit's rules.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};

use aenv_dockerfile::{Dockerfile, decode};
use aenv_registry::Reference;
use aenv_types::build::{BuildRequest, LogKind, LogLine, MOST_CONTEXT_BYTES, join};
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use flate2::bufread::MultiGzDecoder;
use futures_util::TryStreamExt;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::Shared;
use super::images::{Login, encoded, pull_image};
use super::progress::{Progress, report};
use crate::error::{Error, Result, patiently};
use crate::images::{Images, familiar, reference, template_for};
use crate::options::Query;

/// The server takes no larger request.
const MOST_TEXT_BYTES: u64 = 2 << 20;

struct Build {
    request: BuildRequest,
    context: File,
    names: Vec<Reference>,
    pulls: bool,
    is_quiet: bool,
}

pub async fn build(
    State(engine): Shared,
    mut query: Query,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    // A client hears a refusal only once it has sent everything.
    let context = spool(body).await?;
    let names = query.all("t").iter().map(|it| reference(it)).collect::<Result<Vec<_>>>()?;
    let (file, size) = (query.text("dockerfile"), engine.images.size);
    let mut request = BuildRequest {
        args: query.json("buildargs")?,
        target: query.text("target"),
        no_cache: query.flag("nocache"),
        cpus: Some(size.cpus),
        memory_mib: Some(size.memory_mib),
        // A container's start runs the image's command.
        start_command: Some(String::new()),
        lazy: true,
        ..BuildRequest::default()
    };
    let (pulls, is_quiet) = (query.flag("pull"), query.flag("q"));
    for (name, usual) in [("networkmode", "default"), ("version", "1")] {
        if let Some(other) = query.text(name).filter(|it| it != usual) {
            return Err(Error::unsupported(format!("building with `{name}` {other}")));
        }
    }
    query.check_platform()?;
    query.refuse_rest(&["rm", "forcerm", "cachefrom"])?;
    let copy = context.try_clone().map_err(Error::fault)?;
    let read = tokio::task::spawn_blocking(move || {
        let recipe = read_recipe(&copy, file.as_deref())?;
        Ok::<_, Error>((recipe, Some(digest_of(copy).map_err(Error::fault)?)))
    });
    ((request.dockerfile, request.ignore), request.context) =
        read.await.map_err(Error::fault)??;
    let (name, source) = template_for(names.first(), &json!(request).to_string());
    (request.name, request.source) = (name, Some(source));
    for (server, login) in encoded::<BTreeMap<String, Login>>(&headers, "x-registry-config")? {
        let host =
            server.rsplit("://").next().and_then(|it| it.split('/').next()).unwrap_or_default();
        request.logins.extend(
            login.credentials().map(|it| (host.replace("index.docker.io", "docker.io"), it)),
        );
    }
    let build = Build { request, context, names, pulls, is_quiet };
    report(|progress| async move { build.run(&engine.images, &progress).await }).await
}

/// Gives the context as a file with no name.
async fn spool(body: Body) -> Result<File> {
    let failed = |error: io::Error| {
        Error::fault(format!("cannot keep the context in a temporary file: {error}"))
    };
    let mut file = tokio::fs::File::from(tempfile::tempfile().map_err(failed)?);
    let (mut chunks, mut bytes) = (body.into_data_stream(), 0);
    while let Some(chunk) = chunks.try_next().await.map_err(Error::invalid)? {
        bytes += chunk.len() as u64;
        if bytes > 2 * MOST_CONTEXT_BYTES {
            return Err(Error::invalid(format!(
                "the context is over {} GiB",
                MOST_CONTEXT_BYTES >> 30
            )));
        }
        file.write_all(&chunk).await.map_err(failed)?;
    }
    file.flush().await.map_err(failed)?;
    Ok(file.into_std().await)
}

fn digest_of(mut context: File) -> io::Result<String> {
    let (mut digest, mut block) = (Sha256::new(), vec![0; 256 << 10]);
    context.rewind()?;
    while let count @ 1.. = context.read(&mut block)? {
        digest.update(&block[..count]);
    }
    Ok(hex::encode(digest.finalize()))
}

/// The texts of the Dockerfile and of `.dockerignore`.
fn read_recipe(mut context: &File, name: Option<&str>) -> Result<(String, Option<String>)> {
    let names = name.map_or(vec!["Dockerfile", "dockerfile"], |name| vec![name]);
    let wanted = Vec::from_iter(names.iter().chain([&".dockerignore"]).map(|name| join("/", name)));
    let mut read = move || -> io::Result<Vec<Option<Vec<u8>>>> {
        context.rewind()?;
        let sent = context.metadata()?.len();
        let (mut packed, mut found) = (BufReader::new(context), vec![None; wanted.len()]);
        let (tar, end): (Box<dyn Read>, _) = match packed.fill_buf()? {
            [0x1f, 0x8b, ..] => (Box::new(MultiGzDecoder::new(packed)), u64::MAX),
            _ => {
                // For `--file -`, Docker's command line leaves out the last file's padding.
                packed.get_ref().set_len(sent.next_multiple_of(512))?;
                (Box::new(packed), sent)
            }
        };
        for entry in tar::Archive::new(tar).entries()? {
            let entry = entry?;
            if entry.raw_file_position().saturating_add(entry.size()) > end {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let (path, is_file) = (
                join("/", &entry.path()?.to_string_lossy()),
                entry.header().entry_type().is_file(),
            );
            if let Some(index) = wanted.iter().position(|it| is_file && *it == path) {
                entry.take(MOST_TEXT_BYTES).read_to_end(found[index].insert(Vec::new()))?;
            }
        }
        Ok(found)
    };
    let mut found = read().map_err(|error| {
        Error::invalid(format!("the context is not a tar, plain or in gzip: {error}"))
    })?;
    let text = |bytes: Vec<u8>| decode(&bytes).map_err(Error::invalid);
    let ignore = found.pop().flatten().map(text).transpose()?;
    let missing = || Error::invalid(format!("the context has no plain file `{}`", names[0]));
    Ok((text(found.into_iter().flatten().next().ok_or_else(missing)?)?, ignore))
}

impl Build {
    async fn run(mut self, images: &Images, progress: &Progress) -> Result<()> {
        let (client, request) = (&images.client, &self.request);
        let say = |text: String| progress.say(json!({"stream": text + "\n"}));
        if self.pulls {
            let plan = Dockerfile::parse(&request.dockerfile)
                .and_then(|it| it.plan(request.target.as_deref(), &request.args));
            for name in plan.map_err(Error::invalid)?.named {
                let name = reference(&name)?;
                pull_image(images, &name, request.logins.get(name.registry()).cloned(), progress)
                    .await?;
            }
        }
        let digest = request.context.as_deref().unwrap_or_default();
        if !patiently(|| client.has_context(digest)).await? {
            self.context.rewind().map_err(Error::fault)?;
            let tar = ReaderStream::with_capacity(tokio::fs::File::from(self.context), 256 << 10);
            client.send_context(digest, tar).await?;
        }
        let build = patiently(|| client.start_build(request)).await?.build;
        let show = |LogLine { kind, text, .. }: &LogLine| match kind {
            _ if self.is_quiet => {}
            LogKind::Step => say(format!("Step {text}")),
            LogKind::Output => say(text.clone()),
            LogKind::Note | LogKind::Warning => say(format!(" ---> {text}")),
        };
        let ended = tokio::select! {
            ended = client.follow_build(&build, show) => ended?,
            () = progress.abandoned() => return Ok(client.cancel_build(&build).await?),
        };
        if let Err(failure) = ended {
            // A failed step is the last line of a reply that has begun, whatever came before it.
            progress.say(json!({"stream": ""}));
            return Err(Error::invalid(
                Vec::from_iter([failure.message].into_iter().chain(failure.hint)).join("; "),
            ));
        }
        let image = images.list(Some(&request.name)).await?.pop();
        let id = image
            .ok_or_else(|| Error::conflict("the image was removed as soon as it was built"))?
            .id();
        for name in self.names.iter().skip(1) {
            images.add(&request.name, Some(name), None).await?;
        }
        progress.say(json!({"aux": {"ID": id}}));
        if self.is_quiet {
            say(id);
        } else {
            // docker-py finds the image by these words.
            say(format!("Successfully built {:.12}", id.trim_start_matches("sha256:")));
            self.names
                .iter()
                .for_each(|name| say(format!("Successfully tagged {}", familiar(name))));
        }
        Ok(())
    }
}
