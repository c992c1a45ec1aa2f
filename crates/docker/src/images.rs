//! Docker's names and ids for templates.

use aenv_client::Client;
use aenv_registry::Reference;
use aenv_types::Defaults;
use aenv_types::image::{ImageInfo, NewImage};
use sha2::{Digest, Sha256};

use crate::Size;
use crate::error::{Error, Result, patiently};

/// How the template of an image without a name is called, before a hash.
const UNTAGGED: &str = "docker-untagged-";

/// An image under one of its names.
#[derive(Clone, Debug)]
pub struct Image {
    pub info: ImageInfo,
}

pub fn reference(text: &str) -> Result<Reference> {
    text.parse().map_err(|error| Error::invalid(format!("invalid reference format: {error}")))
}

/// The short form in which Docker shows a name.
pub fn familiar(reference: &Reference) -> String {
    let whole = reference.to_string();
    let official = whole.strip_prefix("docker.io/library/").filter(|rest| !rest.contains('/'));
    official.or(whole.strip_prefix("docker.io/")).unwrap_or(&whole).to_owned()
}

pub fn hash(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

/// The template's name and its source, for an image that is to be called `name`. One without a name
/// replaces the earlier one that was made from the same `recipe`.
pub fn template_for(name: Option<&Reference>, recipe: &str) -> (String, String) {
    match name {
        Some(name) => (name.local_name(), name.to_string()),
        None => (format!("{UNTAGGED}{:.16}", hash(recipe)), "Docker's API".into()),
    }
}

impl Image {
    pub fn id(&self) -> String {
        format!("sha256:{}", hash(&self.info.snapshot))
    }

    pub fn name(&self) -> Option<String> {
        let ImageInfo { name, source, .. } = &self.info;
        match source.parse::<Reference>() {
            Ok(source) if source.local_name() == *name => Some(familiar(&source)),
            _ if name.starts_with(UNTAGGED) => None,
            _ if name.contains(':') => Some(name.clone()),
            _ => Some(format!("{name}:latest")),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Images {
    pub client: Client,
    pub size: Size,
}

impl Images {
    /// All images, or the one that is the template `name`.
    pub async fn list(&self, name: Option<&str>) -> Result<Vec<Image>> {
        let found = patiently(|| self.client.images(name)).await?;
        Ok(found.into_iter().map(|info| Image { info }).collect())
    }

    /// The image of this name, or all names of the image whose id starts so. It is never empty.
    pub async fn names(&self, text: &str) -> Result<Vec<Image>> {
        let start = text.strip_prefix("sha256:").unwrap_or(text);
        let may_be_id = start.len() >= 4 && start.bytes().all(|it| it.is_ascii_hexdigit());
        let mut found = Vec::new();
        if !(may_be_id && start != text) {
            found = self.list(Some(&reference(text)?.local_name())).await?;
        }
        if found.is_empty() && may_be_id {
            found = self.list(None).await?;
            found.retain(|image| hash(&image.info.snapshot).starts_with(start));
        }
        match found.first() {
            None => Err(Error::missing(format!("No such image: {text}"))),
            Some(first) if found.iter().all(|it| it.id() == first.id()) => Ok(found),
            Some(_) => Err(Error::invalid(format!("the ids of several images start with {text}"))),
        }
    }

    pub async fn find(&self, text: &str) -> Result<Image> {
        Ok(self.names(text).await?.swap_remove(0))
    }

    /// Makes an image of a template or a snapshot, with other settings if they are given.
    pub async fn add(
        &self,
        from: &str,
        name: Option<&Reference>,
        defaults: Option<Defaults>,
    ) -> Result<Image> {
        let (name, source) = template_for(name, from);
        let new = NewImage { from: from.to_owned(), name, source, defaults };
        Ok(Image { info: patiently(|| self.client.add_image(&new)).await? })
    }
}
