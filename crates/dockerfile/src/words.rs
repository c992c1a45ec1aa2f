//! Splitting an instruction into words, which keep their quotes until they are expanded.

/// The first word and what follows it. Quoted or escaped white space does not end a word.
pub fn first(text: &str, escape: char) -> Option<(&str, &str)> {
    let text = text.trim_start();
    let (mut quote, mut chars) = (None, text.char_indices());
    while let Some((at, c)) = chars.next() {
        match (quote, c) {
            (None, _) if c.is_whitespace() => return Some((&text[..at], text[at..].trim_start())),
            (None | Some('"'), _) if c == escape => drop(chars.next()),
            (None, '"' | '\'') => quote = Some(c),
            (Some(open), _) if c == open => quote = None,
            _ => {}
        }
    }
    (!text.is_empty()).then_some((text, ""))
}

pub fn split(mut text: &str, escape: char) -> Vec<&str> {
    let next = || {
        let (word, rest) = first(text, escape)?;
        text = rest;
        Some(word)
    };
    std::iter::from_fn(next).collect()
}

/// Parses a command's exec form. As in Docker, what is not valid JSON is the shell form.
pub fn json_list(text: &str) -> Option<Vec<String>> {
    serde_json::from_str(text).ok()
}

/// The `--name=value` words at the start, and the rest. A flag alone has the value `true`.
pub fn flags(mut text: &str, escape: char) -> (Vec<(&str, &str)>, &str) {
    let mut flags = Vec::new();
    while let Some((word, rest)) = first(text, escape)
        && let Some(flag) = word.strip_prefix("--")
    {
        text = rest;
        if flag.is_empty() {
            break;
        }
        flags.push(flag.split_once('=').unwrap_or((flag, "true")));
    }
    (flags, text)
}
