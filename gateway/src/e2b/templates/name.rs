//! E2B's names, tags and build ids. Each tag of a name is one Mayfly template.

use std::fmt;
use std::str::FromStr;

use mayfly_proto::id::{TemplateName, digest, random_text};
use mayfly_proto::limits::{DEFAULT_TEMPLATE, Invalid, MAX_NAME_BYTES, require};
use mayfly_proto::public::NamedTemplate;
use serde::{Deserialize, Serialize};

use crate::e2b::error::Error;

pub const DEFAULT_TAG: &str = "default";
const MAX_TAGS: usize = 32;

/// `NAME[:TAG]`, in lowercase.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Name {
    pub family: String,
    tag: Option<String>,
}

/// The Mayfly template that an E2B name stands for.
pub fn name_of(e2b_name: &str) -> Result<String, Error> {
    Ok(e2b_name.parse::<Name>()?.stored().to_string())
}

fn part(text: &str, what: &str) -> Result<String, Invalid> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte));
    require(is_plain && (1..=MAX_NAME_BYTES).contains(&text.len()), || {
        format!("{text:.140?} is not {what}: use 1 to {MAX_NAME_BYTES} letters, digits and `-_./`")
    })?;
    Ok(text.to_ascii_lowercase())
}

fn slug(text: &str) -> String {
    text.replace(|c: char| !c.is_ascii_alphanumeric(), "-")
}

impl FromStr for Name {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (family, tag) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let name = Self { family: part(family, "a template's name")?, tag: None };
        tag.map_or(Ok(name.clone()), |tag| name.with_tag(tag))
    }
}

impl Name {
    pub fn with_tag(&self, tag: &str) -> Result<Self, Invalid> {
        Ok(Self { family: self.family.clone(), tag: Some(part(tag, "a tag")?) })
    }

    /// Each may also be written as `NAME:TAG`.
    pub fn with_tags(&self, tags: &[String]) -> Result<Vec<Self>, Invalid> {
        require(tags.len() <= MAX_TAGS, || format!("a request has at most {MAX_TAGS} tags"))?;
        require(self.id() != DEFAULT_TEMPLATE, || {
            format!("`{DEFAULT_TEMPLATE}` is built into every worker; choose another name")
        })?;
        let tagged = |tag: &String| {
            let name = if tag.contains(':') { tag.parse()? } else { self.with_tag(tag)? };
            require(name.id() == self.id(), || format!("{name} is no tag of {}", self.family))?;
            self.with_tag(name.tag())
        };
        tags.iter().map(tagged).collect()
    }

    pub fn written_tag(&self) -> Option<&str> {
        self.tag.as_deref()
    }

    pub fn tag(&self) -> &str {
        self.written_tag().unwrap_or(DEFAULT_TAG)
    }

    /// E2B's `templateID`, which all tags share. It is its own id, so either may be used as a name.
    pub fn id(&self) -> String {
        if self.family.parse::<TemplateName>().is_ok() {
            return self.family.clone();
        }
        let id = format!("{:.46}-{:.16}", slug(&self.family), digest(&self.family));
        id.trim_start_matches('-').into()
    }

    /// What the stored names of all its tags start with.
    pub fn stem(&self) -> String {
        format!("{:.32}", self.id())
    }

    pub fn stored(&self) -> TemplateName {
        let name = match self.tag() {
            DEFAULT_TAG => self.id(),
            tag => {
                let hash = digest(format!("{}:{tag}", self.id()));
                format!("{}-{:.12}-{hash:.16}", self.stem(), slug(tag))
            }
        };
        name.parse().expect("it is made of what a name may hold")
    }

    /// For a template's `source`. Unlike a label, that is no part of its digest, so a rebuild that
    /// changes nothing keeps its snapshots.
    pub fn source(&self, build: &BuildId) -> String {
        format!("e2b {self} {build}")
    }

    /// One that E2B's API did not make has its own name, and a build id that follows its content.
    pub fn of(template: &NamedTemplate) -> (Self, BuildId) {
        let recorded = || {
            let (name, build) = template.source.strip_prefix("e2b ")?.split_once(' ')?;
            let name =
                name.parse().ok().filter(|name: &Self| name.stored().as_str() == template.name)?;
            Some((name, build.parse().ok()?))
        };
        recorded().unwrap_or_else(|| {
            (Self { family: template.name.clone(), tag: None }, BuildId::from(&template.digest))
        })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.family, self.tag())
    }
}

impl TryFrom<String> for Name {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.to_string()
    }
}

/// The SDKs parse it as a UUID.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct BuildId(String);

impl BuildId {
    pub fn random() -> Self {
        Self::from(&random_text(26))
    }

    fn from(seed: &str) -> Self {
        let hex = digest(seed);
        Self([0..8, 8..12, 12..16, 16..20, 20..32].map(|digits| &hex[digits]).join("-"))
    }
}

impl FromStr for BuildId {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        require(is_plain && text.len() == 36, || format!("{text:.64?} is not a build's id"))?;
        Ok(Self(text.into()))
    }
}

impl fmt::Display for BuildId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn stored(name: &str) -> String {
        name_of(name).unwrap()
    }

    #[test]
    fn a_name_and_its_id_lead_to_the_same_template() {
        assert_eq!(["base", "My-App", "my-app:Default"].map(stored), ["base", "my-app", "my-app"]);
        for name in ["My_App.1", "_", &"long_".repeat(25)] {
            let id = stored(name);
            assert_eq!(stored(&id), id);
            assert_eq!(stored(&format!("{id}:v1")), stored(&format!("{name}:V1")));
        }
    }

    #[test]
    fn names_that_look_alike_stay_apart() {
        let names = ["a-b", "a_b", "a.b", "a:b", "a:b.c", "a:b_c", "a-b:c"];
        assert_eq!(BTreeSet::from(names.map(stored)).len(), names.len());
        for bad in ["", ":v1", "a:", "a:b:c", "a b", "é", &"a".repeat(129)] {
            assert!(name_of(bad).is_err(), "{bad}");
        }
    }
}
