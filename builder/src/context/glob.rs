//! Wildcards, as regular expressions, which can't be made to take long.

use anyhow::{Context, Result};
use regex::Regex;

pub const WILDCARDS: [char; 4] = ['*', '?', '[', '\\'];

/// Go's `filepath.Match`, for a whole path. With `deep`, `**` stands for any number of folders.
pub fn compile(pattern: &str, deep: bool) -> Result<Regex> {
    let regex =
        translate(pattern, deep).and_then(|regex| Regex::new(&format!("(?s)^{regex}$")).ok());
    regex.with_context(|| format!("{pattern:.200} is not a valid pattern"))
}

pub fn has_wildcards(pattern: &str) -> bool {
    pattern.contains(WILDCARDS)
}

fn translate(pattern: &str, deep: bool) -> Option<String> {
    let literal = |c: char| format!("\\x{{{:x}}}", u32::from(c));
    let (mut chars, mut regex) = (pattern.chars().peekable(), String::new());
    while let Some(next) = chars.next() {
        match next {
            '*' if deep && chars.next_if_eq(&'*').is_some() => {
                regex += if chars.next_if_eq(&'/').is_some() { "(.*/)?" } else { ".*" };
            }
            '*' => regex += "[^/]*",
            '?' => regex += "[^/]",
            '[' => {
                regex += if chars.next_if_eq(&'^').is_some() { "[^" } else { "[" };
                loop {
                    match chars.next()? {
                        ']' => break regex += "]",
                        '-' => regex += "-",
                        '\\' => regex += &literal(chars.next()?),
                        other => regex += &literal(other),
                    }
                }
            }
            '\\' => regex += &literal(chars.next()?),
            other => regex += &literal(other),
        }
    }
    Some(regex)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mangled_pattern_with_no_wildcard_matches_only_itself() {
        mayfly_fuzz::fuzz(500, &["a.b+(c|d)$", "^e{2}/f", r"**/[^a-c\]]?*"], |pattern| {
            let pattern = String::from_utf8_lossy(pattern);
            let regex = compile(&pattern, true);
            if !has_wildcards(&pattern) {
                let regex = regex.unwrap();
                assert!(regex.is_match(&pattern) && !regex.is_match(&format!("{pattern}\n")));
            }
        });
    }
}
