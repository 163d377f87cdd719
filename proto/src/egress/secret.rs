//! The rules that say which requests get a secret.

use tonic::codegen::http::{HeaderName, HeaderValue, Method};

use super::{Rule, canonical};
use crate::id::SecretName;
use crate::limits::{Invalid, MAX_NAME_BYTES, MAX_SECRET_BYTES, require};
use crate::types::Secret;

/// Of hosts, of methods and of paths.
const MAX_EACH: usize = 32;
/// These steer or frame the request.
const RESERVED_HEADERS: [&str; 7] = [
    "accept-encoding",
    "connection",
    "content-length",
    "host",
    "te",
    "transfer-encoding",
    "upgrade",
];

impl Secret {
    /// Checks it and its value, which no error repeats.
    pub fn resolved(mut self, value: &[u8]) -> Result<Self, Invalid> {
        self.name.parse::<SecretName>()?;
        self.check_value(value)?;
        self.hosts = canonical(&self.hosts)?;
        let are_names =
            self.hosts.iter().all(|host| host.parse().is_ok_and(|rule: Rule| rule.is_by_name()));
        require(!self.hosts.is_empty() && are_names, || {
            "a secret needs hosts, each a name or *.NAME".into()
        })?;
        require(
            [&self.hosts, &self.methods, &self.paths].iter().all(|list| list.len() <= MAX_EACH),
            || format!("a secret has at most {MAX_EACH} hosts, and as many methods and paths"),
        )?;
        self.header.make_ascii_lowercase();
        let is_header =
            self.header.parse::<HeaderName>().is_ok() && !RESERVED_HEADERS.contains(&&*self.header);
        require(is_header, || format!("a secret can't go in the header {:.64?}", self.header))?;
        for text in [&self.header, &self.prefix]
            .into_iter()
            .chain(&self.basic_user)
            .chain(&self.methods)
            .chain(&self.paths)
        {
            require(text.len() <= MAX_NAME_BYTES && HeaderValue::from_str(text).is_ok(), || {
                format!("{text:.64?} must be one line of at most {MAX_NAME_BYTES} bytes")
            })?;
        }
        for method in &mut self.methods {
            method.make_ascii_uppercase();
            require(method.parse::<Method>().is_ok(), || format!("{method:?} is not a method"))?;
        }
        for path in &mut self.paths {
            let folder = path.strip_suffix("/*").unwrap_or(path).trim_end_matches('/');
            require(
                path.starts_with('/') && is_plain(folder) && !folder.contains(['*', '?', ' ']),
                || {
                    format!(
                        "{path:?} is not a path such as /v1/chat, which also stands for all below it"
                    )
                },
            )?;
            *path = format!("{folder}/");
        }
        Ok(self)
    }

    fn check_value(&self, value: &[u8]) -> Result<(), Invalid> {
        if self.identity {
            return require(value.is_empty(), || {
                "an identity token has no value of its own".into()
            });
        }
        require(!value.is_empty(), || "the secret's value is empty".into())?;
        require(value.len() <= MAX_SECRET_BYTES, || {
            format!("a secret's value has at most {MAX_SECRET_BYTES} bytes")
        })?;
        require(
            value.iter().all(|byte| (b' '..=b'~').contains(byte)) && value.trim_ascii() == value,
            || {
                "a secret goes in a header, so its value must be one line of ASCII, with no space at either end".into()
            },
        )
    }

    /// `path` has no query.
    pub fn applies_to(&self, method: &str, path: &str) -> bool {
        let is_below = |folder: &String| format!("{path}/").starts_with(folder);
        // TRACE asks the server for an echo.
        !method.eq_ignore_ascii_case("TRACE")
            && (self.methods.is_empty() || self.methods.iter().any(|allowed| allowed == method))
            && (self.paths.is_empty() || is_plain(path) && self.paths.iter().any(is_below))
    }
}

/// Whether no server could take the path for one further up.
fn is_plain(path: &str) -> bool {
    let path = path.to_ascii_lowercase();
    // A server that decodes twice reads `%%32e` as a dot.
    let is_escape = |rest: &str| {
        rest.get(..2).is_some_and(|pair| pair.bytes().all(|it| it.is_ascii_hexdigit()))
    };
    path.is_ascii()
        && path.split('%').skip(1).all(is_escape)
        && !["..", "\\", "#", "%2e", "%25", "%5c", "%00", "%c0"]
            .iter()
            .any(|trick| path.contains(trick))
}
