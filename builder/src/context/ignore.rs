//! `.dockerignore`. A rule covers what it matches and all below that, and the last one wins.

use anyhow::{Context, Result, ensure};
use regex::Regex;

use super::glob;
use crate::recipe::absolute;

#[derive(Default)]
pub struct Ignore(Vec<Rule>);

struct Rule {
    regex: Regex,
    /// The part before any wildcard.
    prefix: String,
    is_exception: bool,
}

/// Which rules cover a path.
#[derive(Clone, Default)]
pub struct Verdict(Option<usize>);

impl Ignore {
    pub fn parse(text: &str) -> Result<Self> {
        let mut rules = Vec::new();
        for (number, line) in (1..).zip(text.lines()) {
            if line.starts_with('#') || line.trim().is_empty() {
                continue;
            }
            rules.push(Rule::parse(line.trim()).with_context(|| format!("line {number}"))?);
        }
        Ok(Self(rules))
    }

    /// `path` is relative, and `above` is the verdict on its folder.
    pub fn judge(&self, path: &str, above: &Verdict) -> Verdict {
        let mut later = above.0.map_or(0, |rule| rule + 1)..self.0.len();
        Verdict(later.rfind(|&rule| self.0[rule].regex.is_match(path)).or(above.0))
    }

    pub fn hides(&self, verdict: &Verdict) -> bool {
        verdict.0.is_some_and(|rule| !self.0[rule].is_exception)
    }

    /// Whether a hidden folder is worth looking into.
    pub fn may_spare_below(&self, folder: &str, verdict: &Verdict) -> bool {
        let folder = format!("{folder}/");
        let mut exceptions =
            self.0[verdict.0.unwrap_or(0)..].iter().filter(|rule| rule.is_exception);
        exceptions
            .any(|Rule { prefix, .. }| prefix.starts_with(&folder) || folder.starts_with(prefix))
    }
}

impl Rule {
    fn parse(line: &str) -> Result<Self> {
        let exception = line.strip_prefix('!').map(str::trim);
        ensure!(exception != Some(""), "a ! needs a pattern");
        let pattern = exception.unwrap_or(line);
        let cleaned = absolute("/", pattern);
        // What lies outside the context matches nothing in it.
        let cleaned = if pattern.starts_with("../") { pattern } else { &cleaned[1..] };
        Ok(Self {
            regex: glob::compile(cleaned, true)?,
            prefix: cleaned.split(glob::WILDCARDS).next().unwrap_or_default().into(),
            is_exception: exception.is_some(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hides(rules: &str, path: &str) -> bool {
        let ignore = Ignore::parse(rules).unwrap();
        let ends = path.match_indices('/').map(|(at, _)| at).chain([path.len()]);
        ignore
            .hides(&ends.fold(Verdict::default(), |above, end| ignore.judge(&path[..end], &above)))
    }

    #[test]
    fn rules_mean_what_they_do_to_docker() {
        for (rules, hidden, kept) in [
            ("*.log", "a.log", "sub/a.log"),
            ("**/*.log", "a.log", "a.logs"),
            ("**/*.log", "a/b/c.log", "a/log"),
            ("*/temp*", "a/temp.txt", "a/b/temp.txt"),
            ("a/**/z", "a/z/file", "a/bz"),
            ("a/**", "a/b", "a"),
            ("/build/", "build/x/y", "src/build"),
            ("./a/../b", "b", "a"),
            ("temp?", "temp1", "temp"),
            ("[a-c]+(x)", "b+(x)", "bx"),
            (r"\#a", "#a", "a"),
            ("#a\n  b  \r\n", "b", "#a"),
            ("../a\nb", "b", "a"),
            ("*.md\n!README*.md\nREADME-secret.md", "README-secret.md", "README-a.md"),
            ("*\n! src\nsrc/*.o", "src/a.o", "src/deep/a.o"),
            ("!a/keep\na", "a/keep", "b"),
        ] {
            assert!(hides(rules, hidden) && !hides(rules, kept), "{rules}");
        }
    }

    #[test]
    fn a_bad_rule_is_refused_with_its_line() {
        for rules in ["a\n!", "a\n[b", "\nb\\"] {
            assert_eq!(Ignore::parse(rules).err().unwrap().to_string(), "line 2", "{rules}");
        }
    }

    #[test]
    fn mangled_rules_never_spare_a_file_in_a_folder_that_is_not_looked_into() {
        mayfly_fuzz::fuzz(300, &["a\n!a/b/k*", "*\n!**/[j-l]eep", "a/?\n!/a/./b/keep"], |rules| {
            let Ok(ignore) = Ignore::parse(&String::from_utf8_lossy(rules)) else { return };
            let (mut verdict, mut is_skipped) = (Verdict::default(), false);
            for folder in ["a", "a/b"] {
                verdict = ignore.judge(folder, &verdict);
                is_skipped |= ignore.hides(&verdict) && !ignore.may_spare_below(folder, &verdict);
            }
            assert!(!is_skipped || ignore.hides(&ignore.judge("a/b/keep", &verdict)));
        });
    }
}
