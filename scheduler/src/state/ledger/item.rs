//! The names of what regions share. They are stored, so they never change.

use std::fmt;
use std::str::FromStr;

use mayfly_proto::public::Privilege;
use tonic::Status;

use crate::format::Lane;

/// Where there are two parts, the first is a tenant.
#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    Tenant(String),
    Key(String),
    Grant(String, Privilege),
    Secret(String, String),
    Template(String, String),
    Package(String),
    /// The revocations of one.
    Version(String),
}

impl Item {
    pub fn lane(&self) -> Lane {
        match self {
            Self::Template(..) | Self::Package(_) => Lane::Heavy,
            _ => Lane::Light,
        }
    }
}

impl fmt::Display for Item {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tenant(name) => write!(out, "tenant/{name}"),
            Self::Key(id) => write!(out, "key/{id}"),
            Self::Grant(tenant, privilege) => write!(out, "grant/{tenant}/{}", *privilege as i32),
            Self::Secret(tenant, name) => write!(out, "secret/{tenant}/{name}"),
            Self::Template(tenant, name) => write!(out, "template/{tenant}/{name}"),
            Self::Package(version) => write!(out, "package/{version}"),
            Self::Version(version) => write!(out, "version/{version}"),
        }
    }
}

fn parse(text: &str) -> Option<Item> {
    let (kind, rest) = text.split_once('/')?;
    Some(match (kind, rest.split_once('/')) {
        ("tenant", _) => Item::Tenant(rest.into()),
        ("key", _) => Item::Key(rest.into()),
        ("grant", Some((tenant, number))) => {
            Item::Grant(tenant.into(), number.parse::<i32>().ok()?.try_into().ok()?)
        }
        ("secret", Some((tenant, name))) => Item::Secret(tenant.into(), name.into()),
        ("template", Some((tenant, name))) => Item::Template(tenant.into(), name.into()),
        ("package", _) => Item::Package(rest.into()),
        ("version", _) => Item::Version(rest.into()),
        _ => return None,
    })
}

impl FromStr for Item {
    type Err = Status;

    fn from_str(text: &str) -> Result<Self, Status> {
        parse(text).ok_or_else(|| {
            Status::unimplemented(format!("this release can't copy {text:.200?}; upgrade it"))
        })
    }
}
