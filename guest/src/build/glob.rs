//! Patterns as Go's `filepath.Match` reads them, which is how a Dockerfile means them.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::names_in;

#[derive(PartialEq)]
enum Token {
    Star,
    Exact(char),
    Class { negated: bool, ranges: Vec<(char, char)> },
}

/// In order.
pub fn expand(pattern: &str) -> Result<Vec<PathBuf>> {
    let mut paths = vec![PathBuf::from("/")];
    for part in pattern.split('/').filter(|part| !part.is_empty()) {
        if !part.contains(['*', '?', '[', '\\']) {
            paths.iter_mut().for_each(|path| path.push(part));
            continue;
        }
        let tokens = parse(part).with_context(|| format!("{pattern} is not a valid pattern"))?;
        let found = paths.iter().map(|folder| matches_in(folder, &tokens));
        paths = found.collect::<Result<Vec<_>>>()?.concat();
    }
    paths.retain(|path| path.symlink_metadata().is_ok());
    Ok(paths)
}

fn matches_in(folder: &Path, tokens: &[Token]) -> Result<Vec<PathBuf>> {
    let names = match names_in(folder) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Vec::new()
        }
        names => names.with_context(|| format!("list {}", folder.display()))?,
    };
    let matching = names.iter().filter(|name| matches(tokens, &name.to_string_lossy()));
    Ok(matching.map(|name| folder.join(name)).collect())
}

fn parse(pattern: &str) -> Option<Vec<Token>> {
    let mut chars = pattern.chars().peekable();
    let mut tokens = Vec::new();
    while let Some(next) = chars.next() {
        tokens.push(match next {
            '*' => Token::Star,
            '?' => Token::Class { negated: true, ranges: Vec::new() },
            '\\' => Token::Exact(chars.next()?),
            '[' => {
                let negated = chars.next_if_eq(&'^').is_some();
                let mut ranges = Vec::new();
                while ranges.is_empty() || chars.next_if_eq(&']').is_none() {
                    let low = bound(&mut chars)?;
                    let is_range = chars.next_if_eq(&'-').is_some();
                    ranges.push((low, if is_range { bound(&mut chars)? } else { low }));
                }
                Token::Class { negated, ranges }
            }
            other => Token::Exact(other),
        });
    }
    Some(tokens)
}

fn bound(chars: &mut impl Iterator<Item = char>) -> Option<char> {
    match chars.next()? {
        '-' | ']' => None,
        '\\' => chars.next(),
        other => Some(other),
    }
}

fn matches(tokens: &[Token], name: &str) -> bool {
    let name: Vec<char> = name.chars().collect();
    // Whether the tokens so far match the first so many characters.
    let mut reached = vec![false; name.len() + 1];
    reached[0] = true;
    for token in tokens {
        if *token == Token::Star {
            reached.iter_mut().skip_while(|reached| !**reached).for_each(|reached| *reached = true);
            continue;
        }
        for (index, &next) in name.iter().enumerate().rev() {
            reached[index + 1] = reached[index]
                && match token {
                    Token::Class { negated, ranges } => {
                        ranges.iter().any(|&(low, high)| (low..=high).contains(&next)) != *negated
                    }
                    exact => *exact == Token::Exact(next),
                };
        }
        reached[0] = false;
    }
    reached[name.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_mean_what_they_do_in_go() {
        for (pattern, yes, no) in [
            ("*.txt", ".hidden.txt", "a.txt.bak"),
            ("a*b*c", "abxbc", "abcx"),
            ("?", "é", "ab"),
            ("[a-cx]1", "x1", "d1"),
            ("[^a-c]", "d", "b"),
            ("[!a]", "!", "b"),
            (r"\*[\]]", "*]", "a]"),
            ("arr[[]0].txt", "arr[0].txt", "arr0.txt"),
        ] {
            let tokens = parse(pattern).unwrap();
            assert!(matches(&tokens, yes) && !matches(&tokens, no), "{pattern}");
        }
        for pattern in ["[", "[]", "[a-]", "[a", "a\\"] {
            assert!(parse(pattern).is_none(), "{pattern}");
        }
    }
}
