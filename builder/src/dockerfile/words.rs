//! Quotes and variables, as Docker reads them outside a shell.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use anyhow::{Context, Result, bail, ensure};
use mayfly_proto::limits::MAX_COMMAND_BYTES;
use regex::{NoExpand, Regex};

const MAX_DEPTH: usize = 32;

pub type Variables = BTreeMap<String, String>;

/// Splits at spaces that are not quoted or escaped, and changes nothing else.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut is_escaped) = (None, false);
    let is_gap = |next: char| {
        if std::mem::take(&mut is_escaped) {
            return false;
        }
        match (quote, next) {
            (Some(open), _) if next == open => quote = None,
            (None | Some('"'), _) if next == escape => is_escaped = true,
            (None, '"' | '\'') => quote = Some(next),
            (None, _) => return next.is_ascii_whitespace(),
            _ => {}
        }
        false
    };
    text.split(is_gap).filter(|word| !word.is_empty()).collect()
}

#[derive(Clone, Copy)]
pub struct Expander<'a> {
    pub variables: &'a Variables,
    pub escape: char,
    /// As in a heredoc.
    pub keeps_quotes: bool,
}

type Text<'a> = Peekable<Chars<'a>>;

impl Expander<'_> {
    pub fn expand(&self, text: &str) -> Result<String> {
        Ok(self.until(&mut text.chars().peekable(), &[], false, 0)?.0)
    }

    /// Also returns which of `stops` it ended at. A pattern keeps its escapes.
    fn until(
        &self,
        text: &mut Text,
        stops: &[char],
        is_pattern: bool,
        depth: usize,
    ) -> Result<(String, Option<char>)> {
        ensure!(depth < MAX_DEPTH, "variables are nested too deeply");
        let (mut word, mut in_quotes) = (String::new(), false);
        while let Some(next) = text.next() {
            match next {
                '$' => word += &self.variable(text, depth + 1)?,
                '"' if !self.keeps_quotes => in_quotes = !in_quotes,
                _ if in_quotes && next == self.escape => {
                    word.push(
                        text.next_if(|after| ['"', '$', next].contains(after)).unwrap_or(next),
                    );
                }
                _ if in_quotes => word.push(next),
                _ if stops.contains(&next) => return Ok((word, Some(next))),
                '\'' if !self.keeps_quotes => loop {
                    match text.next().context("a ' is not closed")? {
                        '\'' => break,
                        quoted => word.push(quoted),
                    }
                },
                _ if next == self.escape => {
                    word.extend(is_pattern.then_some('\\').into_iter().chain(text.next()))
                }
                _ => word.push(next),
            }
            ensure!(word.len() <= MAX_COMMAND_BYTES, "it expands past {MAX_COMMAND_BYTES} bytes");
        }
        ensure!(!in_quotes, "a \" is not closed");
        ensure!(stops.is_empty(), "a ${{ is not closed");
        Ok((word, None))
    }

    /// What follows a `$`.
    fn variable(&self, text: &mut Text, depth: usize) -> Result<String> {
        let is_braced = text.next_if_eq(&'{').is_some();
        let name = name(text);
        let found = self.variables.get(&name).map(String::as_str);
        let value = found.unwrap_or_default();
        if !is_braced {
            return Ok(if name.is_empty() { "$" } else { value }.into());
        }
        ensure!(!name.is_empty(), "a ${{ has no name after it");
        let has_colon = text.next_if_eq(&':').is_some();
        let is_set = found.is_some_and(|value| !has_colon || !value.is_empty());
        let rest = |text: &mut Text, is_pattern| {
            anyhow::Ok(self.until(text, &['}'], is_pattern, depth)?.0)
        };
        Ok(match text.next().context("a ${ is not closed")? {
            '}' if !has_colon => value.into(),
            '-' => Some(rest(text, false)?).filter(|_| !is_set).unwrap_or_else(|| value.into()),
            '+' => Some(rest(text, false)?).filter(|_| is_set).unwrap_or_default(),
            '?' => {
                let message = Some(rest(text, false)?).filter(|message| !message.is_empty());
                ensure!(is_set, "{name}: {}", message.as_deref().unwrap_or("it has no value"));
                value.into()
            }
            side @ ('#' | '%') if !has_colon => {
                let is_greedy = text.next_if_eq(&side).is_some();
                let pattern = wildcards(&rest(text, true)?, is_greedy);
                let kept = if is_greedy { "(.*?)" } else { "(.*)" };
                let whole =
                    if side == '#' { format!("{pattern}(.*)") } else { format!("{kept}{pattern}") };
                Regex::new(&format!("(?s)^{whole}$"))?.replace(value, "$1").into()
            }
            '/' if !has_colon => {
                let limit = usize::from(text.next_if_eq(&'/').is_none());
                let (pattern, stop) = self.until(text, &['/', '}'], true, depth)?;
                let new = if stop == Some('/') { rest(text, false)? } else { String::new() };
                let regex = Regex::new(&format!("(?s){}", wildcards(&pattern, true)))?;
                let most = regex.find_iter(value).count().saturating_mul(new.len());
                ensure!(most <= MAX_COMMAND_BYTES, "it expands past {MAX_COMMAND_BYTES} bytes");
                regex.replacen(value, limit, NoExpand(&new)).into()
            }
            other => bail!("${{{name}}} can't take the modifier {other}"),
        })
    }
}

fn name(text: &mut Text) -> String {
    if let Some(special) = text.next_if(|next| "@*#?-$!".contains(*next)) {
        return special.into();
    }
    let is_number = text.peek().is_some_and(char::is_ascii_digit);
    let belongs = |next: &char| {
        if is_number { next.is_ascii_digit() } else { next.is_alphanumeric() || *next == '_' }
    };
    std::iter::from_fn(|| text.next_if(belongs)).collect()
}

/// A shell's pattern, as a regular expression.
fn wildcards(pattern: &str, is_greedy: bool) -> String {
    let (mut chars, mut regex) = (pattern.chars(), String::new());
    while let Some(next) = chars.next() {
        match next {
            '*' => regex += if is_greedy { ".*" } else { ".*?" },
            '?' => regex += ".",
            '\\' => regex += &regex::escape(&String::from_iter(chars.next())),
            other => regex += &regex::escape(&other.to_string()),
        }
    }
    regex
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand(text: &str) -> Result<String> {
        let variables = [("A", "one two"), ("EMPTY", ""), ("P", "a/b.tar.gz"), ("Q", "'$A'")];
        let variables = &variables.map(|(name, value)| (name.into(), value.into())).into();
        Expander { variables, escape: '\\', keeps_quotes: false }.expand(text)
    }

    #[test]
    fn variables_and_quotes_read_as_in_docker() {
        for (text, expected) in [
            ("$A-${A}x$Ax$NONE", "one two-one twox"),
            (r#"'$A' "$A" \$A "\$A \n \"" a\ b"#, r#"$A one two $A $A \n " a b"#),
            (r#""it's" 'a"\'"#, r#"it's a"\"#),
            ("$Q 5$ $1x", "'$A' 5$ x"),
            ("${EMPTY:-d}|${EMPTY-d}|${NONE-${A}}|${A:-d}", "d||one two|one two"),
            ("${EMPTY:+d}|${EMPTY+d}|${NONE+d}|${A:+'}'}", "|d||}"),
            (
                "${EMPTY?}${P#*.} ${P##*.} ${P%.*} ${P%%.*} ${P#x}",
                "tar.gz gz a/b.tar a/b a/b.tar.gz",
            ),
            (r"${P/./$} ${P//./-} ${P/\//_} ${P//a}", "a/b$tar.gz a/b-tar-gz a_b.tar.gz /b.tr.gz"),
        ] {
            assert_eq!(expand(text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn what_is_malformed_is_refused() {
        let deep = "${N:-".repeat(10_000);
        for text in ["'a", "\"a", "${A", "${A:-b", "${}", "${A:1}", "${A^^}", "${EMPTY:?}", &deep] {
            assert!(expand(text).is_err(), "{text}");
        }
        assert_eq!(expand("${NONE?give it}").unwrap_err().to_string(), "NONE: give it");
    }

    #[test]
    fn words_end_only_at_bare_spaces() {
        assert_eq!(
            split(r#" a="b \" c"  d\ e 'f \' g"#, '\\'),
            [r#"a="b \" c""#, r"d\ e", r"'f \'", "g"]
        );
    }
}
