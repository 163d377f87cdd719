//! Names that are safe in a path, a host name, a log line and a terminal.

use std::fmt;
use std::str::FromStr;

use rand::RngExt;

use crate::limits::Invalid;

const MAX_LEN: usize = 63;

/// Lowercase letters and digits that nobody can guess, at five bits each.
pub fn random_text(len: usize) -> String {
    text_from(&rand::rng().random_iter().take(len).collect::<Vec<u8>>())
}

/// One letter or digit for five bits of each byte.
pub fn text_from(bytes: &[u8]) -> String {
    const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
    bytes.iter().map(|&byte| char::from(ALPHABET[usize::from(byte) % ALPHABET.len()])).collect()
}

macro_rules! name_type {
    ($(#[$doc:meta])* $name:ident, $what:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = Invalid;

            fn from_str(text: &str) -> Result<Self, Invalid> {
                check(text, $what).map(|()| Self(text.to_owned()))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(out)
            }
        }
    };
}

name_type!(
    /// A sandbox or a task.
    SandboxId,
    "a sandbox id"
);
name_type!(
    /// One command within a sandbox.
    CommandId,
    "a command id"
);
name_type!(
    /// A scheduler or a worker, as its certificate names it.
    NodeName,
    "a node name"
);

name_type!(
    /// Whose work it is, and whose quota it counts against.
    TenantName,
    "a tenant's name"
);

name_type!(
    /// One of a tenant's templates.
    TemplateName, "a template's name"
);
name_type!(
    /// One of a tenant's secrets.
    SecretName, "a secret's name"
);

/// What the fleet stores of an API key or a join token's secret, and what it names a blob by.
pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    blake3::hash(bytes.as_ref()).to_hex().to_string()
}

pub const STAMP_LEN: usize = 6;

/// It starts with the time, in units of about a second.
pub fn new_idempotency_key() -> String {
    let time = crate::unix_ms() >> 10;
    let digits: [u8; STAMP_LEN] =
        std::array::from_fn(|place| (time >> (5 * (STAMP_LEN - 1 - place))).to_le_bytes()[0]);
    format!("{}@{}", text_from(&digits), random_text(26))
}

/// The part of an idempotency key that its id starts with, if it has one.
pub fn stamp_of(idempotency_key: &str) -> Option<&str> {
    let is_stamp = |stamp: &&str| {
        stamp.len() == STAMP_LEN
            && stamp.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
    };
    idempotency_key.split_once('@').map(|(stamp, _)| stamp).filter(is_stamp)
}

pub fn new_api_key() -> String {
    format!("mf_{}", random_text(40))
}

/// A name for a key that can be shown, from its digest.
pub fn key_id(digest: &str) -> &str {
    digest.get(..12).unwrap_or(digest)
}

impl CommandId {
    /// The one command of a task.
    pub fn main() -> Self {
        Self("main".into())
    }

    pub fn random() -> Self {
        Self(random_text(20))
    }
}

fn check(text: &str, what: &str) -> Result<(), Invalid> {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    let inner_dashes = !text.starts_with('-') && !text.ends_with('-');
    if (1..=MAX_LEN).contains(&text.len()) && text.bytes().all(allowed) && inner_dashes {
        return Ok(());
    }
    let shown: String = text.chars().take(MAX_LEN + 1).collect();
    Err(Invalid(format!(
        "{shown:?} is not {what}: use 1 to {MAX_LEN} lowercase letters, digits and inner dashes"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_names_parse() {
        assert_eq!("worker-1".parse::<NodeName>().unwrap().as_str(), "worker-1");
        for bad in ["", "..", "a/b", "a.b", "A", "-a", "a\n", &"a".repeat(64)] {
            assert!(bad.parse::<SandboxId>().is_err(), "{bad:?}");
        }
    }
}
