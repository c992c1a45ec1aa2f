//! From a file's bytes to whole instructions: encodings, directives, comments, continued lines and
//! here-documents.

use aenv_types::build::Ignore;

use crate::{Error, Result, words};

const MOST_BYTES: usize = 1 << 20;

/// Takes UTF-8, and UTF-16 with a byte-order mark. Comments may be in any encoding.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let is_spoilt = |line: &str| {
        line.contains(char::REPLACEMENT_CHARACTER) && !line.trim_start().starts_with('#')
    };
    match text.lines().position(is_spoilt).filter(|_| is_malformed) {
        Some(index) => Err(Error::new("it is not UTF-8").hint("save it as UTF-8").at(index + 1)),
        None => Ok(text.into_owned()),
    }
}

pub fn read_ignore_file(text: &str) -> Ignore {
    Ignore::of(physical(text).filter(|line| !line.starts_with('#')))
}

/// The lines of a text without its byte-order mark, whichever system ended them.
pub fn physical(text: &str) -> impl Iterator<Item = &str> {
    let text = text.trim_start_matches('\u{feff}');
    let end = if text.contains('\n') { '\n' } else { '\r' };
    text.split_terminator(end).map(|line| line.trim_end_matches('\r'))
}

#[derive(Debug)]
pub struct Line {
    pub number: usize,
    /// The instruction's first word, in upper case.
    pub keyword: String,
    pub arguments: String,
    pub heredocs: Vec<Heredoc>,
}

#[derive(Clone, Debug)]
pub struct Heredoc {
    pub name: String,
    pub body: String,
    /// Whether it was opened with `<<-`, so that `body` lacks the tabs that began its lines.
    strips_tabs: bool,
    /// Whether variables in the body are expanded, which they are unless the name was quoted.
    pub expands: bool,
}

impl Line {
    /// The arguments with their here-documents, as they were written.
    pub fn whole_arguments(&self) -> String {
        let add = |text, it: &Heredoc| format!("{text}\n{}{}", it.body, it.name);
        self.heredocs.iter().fold(self.arguments.clone(), add)
    }
}

/// Splits a Dockerfile into its instructions, and returns them after its escape character.
pub fn read(text: &str) -> Result<(char, Vec<Line>)> {
    if text.len() > MOST_BYTES {
        return Err(Error::new(format!("it is over {MOST_BYTES} bytes")));
    }
    if let Some(index) = physical(text).position(|line| line.contains('\0')) {
        return Err(Error::new("it holds a NUL byte").hint("save it as UTF-8").at(index + 1));
    }
    let escape = escape_directive(text)?;
    let is_code = |(_, line): &(usize, &str)| line.trim_start().starts_with(|c| c != '#');
    let (mut source, mut lines) = ((1..).zip(physical(text)), Vec::new());
    while let Some((number, mut part)) = source.find(is_code) {
        let mut whole = String::new();
        while let Some(start) = continued(part, escape) {
            whole.push_str(start);
            part = source.find(is_code).map_or("", |(_, line)| line);
        }
        whole.push_str(part);
        let whole = whole.trim();
        let (keyword, arguments) = whole.split_once(char::is_whitespace).unwrap_or((whole, ""));
        let (keyword, arguments) = (keyword.to_uppercase(), arguments.trim_start().to_owned());
        let mut heredocs = Vec::new();
        let trigger = words::first(&arguments, escape).filter(|_| keyword == "ONBUILD");
        let (verb, rest) = trigger.unwrap_or((&keyword, &arguments));
        if ["RUN", "COPY", "ADD"].contains(&verb.to_uppercase().as_str()) {
            for heredoc in openings(rest) {
                let rest = source.by_ref().map(|(_, line)| line);
                heredocs.push(fill(heredoc, rest).map_err(|error| error.at(number))?);
            }
        }
        lines.push(Line { number, keyword, arguments, heredocs });
    }
    Ok((escape, lines))
}

/// Directives end at the first line that is not one.
fn escape_directive(text: &str) -> Result<char> {
    for (number, line) in (1..).zip(physical(text)) {
        let directive = line.trim_start().strip_prefix('#').and_then(|line| line.split_once('='));
        let Some((name, value)) = directive else { break };
        match (name.trim().to_lowercase().as_str(), value.trim()) {
            ("escape", "`") => return Ok('`'),
            ("escape", "\\") | ("syntax" | "check", _) => {}
            ("escape", _) => return Err(Error::new("the escape must be \\ or `").at(number)),
            _ => break,
        }
    }
    Ok('\\')
}

fn continued(line: &str, escape: char) -> Option<&str> {
    line.trim_end().strip_suffix(escape).filter(|start| !start.ends_with(escape))
}

/// Finds the here-documents that an instruction opens with `<<NAME`. Their bodies are still empty.
fn openings(arguments: &str) -> Vec<Heredoc> {
    if words::json_list(words::flags(arguments, '\\').1).is_some() {
        return Vec::new();
    }
    let (mut found, mut in_arithmetic) = (Vec::new(), false);
    let mut words = words::split(arguments, '\\').into_iter();
    while let Some(word) = words.next() {
        // There, `<<` is a shift.
        in_arithmetic = (in_arithmetic || word.contains("((")) && !word.contains("))");
        let opening = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<");
        let Some(name) = opening.filter(|_| !in_arithmetic) else { continue };
        let (strips_tabs, name) = name.strip_prefix('-').map_or((false, name), |it| (true, it));
        let written = if name.is_empty() { words.next().unwrap_or_default() } else { name };
        let written = written.split(['<', '>', '|', ';', '&', ')']).next().unwrap_or_default();
        let name = written.replace(['"', '\'', '\\'], "");
        if !name.is_empty() {
            let expands = name == written;
            found.push(Heredoc { name, body: String::new(), strips_tabs, expands });
        }
    }
    found
}

fn fill<'a>(mut heredoc: Heredoc, lines: impl Iterator<Item = &'a str>) -> Result<Heredoc> {
    for line in lines {
        let line = if heredoc.strips_tabs { line.trim_start_matches('\t') } else { line };
        if line.trim_end() == heredoc.name {
            return Ok(heredoc);
        }
        heredoc.body.extend([line, "\n"]);
    }
    let name = heredoc.name;
    Err(Error::new(format!("the here-document `{name}` never ends"))
        .hint(format!("end it with a line that holds `{name}` alone")))
}
