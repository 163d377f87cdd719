//! Named lists of rules for package registries and git hosts.

use super::rule::LOOKUPS;
use crate::limits::Invalid;

/// Each one's rules have spaces between them.
pub const PRESETS: [(&str, &str); 14] = [
    ("alpine", "dl-cdn.alpinelinux.org:80 dl-cdn.alpinelinux.org:443"),
    ("bitbucket", "bitbucket.org:22 bitbucket.org:443 api.bitbucket.org:443"),
    ("conda", "conda.anaconda.org:443 repo.anaconda.com:443"),
    ("crates", "crates.io:443 index.crates.io:443 static.crates.io:443 static.rust-lang.org:443"),
    (
        "debian",
        "deb.debian.org:80 deb.debian.org:443 security.debian.org:80 security.debian.org:443",
    ),
    (
        "github",
        "github.com:22 github.com:443 api.github.com:443 codeload.github.com:443 *.githubusercontent.com:443",
    ),
    ("gitlab", "gitlab.com:22 gitlab.com:443"),
    ("go", "proxy.golang.org:443 sum.golang.org:443"),
    ("huggingface", "huggingface.co:443 *.huggingface.co:443 *.hf.co:443"),
    ("maven", "repo.maven.apache.org:443 repo1.maven.org:443"),
    ("npm", "registry.npmjs.org:443 registry.yarnpkg.com:443"),
    ("pypi", "pypi.org:443 files.pythonhosted.org:443"),
    ("rubygems", "rubygems.org:443 index.rubygems.org:443"),
    (
        "ubuntu",
        "archive.ubuntu.com:80 archive.ubuntu.com:443 security.ubuntu.com:80 security.ubuntu.com:443",
    ),
];

/// Text that names no preset stands for itself.
pub fn expand(text: &str) -> Result<Vec<&str>, Invalid> {
    let name = text.strip_prefix('@').filter(|_| !text.starts_with(LOOKUPS));
    let preset = PRESETS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name.unwrap_or(text)));
    match (name, preset) {
        (Some(_), Some((_, rules))) => Ok(rules.split(' ').collect()),
        (Some(_), None) => {
            let known = PRESETS.map(|(name, _)| name).join(", @");
            Err(Invalid(format!("there is no preset {text:.64?}; there are @{known}")))
        }
        (None, Some((name, _))) => Err(Invalid(format!(
            "write @{name} for the preset, or {name}:PORT for a host of that name"
        ))),
        (None, None) => Ok(vec![text]),
    }
}
