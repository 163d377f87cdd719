//! The file of `--trust-digests`: what `sha256sum` prints, with comments.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::owner::require_roots_own;

pub struct List<'a> {
    path: &'a Path,
    text: String,
}

impl<'a> List<'a> {
    pub fn read(path: &'a Path) -> Result<Self> {
        require_roots_own(path)?;
        let name = path.display();
        let bytes = fs::read(path).with_context(|| format!("can't read {name}"))?;
        ensure!(!bytes.contains(&0), "{name} has NUL bytes, as UTF-16 does; save it as UTF-8");
        Ok(Self { path, text: String::from_utf8_lossy(&bytes).into() })
    }

    /// A line that can't be understood trusts nothing, and spoils no other.
    pub fn require(&self, sum: &str) -> Result<()> {
        let mut unclear = None;
        for (line, number) in self.text.lines().zip(1..) {
            // Files that were joined have a byte order mark each, and old ones end lines with CR.
            let entries = line.split('\r').map(|entry| entry.trim_start_matches('\u{feff}').trim());
            for entry in entries.filter(|entry| !entry.is_empty() && !entry.starts_with('#')) {
                match sum_in(entry) {
                    Some(listed) if listed.eq_ignore_ascii_case(sum) => return Ok(()),
                    Some(_) => {}
                    None => unclear = unclear.or(Some(number)),
                }
            }
        }
        let name = self.path.display();
        match unclear {
            Some(number) => {
                bail!("it is not in {name}, whose line {number} starts with no SHA-256")
            }
            None => bail!("it is not in {name}"),
        }
    }
}

/// A sum anywhere else is part of a name or a remark.
fn sum_in(entry: &str) -> Option<&str> {
    // `sha256sum` marks in this way a line whose name has escapes.
    let entry = entry.strip_prefix('\\').unwrap_or(entry);
    let is_tagged = ["SHA256 (", "SHA256(", "SHA2-256("].iter().any(|tag| entry.starts_with(tag));
    let rest = if is_tagged {
        let (_, rest) = entry.split(" #").next()?.rsplit_once('=')?;
        rest.trim_start()
    } else {
        entry.strip_prefix("sha256:").unwrap_or(entry)
    };
    let word = rest.split(|letter: char| letter.is_whitespace() || letter == '#').next()?;
    (word.len() == 64 && word.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(word)
}
