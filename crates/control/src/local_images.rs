//! Templates as the local images of a container engine.

use std::sync::Arc;

use aenv_catalog::{Build, BuildFilter, TemplateKind};
use aenv_node::Host;
use aenv_types::image::{ImageInfo, NewImage};
use aenv_types::{Defaults, Kind, Manifest, Refusal, SnapshotId};

use crate::names::{DEFAULT_TAG, TemplateRef};
use crate::templates::Templates;
use crate::{Result, limits};

const MOST_SOURCE_BYTES: usize = 1024;
const MOST_SETTINGS_BYTES: usize = 1 << 20;

subject! {
    /// Describes the caller's templates, and gives them further names.
    pub struct LocalImages { templates: Templates, host: Arc<Host> }
}

fn describe(build: Build) -> ImageInfo {
    let name = build.name.unwrap_or_else(|| build.template.to_string());
    let Manifest { id, defaults, .. } = build.snapshot.manifest;
    ImageInfo {
        name: if build.tag == DEFAULT_TAG { name } else { format!("{name}:{}", build.tag) },
        snapshot: id.to_string(),
        source: build.source,
        created_at: build.created_at,
        // A start command's variables may be a build's secrets.
        defaults: Defaults { startup: None, ..defaults },
    }
}

pub(crate) fn check_source(source: &str) -> Result<()> {
    match source.len() {
        0..=MOST_SOURCE_BYTES => Ok(()),
        _ => Err(Refusal::invalid(format!("`source` is over {MOST_SOURCE_BYTES} bytes"))),
    }
}

impl LocalImages {
    /// Every tag of every template, or the one that `name` stands for.
    pub async fn list(&self, name: Option<&str>) -> Result<Vec<ImageInfo>> {
        let all = BuildFilter {
            kind: Some(TemplateKind::Image),
            uncounted: true,
            ..BuildFilter::default()
        };
        let builds = match name {
            Some(name) => Vec::from_iter(self.find(&TemplateRef::of(name)).await?),
            None => self.all_builds(&all).await?,
        };
        Ok(builds.into_iter().filter(|it| it.kind == TemplateKind::Image).map(describe).collect())
    }

    pub async fn add(
        &self,
        NewImage { from, name, source, defaults }: NewImage,
    ) -> Result<ImageInfo> {
        let Build { snapshot, kind, .. } = self.templates.named(&from, "make an image of").await?;
        let mut manifest = snapshot.manifest;
        if kind == TemplateKind::Snapshot
            && (manifest.memory.is_some() || !manifest.drives.is_empty())
        {
            let refusal = Refusal::invalid("a snapshot with memory or drives cannot be an image");
            return Err(refusal.hint("take one with `memory: false`"));
        }
        check_source(&source)?;
        let name = self.templates.check_name(&name, TemplateKind::Image).await?;
        let (snapshots, hold) = (&self.host.snapshots, self.host.snapshots.queue.hold());
        if !self.catalog.holds.hold_snapshot(&hold.holder, &manifest.id).await? {
            return Err(Refusal::new(Kind::NotFound, format!("`{from}` has just been deleted")));
        }
        if let Some(defaults) = defaults {
            limits::env(&defaults.env)?;
            if serde_json::json!(defaults).to_string().len() > MOST_SETTINGS_BYTES {
                return Err(Refusal::invalid(format!(
                    "`defaults` is over {MOST_SETTINGS_BYTES} bytes"
                )));
            }
            snapshots.loader.obtain(&manifest).await?;
            let id = SnapshotId::random();
            manifest =
                Manifest { id, parent: None, defaults, memory: None, prefetch: None, ..manifest };
            snapshots.queue.record(&manifest, &hold).await?;
        }
        let published =
            self.templates.publish(Some(&name), TemplateKind::Image, &source, &manifest.id, None);
        published.await.map(describe)
    }
}
