//! What E2B's steps mean, as a recipe. Whatever is wrong with their form shows before the build starts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use mayfly_builder::dockerfile::{DEFAULT_PATH, Expander};
use mayfly_builder::recipe::{Action, Origin, Step, absolute};
use mayfly_client::Client;
use mayfly_proto::limits::Invalid;
use mayfly_proto::types::{Bundle, ImageConfig};
use serde::Deserialize;

use super::archive::Upload;
use super::shape::Shape;
use super::shell::{self, ROOT};
use super::uploads;

const DEFAULT_USER: &str = "user";
/// Of all values together, once their variables are expanded.
const MAX_EXPANDED_BYTES: usize = 1 << 20;
/// Nothing can interrupt an expansion, so these two bound its work.
const MAX_REFERENCES: usize = 1024;
const MAX_VARIABLES: usize = 4096;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Written {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
    force: Option<bool>,
    /// These three say how the SDK made its upload.
    #[serde(rename = "forceUpload")]
    _force_upload: Option<bool>,
    #[serde(rename = "resolveSymlinks")]
    _resolve_symlinks: Option<bool>,
    #[serde(rename = "gzip")]
    _gzip: Option<bool>,
}

pub struct Instruction {
    kind: Kind,
    skips_cache: bool,
}

enum Kind {
    Run { line: String, user: String },
    Copy { upload: String, source: String, to: String, owner: String, mode: String },
    Env(Vec<(String, String)>),
    Workdir(String),
    User(String),
}

impl TryFrom<Written> for Instruction {
    type Error = Invalid;

    fn try_from(Written { kind, args, files_hash, force, .. }: Written) -> Result<Self, Invalid> {
        let arg = |index: usize| args.get(index).cloned().unwrap_or_default();
        let kind = match (&*kind.to_ascii_uppercase(), args.len()) {
            ("RUN", 1 | 2) => Kind::Run { line: arg(0), user: arg(1) },
            ("COPY", 2..=4) => {
                let upload = uploads::key(&files_hash.unwrap_or_default())?;
                Kind::Copy { upload, source: arg(0), to: arg(1), owner: arg(2), mode: arg(3) }
            }
            ("ENV" | "ARG", count) if count > 0 && count.is_multiple_of(2) => {
                Kind::Env((0..count).step_by(2).map(|at| (arg(at), arg(at + 1))).collect())
            }
            ("WORKDIR", 1) => Kind::Workdir(arg(0)),
            ("USER", 1) => Kind::User(arg(0)),
            (_, count) => {
                let what = format!("the step {kind:.40?} with {count} arguments");
                return Err(Invalid(format!("Mayfly does not support {what}")));
            }
        };
        Ok(Self { kind, skips_cache: force.unwrap_or_default() })
    }
}

impl Instruction {
    /// The key of the archive that it copies from.
    pub fn upload(&self) -> Option<&String> {
        if let Kind::Copy { upload, .. } = &self.kind { Some(upload) } else { None }
    }
}

/// Each step's title starts with its place in E2B's terms: `base`, `step N` or `finalize`.
pub fn place_in(title: &str) -> Option<String> {
    let place = title.split_once(':')?.0;
    let number = place.strip_prefix("step ").filter(|number| number.parse::<usize>().is_ok());
    number.or(matches!(place, "base" | "finalize").then_some(place)).map(Into::into)
}

/// As `${NAME#PATTERN}` has. A name's first character may be any.
fn has_pattern(text: &str) -> bool {
    text.split("${").skip(1).any(|rest| {
        let after_name = rest.chars().skip(1).find(|next| !next.is_alphanumeric() && *next != '_');
        matches!(after_name, Some('#' | '%' | '/'))
    })
}

struct Scope<'a> {
    client: &'a Client,
    uploads: &'a BTreeMap<String, Bundle>,
    config: ImageConfig,
    steps: Vec<Step>,
    /// Those that are sure to exist.
    accounts: BTreeSet<String>,
    bytes_left: usize,
    references: usize,
}

pub fn translate(
    instructions: &[Instruction],
    config: ImageConfig,
    client: &Client,
    uploads: &BTreeMap<String, Bundle>,
) -> Result<Vec<Step>> {
    let accounts = [ROOT.into(), DEFAULT_USER.into()].into();
    let (steps, bytes_left) = (Vec::new(), MAX_EXPANDED_BYTES);
    let mut scope = Scope { client, uploads, config, steps, accounts, bytes_left, references: 0 };
    if Shape::of(&scope.config).is_none() {
        scope.push(
            "base: add the account `user`, with /bin/sh".into(),
            shell::prepare(DEFAULT_USER),
        );
    }
    if scope.config.user.is_empty() {
        scope.push("base: USER user".into(), Action::User(DEFAULT_USER.into()));
    }
    let forced = instructions.iter().position(|instruction| instruction.skips_cache);
    for (index, Instruction { kind, .. }) in instructions.iter().enumerate() {
        let place = format!("step {}", index + 1);
        if forced == Some(index) {
            scope.push(format!("{place}: skip the cache from here on"), Action::SkipCache);
        }
        let actions = scope.actions(kind).with_context(|| format!("{place}: can't expand it"))?;
        for (title, action) in actions {
            scope.push(format!("{place}: {title:.200}"), action);
        }
    }
    scope.push("finalize: fit the image for `user`".into(), shell::finish());
    Ok(scope.steps)
}

impl Scope<'_> {
    fn push(&mut self, title: String, action: Action) {
        action.configure(&mut self.config);
        self.steps.push(Step { title, action });
    }

    fn home(&self) -> String {
        match self.config.user.split(':').next().unwrap_or_default() {
            ROOT | "0" => "/root".into(),
            name => format!("/home/{name:.64}"),
        }
    }

    fn spend(&mut self, text: String) -> Result<String> {
        let Some(left) = self.bytes_left.checked_sub(text.len()) else {
            bail!("the steps expand past {MAX_EXPANDED_BYTES} bytes")
        };
        self.bytes_left = left;
        Ok(text)
    }

    /// The SDK has dealt with quotes and escapes, but for `\$`.
    fn expand(&mut self, text: &str) -> Result<String> {
        if !text.contains('$') {
            return self.spend(text.into());
        }
        self.references += text.matches('$').count();
        ensure!(
            self.references <= MAX_REFERENCES && self.config.env.len() <= MAX_VARIABLES,
            "a build has at most {MAX_VARIABLES} variables, and expands them {MAX_REFERENCES} times"
        );
        ensure!(
            !has_pattern(text),
            "Mayfly does not support `#`, `%` or `/` in `${{}}` here; use RUN"
        );
        let usual = [("PATH".into(), DEFAULT_PATH.into()), ("HOME".into(), self.home())];
        let variables = usual.into_iter().chain(self.config.env.clone()).collect();
        let expander = Expander { variables: &variables, escape: '\0', keeps_quotes: true };
        self.spend(expander.expand(&text.replace("\\$", "\0$"))?)
    }

    fn path(&mut self, written: &str) -> Result<String> {
        let (path, workdir) = (self.expand(written)?, &self.config.workdir);
        let start = if workdir.is_empty() { self.home() } else { workdir.clone() };
        self.spend(absolute(&start, &path))
    }

    fn actions(&mut self, kind: &Kind) -> Result<Vec<(String, Action)>> {
        let one = match kind {
            Kind::Run { line, user } => {
                let user = if user.is_empty() { self.config.user.clone() } else { user.clone() };
                let argv = shell::login(line, &self.config.workdir);
                (format!("RUN {line}"), Action::RunAs { user: self.spend(user)?, argv })
            }
            Kind::Copy { upload, source, to, owner, mode } => {
                let title = format!("COPY {source} {to}");
                let is_folder = matches!(to.rsplit('/').next(), Some("" | "." | ".."));
                let to = self.path(to)? + if is_folder { "/" } else { "" };
                let owner = if owner.is_empty() { &self.config.user } else { owner }.clone();
                // An empty group is the user's own.
                let owner = self.expand(&owner)? + if owner.contains(':') { "" } else { ":" };
                let (client, bundle) = (self.client.clone(), self.uploads[upload].clone());
                let from =
                    Origin::Files(Arc::new(Upload { client, bundle, source: source.clone() }));
                (title, Action::Copy { from, to, owner, mode: mode.clone() })
            }
            Kind::Env(pairs) => {
                let mut env = BTreeMap::new();
                for (name, value) in pairs {
                    env.insert(name.clone(), self.expand(value)?);
                }
                let names = Vec::from_iter(env.keys().cloned()).join(" ");
                (format!("ENV {names}"), Action::Env(env))
            }
            Kind::Workdir(path) => (format!("WORKDIR {path}"), Action::Workdir(self.path(path)?)),
            Kind::User(user) => return self.switch_to(user),
        };
        Ok(vec![one])
    }

    /// As in E2B, a name that the image lacks gets an account.
    fn switch_to(&mut self, user: &str) -> Result<Vec<(String, Action)>> {
        let user = self.expand(user)?;
        let name = user.split(':').next().unwrap_or_default();
        let is_plain =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        ensure!(
            is_plain && (1..=32).contains(&name.len()) && !name.starts_with(['-', '.']),
            "{name:.40?} can't name a user"
        );
        let is_new = name.parse::<u32>().is_err() && self.accounts.insert(name.into());
        let account = is_new.then(|| (format!("add the account {name}"), shell::add_account(name)));
        Ok(account.into_iter().chain([(format!("USER {user}"), Action::User(user))]).collect())
    }
}
