//! Names that are safe in a path, a host name, a log line and a terminal.

use std::fmt;
use std::str::FromStr;

use rand::RngExt;

use crate::limits::Invalid;

const MAX_LEN: usize = 63;

/// Lowercase letters and digits that nobody can guess, at five bits each.
pub fn random_text(len: usize) -> String {
    const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
    let mut rng = rand::rng();
    (0..len).map(|_| char::from(ALPHABET[rng.random_range(..ALPHABET.len())])).collect()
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
