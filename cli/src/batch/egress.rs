//! A line's egress keys, laid over the flags.

use anyhow::Result;
use mayfly_proto::types::Egress;
use serde::Deserialize;

use crate::egress::check_has_effect;

/// A list or, as the flag takes it, one string with commas.
#[derive(Deserialize)]
#[serde(untagged, expecting = r#"it must be a string or a list of strings, such as ["a", "b"]"#)]
pub enum Words {
    One(String),
    Many(Vec<String>),
}

impl Words {
    pub fn split(self) -> Vec<String> {
        let texts = match self {
            Self::One(text) => vec![text],
            Self::Many(texts) => texts,
        };
        let words = texts.iter().flat_map(|text| text.split(',')).map(str::trim);
        words.filter(|word| !word.is_empty()).map(Into::into).collect()
    }
}

pub struct Keys {
    pub allow: Option<Vec<String>>,
    pub secrets: Option<Vec<String>>,
    pub bandwidth: Option<u64>,
    pub max_egress: Option<u64>,
    pub max_connections: Option<u64>,
    pub max_lookups: Option<u64>,
    pub repeatable: Option<bool>,
}

impl Keys {
    pub fn over(self, flags: &Egress) -> Result<Option<Egress>> {
        let says_none = self.allow.as_ref().is_some_and(Vec::is_empty);
        let allow = self.allow.unwrap_or_else(|| flags.allow.clone());
        // The flags' secrets and limits are meant for the lines that reach something.
        let flags = if allow.is_empty() { &Egress::default() } else { flags };
        let egress = Egress {
            allow,
            secrets: self.secrets.unwrap_or_else(|| flags.secrets.clone()),
            bytes_per_second: self.bandwidth.unwrap_or(flags.bytes_per_second),
            max_bytes: self.max_egress.unwrap_or(flags.max_bytes),
            max_connections: self.max_connections.unwrap_or(flags.max_connections),
            max_lookups: self.max_lookups.unwrap_or(flags.max_lookups),
            repeatable: self.repeatable.unwrap_or(flags.repeatable),
        };
        if says_none && egress.secrets.is_empty() {
            return Ok(None);
        }
        check_has_effect(&egress, "the key `allow`")?;
        Ok((!egress.allow.is_empty()).then_some(egress))
    }
}
