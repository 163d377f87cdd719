//! What to build, as steps over a base. It knows no syntax: every value in it is final.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

use anyhow::Result;
use mayfly_proto::types::{ImageConfig, Template};
use tar::{EntryType, Header};

use crate::Image;

pub struct Recipe {
    /// A stage names only earlier ones. All are built, and the last is the result.
    pub stages: Vec<Stage>,
}

pub struct Stage {
    pub base: Base,
    pub steps: Vec<Step>,
}

#[derive(Clone)]
pub enum Base {
    /// No files at all.
    Scratch,
    /// The template that workers build for themselves.
    Builtin,
    Image(Arc<Image>),
    /// One that the tenant has. Only its layers and its config count.
    Template(Arc<Template>),
    Stage(usize),
}

pub struct Step {
    /// For people.
    pub title: String,
    pub action: Action,
}

pub enum Action {
    /// Runs with the image's variables, user and folder.
    Run {
        argv: Vec<String>,
        /// Variables for this step alone, which the image's override.
        args: BTreeMap<String, String>,
        /// The path of a file that holds this is added to `argv`.
        script: Option<String>,
    },
    /// Runs with the image's variables and folder, as another user than its own.
    RunAs {
        user: String,
        argv: Vec<String>,
    },
    Copy {
        from: Origin,
        /// Absolute. It ends with `/` if it must be a folder.
        to: String,
        /// `USER[:GROUP]`, or empty.
        owner: String,
        /// In octal, or empty.
        mode: String,
    },
    /// Makes a folder, unless it is there.
    Folder {
        path: String,
        owner: String,
    },
    /// Absolute. It is made for the image's user, unless it is there.
    Workdir(String),
    Env(BTreeMap<String, String>),
    Labels(BTreeMap<String, String>),
    User(String),
    Shell(Vec<String>),
    Cmd(Vec<String>),
    Entrypoint(Vec<String>),
    /// No later step is taken from the cache.
    SkipCache,
}

pub enum Origin {
    Files(Arc<dyn Files>),
    /// Absolute paths or globs in an earlier stage.
    Stage(usize, Vec<String>),
}

/// What one step copies from outside the build.
pub trait Files: Send + Sync {
    /// Text that is cheap to find, and never the same for other content. It saves a call of `pack`.
    fn fingerprint(&self) -> Option<String>;

    /// Writes a tar archive. If source `n` is a folder, it is the entry `n` and all below that. If
    /// not, it is the entry `n/NAME`. This may block.
    fn pack(&self, to: &mut dyn Write) -> Result<()>;
}

/// For an entry of what [`Files::pack`] writes, owned by root.
pub fn header(kind: EntryType, mode: u32, mtime: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode & 0o7777);
    header.set_mtime(mtime);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(0);
    header
}

impl From<Base> for Recipe {
    fn from(base: Base) -> Self {
        Self { stages: vec![Stage { base, steps: Vec::new() }] }
    }
}

impl Action {
    /// Applies what it says about later commands.
    pub fn configure(&self, config: &mut ImageConfig) {
        match self {
            Self::Run { .. } | Self::RunAs { .. } | Self::SkipCache => {}
            Self::Copy { .. } | Self::Folder { .. } => {}
            Self::Workdir(path) => config.workdir.clone_from(path),
            Self::Env(env) => config.env.extend(env.clone()),
            Self::Labels(labels) => config.labels.extend(labels.clone()),
            Self::User(user) => config.user.clone_from(user),
            Self::Shell(argv) => config.shell.clone_from(argv),
            Self::Cmd(argv) => config.cmd.clone_from(argv),
            Self::Entrypoint(argv) => config.entrypoint.clone_from(argv),
        }
    }
}

/// The words that run a line in the image's shell.
pub fn in_shell(config: &ImageConfig, line: &str) -> Vec<String> {
    let shell = if config.shell.is_empty() {
        vec!["/bin/sh".into(), "-c".into()]
    } else {
        config.shell.clone()
    };
    shell.into_iter().chain([line.into()]).collect()
}

/// An absolute path with no `.`, `..` or spare `/`. A relative one starts from `folder`.
pub fn absolute(folder: &str, path: &str) -> String {
    let start = if path.starts_with('/') { "" } else { folder };
    let mut parts = Vec::new();
    for part in start.split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            name => parts.push(name),
        }
    }
    format!("/{}", parts.join("/"))
}
