//! Expands the quotes, escapes and variables in one word.

use std::iter::Peekable;
use std::str::Chars;

use aenv_types::build::glob;

const MOST_DEPTH: usize = 32;
/// Each `ENV A=$A$A` doubles a value.
const MOST_BYTES: usize = 2 << 20;
/// Matching a pattern at every place in a value takes the cube of its length.
const MOST_MATCHED_BYTES: usize = 1024;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExpandError {
    #[error("a `{0}` is missing")]
    Unclosed(char),
    #[error("`${{{0}` is not a substitution that a Dockerfile has")]
    Unknown(String),
    #[error("{name}: {message}")]
    Required { name: String, message: String },
    #[error("the expansion is too long or too deeply nested")]
    TooLarge,
}

type Result<T> = std::result::Result<T, ExpandError>;
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Clone, Copy, PartialEq)]
pub enum Syntax {
    /// A word of an instruction, with this escape character.
    Word(char),
    /// The body of a here-document, where quotes are text.
    Document,
    /// Nothing but variables is special.
    Bare,
}

/// Replaces `$NAME` and `${…}`, and leaves quotes and backslashes as they are.
pub fn expand_variables(text: &str, variables: Variables<'_>) -> Result<String> {
    expand(text, Syntax::Bare, variables)
}

pub fn expand(text: &str, syntax: Syntax, variables: Variables<'_>) -> Result<String> {
    let mut expander = Expander { chars: text.chars().peekable(), syntax, variables, depth: 0 };
    Ok(expander.until(&[], false)?.0)
}

struct Expander<'a> {
    chars: Peekable<Chars<'a>>,
    syntax: Syntax,
    variables: Variables<'a>,
    depth: usize,
}

impl Expander<'_> {
    /// The text up to one of `stops`, and that stop. A pattern keeps its escapes.
    fn until(&mut self, stops: &[char], is_pattern: bool) -> Result<(String, Option<char>)> {
        let (mut out, quoted) = (String::new(), stops == ['"']);
        while let Some(c) = self.chars.next() {
            match (c, self.syntax) {
                _ if stops.contains(&c) => return Ok((out, Some(c))),
                ('$', _) => out.push_str(&self.variable()?),
                ('"', Syntax::Word(_)) => out.push_str(&self.until(&['"'], false)?.0),
                ('\'', Syntax::Word(_)) if !quoted => {
                    out.extend(std::iter::from_fn(|| self.chars.next_if(|&c| c != '\'')));
                    self.chars.next().ok_or(ExpandError::Unclosed('\''))?;
                }
                (_, Syntax::Word(escape)) if c == escape && quoted => {
                    out.push(self.chars.next_if(|c| ['"', '$', escape].contains(c)).unwrap_or(c));
                }
                (_, Syntax::Word(escape)) if c == escape => {
                    out.extend(is_pattern.then_some('\\').into_iter().chain(self.chars.next()));
                }
                ('\\', Syntax::Document) => {
                    out.push(self.chars.next_if(|c| ['$', '\\'].contains(c)).unwrap_or(c));
                }
                _ => out.push(c),
            }
            if out.len() > MOST_BYTES {
                return Err(ExpandError::TooLarge);
            }
        }
        stops.last().map_or(Ok((out, None)), |stop| Err(ExpandError::Unclosed(*stop)))
    }

    fn name(&mut self) -> String {
        let numbered = self.chars.peek().is_some_and(char::is_ascii_digit);
        let fits = |c: &char| c.is_ascii_digit() || !numbered && (c.is_alphabetic() || *c == '_');
        std::iter::from_fn(|| self.chars.next_if(fits)).collect()
    }

    fn variable(&mut self) -> Result<String> {
        if self.chars.next_if_eq(&'{').is_none() {
            let name = self.name();
            let value = || (self.variables)(&name).unwrap_or_default();
            return Ok(if name.is_empty() { "$".into() } else { value() });
        }
        self.depth += 1;
        let value =
            if self.depth > MOST_DEPTH { Err(ExpandError::TooLarge) } else { self.braces() };
        self.depth -= 1;
        value
    }

    fn braces(&mut self) -> Result<String> {
        let name = self.name();
        let colon = self.chars.next_if_eq(&':').is_some();
        let operator = self.chars.next().ok_or(ExpandError::Unclosed('}'))?;
        let value = (self.variables)(&name).filter(|value| !(colon && value.is_empty()));
        let unknown =
            || ExpandError::Unknown(format!("{name}{}{operator}", if colon { ":" } else { "" }));
        match operator {
            _ if name.is_empty() => Err(unknown()),
            '-' | '+' | '?' => match (operator, value, self.until(&['}'], false)?.0) {
                ('-' | '?', Some(value), _) => Ok(value),
                ('-', None, word) | ('+', Some(_), word) => Ok(word),
                ('+', None, _) => Ok(String::new()),
                (.., word) if word.is_empty() => {
                    Err(ExpandError::Required { name, message: "it must have a value".into() })
                }
                (.., message) => Err(ExpandError::Required { name, message }),
            },
            '}' if !colon => Ok(value.unwrap_or_default()),
            '#' | '%' | '/' if !colon => self.edit(&value.unwrap_or_default(), operator),
            _ => Err(unknown()),
        }
    }

    fn edit(&mut self, value: &str, operator: char) -> Result<String> {
        let doubled = self.chars.next_if_eq(&operator).is_some();
        let stops: &[char] = if operator == '/' { &['/', '}'] } else { &['}'] };
        let (pattern, stop) = self.until(stops, true)?;
        if value.len().max(pattern.len()) > MOST_MATCHED_BYTES {
            return Err(ExpandError::TooLarge);
        }
        if operator == '/' {
            let with = if stop == Some('/') { self.until(&['}'], false)?.0 } else { String::new() };
            return Ok(replace(value, &pattern, &with, doubled));
        }
        let mut parts: Vec<_> = cuts(value).map(|at| value.split_at(at)).collect();
        if operator == '%' {
            parts = parts.into_iter().rev().map(|(kept, end)| (end, kept)).collect();
        }
        let mut fitting = parts.into_iter().filter(|(cut, _)| glob::matches(&pattern, cut));
        let chosen = if doubled { fitting.next_back() } else { fitting.next() };
        Ok(chosen.map_or(value, |(_, kept)| kept).to_owned())
    }
}

fn cuts(text: &str) -> impl DoubleEndedIterator<Item = usize> {
    (0..=text.len()).filter(|&at| text.is_char_boundary(at))
}

fn replace(mut rest: &str, pattern: &str, with: &str, every: bool) -> String {
    let mut out = String::new();
    while let Some(c) = rest.chars().next() {
        let longest = cuts(rest).rfind(|&end| end > 0 && glob::matches(pattern, &rest[..end]));
        let end = longest.unwrap_or(c.len_utf8());
        out.push_str(if longest.is_some() { with } else { &rest[..end] });
        rest = &rest[end..];
        if longest.is_some() && !every || out.len() > MOST_BYTES {
            break;
        }
    }
    out + rest
}
