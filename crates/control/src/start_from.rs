//! What a create starts from: a template, or an image that may be named in three ways.

use std::fmt;

use aenv_image::{Reference, Source};
use aenv_types::Refusal;
use aenv_types::e2b::NewSandbox;
use sha2::{Digest, Sha256};

use crate::Result;
use crate::sources::parse_source;

/// The metadata key that names an image, for frameworks that can set nothing but metadata.
const IMAGE_KEY: &str = "aenv.image";
/// E2B's SDKs send this name when their caller gives no template.
const DEFAULT_TEMPLATE: &str = "base";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StartFrom {
    /// The name or the id of a template or a snapshot.
    Template(String),
    /// Nothing has checked yet that the caller may use this source.
    Image(Source),
}

impl StartFrom {
    /// Reads the fields of a create. Those that are present must all name the same thing.
    pub fn of_create(new: &NewSandbox) -> Result<Self> {
        let (template_id, image) = (new.template_id.as_deref(), new.image.as_deref());
        let labelled = new.metadata.as_ref().and_then(|it| it.get(IMAGE_KEY)).map(String::as_str);
        let mut named = Vec::new();
        if let Some(text) = template_id.filter(|&id| labelled.is_none() || id != DEFAULT_TEMPLATE) {
            named.push(("templateID", Self::of_template_id(text)?));
        }
        for (field, text) in [("image", image), (IMAGE_KEY, labelled)] {
            if let Some(text) = text {
                named.push((field, Self::Image(parse_source(text)?)));
            }
        }
        let Some((field, chosen)) = named.pop() else {
            return Ok(Self::Template(DEFAULT_TEMPLATE.to_owned()));
        };
        match named.iter().find(|(_, other)| *other != chosen) {
            None => Ok(chosen),
            Some((other_field, other)) => Err(Refusal::invalid(format!(
                "`{other_field}` names `{other}`, but `{field}` names `{chosen}`"
            ))
            .hint("a sandbox starts from one template or one image; leave out the other")),
        }
    }

    /// The text is an image only if it begins with a registry's host, so that a mistyped template
    /// never pulls a stranger's image from Docker Hub. No team's name has a dot or a colon.
    pub(crate) fn of_template_id(text: &str) -> Result<Self> {
        if !text.split_once('/').is_some_and(|(host, _)| host.contains(['.', ':'])) {
            return Ok(Self::Template(text.to_owned()));
        }
        let reference = text.parse::<Reference>().map_err(|error| {
            Refusal::invalid(error.to_string()).hint("write HOST/NAME[:TAG][@DIGEST]")
        })?;
        Ok(Self::Image(Source::Registry(reference)))
    }

    /// The name under which the template is found. An image may have no template yet.
    pub fn template(&self) -> String {
        match self {
            Self::Template(name) => name.clone(),
            Self::Image(source) => template_name(source),
        }
    }
}

/// The name of the template that the server keeps for an image.
pub(crate) fn template_name(source: &Source) -> String {
    let hash = Sha256::digest(source.to_string());
    format!("image-{}{}", source.name_prefix(), hex::encode(&hash[..8]))
}

impl fmt::Display for StartFrom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Template(name) => name.fmt(f),
            Self::Image(source) => source.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::names::is_word;

    fn read(id: Option<&str>, image: Option<&str>, label: Option<&str>) -> Result<StartFrom> {
        let metadata = label.map(|image| [(IMAGE_KEY.to_owned(), image.to_owned())].into());
        let (template_id, image) = (id.map(Into::into), image.map(Into::into));
        StartFrom::of_create(&NewSandbox { template_id, image, metadata, ..NewSandbox::default() })
    }

    fn image(text: &str) -> Result<StartFrom> {
        Ok(StartFrom::Image(text.parse().unwrap()))
    }

    #[test]
    fn a_template_id_is_an_image_only_if_it_begins_with_a_host() {
        for id in ["ubuntu", "python:3.12", "my.app:v1.2", "team/app:v2", "localhost/app"] {
            assert_eq!(read(Some(id), None, None), Ok(StartFrom::Template(id.into())));
        }
        for id in ["docker.io/python:3.12", "localhost:5000/app", "[::1]:5000/a/b"] {
            assert_eq!(read(Some(id), None, None), image(id));
        }
        for id in ["oci:/images/app", "docker-archive:/app.tar", "docker://ubuntu", "a.test/A B"] {
            assert!(read(Some(id), None, None).is_err(), "{id}");
        }
    }

    #[test]
    fn fields_that_disagree_are_refused_except_for_the_sdks_default_beside_the_label() {
        let (app, other) = (Some("a.test/app"), Some("a.test/other"));
        assert_eq!(read(None, None, None), Ok(StartFrom::Template("base".into())));
        assert_eq!(read(Some("base"), None, app), image("a.test/app"));
        assert_eq!(read(app, Some("a.test/app:latest"), app), image("a.test/app"));
        for (id, field, label) in [
            (Some("base"), app, None),
            (Some("mine"), None, app),
            (other, app, None),
            (other, app, app),
            (None, other, app),
        ] {
            assert!(read(id, field, label).unwrap_err().message.contains(", but `"));
        }
    }

    #[test]
    fn the_longest_image_still_gives_a_valid_name() {
        let word = "a".repeat(30);
        let longest = format!("a.test/{word}_{word}_{word}_{word}:{word}");
        assert!(is_word(&image(&longest).unwrap().template()));
    }
}
