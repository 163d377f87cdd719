//! What one check found.

use serde::{Serialize, Serializer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Ok,
    /// The host does not show it.
    Unknown,
    /// VMs run, but less safely or more slowly than they could.
    Warn,
    /// No VM can run.
    Fail,
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Unknown => "unknown",
            Self::Warn => "warn",
            Self::Fail => "fail",
        }
    }
}

impl Serialize for Status {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub status: Status,
    pub detail: String,
    pub fix: Option<String>,
}

/// A check's name. Its methods allow no finding but `ok` to go without advice.
#[derive(Clone, Copy)]
pub struct Check(pub &'static str);

impl Check {
    pub fn ok(self, detail: impl Into<String>) -> Finding {
        Finding { check: self.0, status: Status::Ok, detail: detail.into(), fix: None }
    }

    pub fn unknown(self, detail: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { status: Status::Unknown, ..self.warn(detail, fix) }
    }

    pub fn warn(self, detail: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { status: Status::Warn, fix: Some(fix.into()), ..self.ok(detail) }
    }

    pub fn fail(self, detail: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { status: Status::Fail, ..self.warn(detail, fix) }
    }
}
