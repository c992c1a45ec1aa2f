//! Patterns for one name, as Go's `filepath.Match` and so Docker have them.

pub fn is_pattern(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// `*`, `?`, `[a-z]`, `[^a-z]` and `\`. A `[` that is never closed stands for itself.
pub fn matches(pattern: &str, name: &str) -> bool {
    let (mut pattern, mut name) = (pattern, name);
    // Only the latest star ever needs to take more, which keeps this quadratic at worst.
    let mut star = None;
    loop {
        if let Some(rest) = pattern.strip_prefix('*') {
            (pattern, star) = (rest, Some((rest, name)));
            continue;
        }
        let Some((c, after)) = first(name) else { return pattern.is_empty() };
        if let Some(rest) = accept(pattern, c) {
            (pattern, name) = (rest, after);
            continue;
        }
        let Some((rest, Some((_, later)))) = star.map(|(rest, from)| (rest, first(from))) else {
            return false;
        };
        (pattern, name, star) = (rest, later, Some((rest, later)));
    }
}

fn first(text: &str) -> Option<(char, &str)> {
    let mut chars = text.chars();
    Some((chars.next()?, chars.as_str()))
}

fn literal(text: &str) -> Option<(char, &str)> {
    text.strip_prefix('\\').and_then(first).or_else(|| first(text))
}

/// The rest of the pattern, if its first element takes `c`.
fn accept(pattern: &str, c: char) -> Option<&str> {
    if let Some(rest) = pattern.strip_prefix('?') {
        return Some(rest);
    }
    let class = pattern.strip_prefix('[').and_then(|class| in_class(class, c));
    let (taken, rest) = class.or_else(|| literal(pattern).map(|(own, rest)| (own == c, rest)))?;
    taken.then_some(rest)
}

fn in_class(class: &str, c: char) -> Option<(bool, &str)> {
    let (negated, mut rest) = class.strip_prefix('^').map_or((false, class), |rest| (true, rest));
    let mut found = false;
    loop {
        let (low, after) = literal(rest)?;
        let range = after.strip_prefix('-').filter(|after| !after.starts_with(']'));
        let (high, after) = range.map_or(Some((low, after)), literal)?;
        found |= (low..=high).contains(&c);
        match after.strip_prefix(']') {
            Some(after) => return Some((found != negated, after)),
            None => rest = after,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_as_in_go() {
        let yes = [("*", ".a"), ("a*b*c", "abxbc"), ("?.t[a-y]t", "é.txt"), ("[^a]", "b")];
        let literal = [(r"a\*", "a*"), ("a[[]0]", "a[0]"), ("a[", "a["), ("", "")];
        let no = [("a*b", "abc"), ("?", ""), ("[^a]", "a"), (r"a\*", "ab"), ("", "a")];
        assert!(yes.iter().chain(&literal).all(|(pattern, name)| matches(pattern, name)));
        assert!(!no.iter().any(|(pattern, name)| matches(pattern, name)));
    }

    #[test]
    fn many_stars_take_no_time() {
        assert!(!matches(&("a*".repeat(100) + "b"), &"a".repeat(255)));
    }
}
