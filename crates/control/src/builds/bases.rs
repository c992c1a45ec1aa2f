//! What a build starts from, and how it ends.

use aenv_builder::build::{BuildSession, Disk};
use aenv_catalog::{Build, TemplateKind};
use aenv_dockerfile::Settings;
use aenv_image::Source;
use aenv_types::build::{Failure, LogKind};
use aenv_types::pull::Credentials;
use aenv_types::{Defaults, Refusal, SnapshotId};

use crate::limits;

pub(super) type Outcome<T> = Result<T, Failure>;

pub(super) async fn from_image(
    session: &mut BuildSession,
    source: &Source,
    login: impl FnOnce(&str) -> Option<Credentials>,
) -> Outcome<(Disk, Settings)> {
    let pulled = session.image(source, source.registry().and_then(login)).await;
    let (disk, config) = pulled.map_err(|error| {
        let cause = Failure::from(error);
        Failure { message: format!("cannot pull {source}: {}", cause.message), ..cause }
    })?;
    session.log(LogKind::Note, format!("the image {source}, at {}", config.digest));
    if config.defaults.needs_vm() {
        session.use_vms();
    }
    Ok((disk, Settings { defaults: config.defaults, ..Settings::default() }))
}

pub(super) async fn from_template(
    session: &mut BuildSession,
    build: &Build,
) -> Outcome<(Disk, Settings)> {
    let manifest = &build.snapshot.manifest;
    if build.kind == TemplateKind::Snapshot && manifest.memory.is_some() {
        let message =
            "a snapshot with memory cannot be built on, as its disk is not whole without it";
        return Err(Refusal::invalid(message).hint("take one with `memory: false`").into());
    }
    session.log(LogKind::Note, format!("the template {}", crate::full_name(build)));
    if manifest.defaults.needs_vm() {
        session.use_vms();
    }
    // If the template starts nothing, its `CMD` is not started by what is built on it either.
    let startup = Some(manifest.defaults.startup.clone().unwrap_or_default());
    let defaults = Defaults { startup, ..manifest.defaults.clone() };
    Ok((session.template(manifest).await?, Settings { defaults, ..Settings::default() }))
}

pub(super) async fn finish(
    session: &mut BuildSession,
    disk: &Disk,
    mut defaults: Defaults,
    lazy: bool,
    force: bool,
) -> Outcome<SnapshotId> {
    limits::env(&defaults.env)?;
    defaults.startup.take_if(|startup| startup.command.is_empty() && startup.ready.is_empty());
    let what = if lazy { "leaving the boot for the first sandbox" } else { "booting the template" };
    session.log(LogKind::Step, what);
    if let Some(startup) = &defaults.startup {
        for (name, command) in [("start", &startup.command), ("ready", &startup.ready)] {
            if !command.is_empty() {
                session.log(LogKind::Note, format!("{name} command: {command}"));
            }
        }
    }
    Ok(session.finish(disk, defaults, lazy, force).await?)
}
