//! Decides which files of a build context a `.dockerignore` file leaves out.

use aenv_types::build::glob;

use crate::{join, lines};

#[derive(Debug, Default)]
pub struct Ignore(Vec<Rule>);

#[derive(Debug)]
struct Rule {
    parts: Vec<String>,
    is_exception: bool,
}

impl Ignore {
    pub fn parse(text: &str) -> Self {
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
        let lines = lines::physical(text).filter(|line| !line.starts_with('#'));
        Self(lines.map(str::trim).filter_map(rule).collect())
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
