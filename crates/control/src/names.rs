//! How templates are named: `[TEAM/]NAME[:TAG]`.

use aenv_catalog::{Build, BuildFilter};
use aenv_types::{BuildId, Refusal, Team};

use crate::Result;

pub(crate) const DEFAULT_TAG: &str = "default";
const MOST_CHARS: usize = 128;
const MOST_TAGS: usize = 100;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct TemplateRef {
    /// `None` means the caller's team, or else whichever team shares a template of this name.
    pub team: Option<Team>,
    /// A name or an id.
    pub template: String,
    /// A tag or a build's id.
    pub tag: Option<String>,
}

impl TemplateRef {
    /// Parses a name for a lookup. What could not be a name simply matches nothing.
    pub fn of(text: &str) -> Self {
        let text = text.to_lowercase();
        let prefixed =
            text.split_once('/').and_then(|(team, rest)| Some((team.parse().ok()?, rest)));
        let (team, text) =
            prefixed.map_or((None, text.as_str()), |(team, rest)| (Some(team), rest));
        let (template, tag) =
            text.split_once(':').map_or((text, None), |(name, tag)| (name, Some(tag)));
        Self { team, template: template.to_owned(), tag: tag.map(str::to_owned) }
    }

    /// Parses a name that is to be given to a template, and refuses an invalid one.
    pub fn checked(text: &str) -> Result<Self> {
        let parsed = Self::of(text);
        if is_word(&parsed.template) && parsed.tag.as_deref().is_none_or(is_word) {
            return Ok(parsed);
        }
        Err(Refusal::invalid(format!("{text:?} cannot be a name")).hint(format!(
            "a name and its tag have up to {MOST_CHARS} letters, digits, `.`, `_` and `-` each, \
             and start with a letter or a digit"
        )))
    }

    pub fn tag(&self) -> &str {
        self.tag.as_deref().unwrap_or(DEFAULT_TAG)
    }

    /// Matches every tag of the template.
    pub fn filter(&self) -> BuildFilter<'_> {
        let (owner, template) = (self.team.as_ref(), Some(self.template.as_str()));
        BuildFilter { owner, template, ..BuildFilter::default() }
    }

    pub fn may_be_of(&self, team: &Team) -> bool {
        self.team.as_ref().is_none_or(|named| named == team)
    }
}

/// Checks tags, and gives them in lower case without repeats.
pub(crate) fn checked_tags<'a>(tags: impl IntoIterator<Item = &'a String>) -> Result<Vec<String>> {
    let mut checked = Vec::new();
    for tag in tags.into_iter().map(|tag| tag.to_lowercase()) {
        // A build's id stands in a tag's place.
        if !is_word(&tag) || tag.parse::<BuildId>().is_ok() {
            return Err(Refusal::invalid(format!("{tag:.200?} cannot be a tag")).hint(format!(
                "a tag has up to {MOST_CHARS} letters, digits, `.`, `_` and `-`, and is not a UUID"
            )));
        }
        if checked.len() == MOST_TAGS {
            return Err(Refusal::invalid(format!("one request may name {MOST_TAGS} tags at most")));
        }
        if !checked.contains(&tag) {
            checked.push(tag);
        }
    }
    Ok(checked)
}

pub(crate) fn is_word(text: &str) -> bool {
    text.len() <= MOST_CHARS
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

/// E2B's names start with their team's.
pub fn team_name(team: &Team, name: &str) -> String {
    format!("{team}/{name}")
}

/// The name with its team, if the template has a name.
pub fn qualified_name(build: &Build) -> Option<String> {
    build.name.as_deref().map(|name| team_name(&build.team, name))
}

/// Gives `TEAM/NAME:TAG` for the build, or `ID:TAG` if its template has no name.
pub fn full_name(build: &Build) -> String {
    format!("{}:{}", qualified_name(build).unwrap_or_else(|| build.template.to_string()), build.tag)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_have_a_team_a_tag_and_capitals() {
        let parsed = TemplateRef::checked("default/My-App:V1.2").unwrap();
        assert_eq!((parsed.template.as_str(), parsed.tag()), ("my-app", "v1.2"));
    }

    #[test]
    fn what_is_not_a_name_is_refused() {
        for text in ["", "a/b/c", "-rf", "a:", ":b", "a:b:c", "a b", "é", &"a".repeat(129)] {
            assert!(TemplateRef::checked(text).is_err(), "{text}");
        }
    }
}
