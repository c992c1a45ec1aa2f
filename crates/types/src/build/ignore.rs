//! Decides which files a `.dockerignore` file, or an option of `COPY`, leaves out.

use serde::{Deserialize, Serialize};

use super::{glob, join};

/// What `COPY --parents` and `--exclude` take of a source. The patterns start at that source.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    pub only: Option<String>,
    pub exclude: Vec<String>,
}

impl Filter {
    pub fn rules(&self) -> Ignore {
        let only = self.only.iter().flat_map(|only| ["*".to_owned(), format!("!{only}")]);
        Ignore::of(only.chain(self.exclude.iter().cloned()))
    }

    /// The path that the source must have. A pattern may match nothing.
    pub fn required(&self) -> Option<&str> {
        self.only.as_deref().filter(|only| !glob::is_pattern(only))
    }
}

#[derive(Debug, Default)]
pub struct Ignore(Vec<Rule>);

#[derive(Debug)]
struct Rule {
    parts: Vec<String>,
    is_exception: bool,
}

impl Ignore {
    pub fn of(patterns: impl Iterator<Item = impl AsRef<str>>) -> Self {
        let rule = |line: &str| {
            let (is_exception, pattern) =
                line.strip_prefix('!').map_or((false, line), |rest| (true, rest.trim()));
            let mut parts = Vec::new();
            for part in join("/", pattern).split('/').filter(|part| !part.is_empty()) {
                // `**.log` reaches into directories too.
                if part.starts_with("**") && part != "**" {
                    parts.push("**".to_owned());
                }
                parts.push(part.to_owned());
            }
            (!parts.is_empty()).then_some(Rule { parts, is_exception })
        };
        Self(patterns.filter_map(|pattern| rule(pattern.as_ref().trim())).collect())
    }

    /// `path` is from the context's root. The last rule that matches it, or a parent, decides.
    pub fn excludes(&self, path: &str) -> bool {
        self.0.iter().rfind(|rule| rule.follow(path).0).is_some_and(|rule| !rule.is_exception)
    }

    /// Whether an exception could bring back something inside this directory.
    pub fn may_include_under(&self, directory: &str) -> bool {
        self.0.iter().any(|rule| rule.is_exception && rule.follow(directory).1)
    }
}

impl Rule {
    /// Whether it matches `path` or a parent, and whether it could match something deeper.
    fn follow(&self, path: &str) -> (bool, bool) {
        let count = self.parts.len();
        // Which numbers of parts can have been used up by the names so far.
        let mut reached = vec![false; count + 1];
        reached[0] = true;
        for name in path.split('/') {
            let mut next = vec![false; count + 1];
            for (at, part) in self.parts.iter().enumerate() {
                if reached[at] && part == "**" {
                    (next[at], next[at + 1]) = (true, true);
                    reached[at + 1] = true;
                } else if reached[at] && glob::matches(part, name) {
                    next[at + 1] = true;
                }
            }
            if next[count] {
                return (true, true);
            }
            reached = next;
        }
        (false, reached.contains(&true))
    }
}
