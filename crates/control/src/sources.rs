//! Where a caller may have the server fetch images from, and send them to.

use std::sync::Arc;

use aenv_image::Source;
use aenv_node::Host;
use aenv_types::access::Need;
use aenv_types::{Kind, Refusal};

use crate::Result;

/// The result must pass [`Sources::check_source`] before anything is read from it.
pub(crate) fn parse_source(text: &str) -> Result<Source> {
    text.parse::<Source>()
        .map_err(|error| Refusal { hint: error.hint(), ..Refusal::invalid(error.to_string()) })
}

subject! {
    /// Checks which registries and files the caller may name.
    pub(crate) struct Sources { host: Arc<Host> }
}

impl Sources {
    /// Parses a user's text, and checks that the caller may use that source.
    pub(crate) fn source(&self, text: &str) -> Result<Source> {
        let source = parse_source(text)?;
        self.check_source(&source).map(|()| source)
    }

    pub(crate) fn check_source(&self, source: &Source) -> Result<()> {
        let (registries, is_admin) = (&self.host.config.registries, self.caller.may(Need::Admin));
        let (problem, hint) = match source {
            Source::Registry(reference) if !reference.is_allowed(registries) => (
                "is not among the registries that this server may use",
                "`aenv serve --allow-registry` lists them",
            ),
            _ if is_admin => return Ok(()),
            Source::Registry(reference) if registries.may_be_internal(reference.registry()) => (
                "is on the server's own machine or is a bare address, which needs an admin's key",
                "`aenv serve --allow-registry` opens it to every team",
            ),
            Source::Registry(_) => return Ok(()),
            Source::Layout { .. } | Source::Archive { .. } => (
                "is among the server's own files, which need an admin's key",
                "push the image to a registry, and pull it from there",
            ),
        };
        Err(Refusal::new(Kind::Forbidden, format!("{source} {problem}")).hint(hint))
    }
}
