//! `--trust-apt`: looks for a package in the lists that the host's apt has verified.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Result, bail};

use super::program::Programs;

pub fn require(programs: &Programs, names: &[String], sum: &str) -> Result<()> {
    // One broken source must not block a patch. A list that fails its check is not kept.
    let update = ["apt-get", "-qq", "--error-on=any", "update"].map(OsStr::new);
    let refreshed = programs.run("apt-get update", 5, &update);
    for list in verified_lists(programs)? {
        let words = ["/usr/lib/apt/apt-helper", "cat-file", &list].map(OsStr::new);
        if programs.search(&words, |list| Ok(has(list, names, sum)?.then_some(())))?.is_some() {
            return Ok(());
        }
    }
    let aside = refreshed.err().map(|error| format!(", and {error:#}")).unwrap_or_default();
    bail!("no signed package list of apt's has it as {}{aside}", names[0])
}

fn verified_lists(programs: &Programs) -> Result<Vec<String>> {
    let format = "$(TRUSTED) $(METAKEY) $(FILENAME)";
    let words = ["apt-get", "indextargets", "--format", format, "Identifier: Packages"];
    let printed = programs
        .search(&words.map(OsStr::new), |lines| Ok(Some(std::io::read_to_string(lines)?)))?;
    let verified = |line: &str| {
        let (key, list) = line.strip_prefix("yes ")?.split_once(' ')?;
        is_signed(key, list).then(|| list.to_owned())
    };
    Ok(printed.unwrap_or_default().lines().filter_map(verified).collect())
}

/// apt also calls a source trusted if it is marked `trusted=yes`. But it keeps a release's signature
/// only if that is good. The files are named after their addresses, with `_` for each `/`.
fn is_signed(key: &str, list: &str) -> bool {
    let release = list.rsplitn(key.split('/').count() + 1, '_').last().unwrap_or_default();
    ["InRelease", "Release.gpg"].iter().any(|name| Path::new(&format!("{release}_{name}")).exists())
}

fn has(list: impl Read, names: &[String], sum: &str) -> Result<bool> {
    let (mut is_named, mut has_sum) = (false, false);
    for line in BufReader::new(list).split(b'\n') {
        let line = line?;
        if line.is_empty() {
            (is_named, has_sum) = (false, false);
        } else if let Some(name) = line.strip_prefix(b"Package:") {
            is_named = names.iter().any(|wanted| wanted.as_bytes() == name.trim_ascii());
        } else if let Some(listed) = line.strip_prefix(b"SHA256:") {
            has_sum = listed.trim_ascii().eq_ignore_ascii_case(sum.as_bytes());
        }
        if is_named && has_sum {
            return Ok(true);
        }
    }
    Ok(false)
}
