//! Names that are safe in a path, a host name, a log line and a terminal.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use rand::RngExt;

use crate::limits::Invalid;

const MAX_LEN: usize = 63;
/// Leaves room in a host name's label for a port, an id and a task's index.
const MAX_REGION_LEN: usize = 20;
/// The region of a fleet that was founded with no name. Its ids have no suffix.
pub const UNNAMED_REGION: &str = "home";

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
        name_type!($(#[$doc])* $name, $what, check);
    };
    ($(#[$doc:meta])* $name:ident, $what:literal, $check:ident) => {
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
                $check(text, $what).map(|()| Self(text.to_owned()))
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

name_type!(
    /// A whole fleet, among others. It starts with a letter, which tells it from a task's index.
    RegionName,
    "a region's name",
    check_region
);

/// The region that an id ends in. With none, it is the home's.
pub fn region_of(id: &str) -> Option<&str> {
    let mut after_dashes = id.match_indices('-').map(|(dash, _)| &id[dash + 1..]);
    after_dashes.find(|rest| rest.starts_with(|first: char| first.is_ascii_lowercase()))
}

/// `BATCH-INDEX`, with the batch's region moved to the end.
pub fn task_of_batch(batch: &str, index: u32) -> String {
    match batch.split_once('-') {
        Some((stem, region)) => format!("{stem}-{index}-{region}"),
        None => format!("{batch}-{index}"),
    }
}

/// The batch and the index, if the id is that of a batch's task.
pub fn batch_of_task(id: &str) -> Option<(Cow<'_, str>, u32)> {
    let (stem, rest) = id.split_once('-')?;
    match rest.split_once('-') {
        Some((index, region)) => {
            index.parse().ok().map(|index| (format!("{stem}-{region}").into(), index))
        }
        None => Some((stem.into(), rest.parse().ok()?)),
    }
}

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

fn check_region(text: &str, what: &str) -> Result<(), Invalid> {
    let starts_well = text.starts_with(|first: char| first.is_ascii_lowercase());
    if starts_well && text.len() <= MAX_REGION_LEN && check(text, what).is_ok() {
        return Ok(());
    }
    Err(Invalid(format!(
        "{text:.32?} is not {what}: use a lowercase letter, then letters, digits and inner dashes, \
         {MAX_REGION_LEN} at most"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_is_never_taken_for_an_index() {
        for (batch, task, region) in [
            ("b1", "b1-7", None),
            ("b1-eu", "b1-7-eu", Some("eu")),
            ("b1-us-east-1", "b1-7-us-east-1", Some("us-east-1")),
        ] {
            assert_eq!(task_of_batch(batch, 7), task);
            assert_eq!(batch_of_task(task), Some((batch.into(), 7)));
            assert_eq!(batch_of_task(batch), None);
            assert_eq!([batch, task].map(region_of), [region; 2]);
        }
        for bad in ["", "1a", "eu-", "EU", &"a".repeat(21)] {
            assert!(bad.parse::<RegionName>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn only_plain_names_parse() {
        assert_eq!("worker-1".parse::<NodeName>().unwrap().as_str(), "worker-1");
        for bad in ["", "..", "a/b", "a.b", "A", "-a", "a\n", &"a".repeat(64)] {
            assert!(bad.parse::<SandboxId>().is_err(), "{bad:?}");
        }
    }
}
