//! Turns a Dockerfile into a recipe. Whatever is wrong with it shows here, before any step runs.
//!
//! ```text
//! parse ─► find the stages that the target needs ─► read their images' configs ─► expand each step
//! ```

mod parse;
mod stage;
#[cfg(test)]
mod tests;
mod words;

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use futures_util::future::try_join_all;
use mayfly_proto::limits::DEFAULT_TEMPLATE;

use self::parse::Instruction;
pub use self::stage::DEFAULT_PATH;
use self::stage::Scope;
pub use self::words::{Expander, Variables};
use crate::context::{Context, Ignore};
use crate::recipe::{Base, Recipe, Stage};
use crate::{Location, Scratch, off_thread};

const MAX_FILE_BYTES: u64 = 1 << 20;
const PLATFORM: [(&str, &str); 4] =
    [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];
/// Steps get these without an ARG, in either case.
const PROXY_ARGS: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY", "NO_PROXY"];

pub struct Dockerfile {
    escape: char,
    /// What the user gave.
    given: Variables,
    /// The ARGs before the first FROM.
    globals: Variables,
    /// Up to the target, which is last.
    stages: Vec<Written>,
    /// Of every stage, in lowercase.
    names: Vec<Option<String>>,
    declared: BTreeSet<String>,
    context: Context,
}

struct Written {
    from: Instruction,
    body: Vec<Instruction>,
}

/// What FROM or `--from` names.
#[derive(Clone, Eq, Hash, PartialEq)]
enum Parent {
    Scratch,
    Image(Location),
    Stage(usize),
}

impl Dockerfile {
    pub fn open(
        path: &Path,
        context: &Path,
        args: Variables,
        target: Option<&str>,
    ) -> Result<Self> {
        let mut own = path.as_os_str().to_owned();
        own.push(".dockerignore");
        let ignore = match [PathBuf::from(own), context.join(".dockerignore")]
            .iter()
            .find(|path| path.exists())
        {
            None => Ignore::default(),
            Some(path) => {
                let rules = read(path).and_then(|text| Ignore::parse(&text));
                rules.with_context(|| format!("can't use {}", path.display()))?
            }
        };
        let text = read(path).with_context(|| format!("can't read {}", path.display()))?;
        Self::parse(&text, Context::new(context, ignore)?, args, target)
    }

    fn parse(text: &str, context: Context, given: Variables, target: Option<&str>) -> Result<Self> {
        let (instructions, escape) = parse::parse(text)?;
        let platform = ["TARGET", "BUILD"].into_iter().flat_map(|side| {
            PLATFORM.map(|(name, value)| (format!("{side}{name}"), value.to_owned()))
        });
        let (globals, (stages, names, declared)) = (platform.collect(), Default::default());
        let mut file = Self { escape, given, globals, stages, names, declared, context };
        for instruction in instructions {
            let line = instruction.line;
            file.add(instruction).with_context(|| format!("line {line}"))?;
        }
        ensure!(!file.stages.is_empty(), "the Dockerfile has no FROM");
        if let Some(target) = target {
            let Some(index) = file.named(target) else {
                let names = Vec::from_iter(file.names.iter().flatten().cloned()).join(", ");
                bail!("there is no stage called {target}, only [{names}]");
            };
            file.stages.truncate(index + 1);
        }
        Ok(file)
    }

    fn add(&mut self, instruction: Instruction) -> Result<()> {
        let words = words::split(&instruction.rest, self.escape);
        if instruction.keyword == "ARG" {
            self.declared
                .extend(words.iter().filter_map(|word| word.split('=').next().map(Into::into)));
        }
        match (&*instruction.keyword, self.stages.last_mut()) {
            ("FROM", _) => {
                let name = match words[..] {
                    [_] => None,
                    [_, word, name] if word.eq_ignore_ascii_case("as") => Some(name.to_lowercase()),
                    _ => bail!("write FROM IMAGE, or FROM IMAGE AS NAME"),
                };
                if let Some(name) = &name {
                    ensure!(
                        name.starts_with(char::is_alphabetic),
                        "a stage's name starts with a letter"
                    );
                    ensure!(self.named(name).is_none(), "there is already a stage called {name}");
                }
                self.names.push(name);
                self.stages.push(Written { from: instruction, body: Vec::new() });
            }
            (_, Some(stage)) => stage.body.push(instruction),
            ("ARG", None) => {
                for word in words {
                    self.globals.extend(self.argument(word, self.expander(&self.globals))?);
                }
            }
            (other, None) => bail!("{other} comes before any FROM"),
        }
        Ok(())
    }

    /// The names of `--build-arg`s that no ARG takes.
    pub fn unused_args(&self) -> impl Iterator<Item = &String> {
        self.given.keys().filter(|name| !self.declared.contains(*name) && !is_proxy_arg(name))
    }

    pub async fn recipe(self, scratch: Scratch) -> Result<Recipe> {
        let needed = self.needed()?;
        let open = |(location, line): (Location, usize)| async move {
            let base = location.open(scratch).await.with_context(|| format!("line {line}"))?;
            anyhow::Ok((location, base))
        };
        let images = try_join_all(Vec::from_iter(needed.images.into_iter().map(open))).await?;
        off_thread(move || self.lower(&needed.stages, &images.into_iter().collect())).await
    }

    fn needed(&self) -> Result<Needed> {
        let mut needed = Needed { stages: [self.stages.len() - 1].into(), images: HashMap::new() };
        for (index, Written { from, body }) in self.stages.iter().enumerate().rev() {
            if !needed.stages.contains(&index) {
                continue;
            }
            for instruction in [from].into_iter().chain(body) {
                let line = instruction.line;
                match self.parent(index, instruction).with_context(|| format!("line {line}"))? {
                    Some(Parent::Stage(earlier)) => drop(needed.stages.insert(earlier)),
                    Some(Parent::Image(location)) => drop(needed.images.insert(location, line)),
                    Some(Parent::Scratch) | None => {}
                }
            }
        }
        Ok(needed)
    }

    fn parent(&self, stage: usize, instruction: &Instruction) -> Result<Option<Parent>> {
        let expander = self.expander(&self.globals);
        let is_from = instruction.keyword == "FROM";
        let name = match instruction.flag("from") {
            _ if is_from => {
                instruction.allow_flags(&["platform"])?;
                let platform = expander.expand(instruction.flag("platform").unwrap_or_default())?;
                ensure!(
                    matches!(&*platform, "" | "linux" | "amd64" | "linux/amd64" | "linux/x86_64"),
                    "FROM --platform={platform} is not supported, since VMs are linux/amd64"
                );
                expander.expand(words::split(&instruction.rest, self.escape)[0])?
            }
            Some(name) if instruction.keyword == "COPY" => expander.expand(name)?,
            _ => return Ok(None),
        };
        Ok(Some(match self.named(&name).or(name.parse().ok().filter(|_| !is_from)) {
            Some(index) if index < stage => Parent::Stage(index),
            Some(_) if !is_from => bail!("COPY --from={name} must name an earlier stage"),
            _ if name.is_empty() => {
                bail!("the image's name is empty; an ARG for it goes before the first FROM")
            }
            _ if name == "scratch" => Parent::Scratch,
            _ if name == DEFAULT_TEMPLATE => Parent::Image(Location::Builtin),
            // Never an archive: a Dockerfile reads nothing here but its context.
            _ => Parent::Image(Location::Registry(name.parse()?)),
        }))
    }

    fn lower(&self, needed: &BTreeSet<usize>, images: &HashMap<Location, Base>) -> Result<Recipe> {
        let mut stages = Vec::new();
        // Where each parent is among `stages`.
        let mut places = HashMap::<Parent, usize>::new();
        let mut scopes = HashMap::<usize, Scope>::new();
        let outside = |parent: &Parent| match parent {
            Parent::Image(location) => images[location].clone(),
            _ => Base::Scratch,
        };
        for &index in needed {
            let Written { from, body } = &self.stages[index];
            let parent = self.parent(index, from)?.expect("FROM has one");
            let (base, mut scope) = match &parent {
                Parent::Stage(earlier) => (Base::Stage(places[&parent]), scopes[earlier].child()),
                _ => {
                    let base = outside(&parent);
                    let scope =
                        Scope::new(self, &base).with_context(|| format!("line {}", from.line))?;
                    (base, scope)
                }
            };
            let mut steps = Vec::new();
            for instruction in body {
                let source = self.parent(index, instruction)?.map(|parent| {
                    *places.entry(parent).or_insert_with_key(|parent| {
                        stages.push(Stage { base: outside(parent), steps: Vec::new() });
                        stages.len() - 1
                    })
                });
                steps.extend(
                    scope
                        .steps(instruction, source)
                        .with_context(|| format!("line {}", instruction.line))?,
                );
            }
            places.insert(Parent::Stage(index), stages.len());
            scopes.insert(index, scope);
            stages.push(Stage { base, steps });
        }
        Ok(Recipe { stages })
    }

    fn named(&self, name: &str) -> Option<usize> {
        let name = Some(name.to_lowercase());
        self.names.iter().position(|known| *known == name)
    }

    fn expander<'a>(&self, variables: &'a Variables) -> Expander<'a> {
        Expander { variables, escape: self.escape, keeps_quotes: false }
    }

    /// One word of an ARG, if it has a value.
    fn argument(&self, word: &str, expander: Expander) -> Result<Option<(String, String)>> {
        let (name, default) =
            word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
        ensure!(!name.is_empty(), "write ARG NAME or ARG NAME=VALUE, with no space around the =");
        let value = match (self.given.get(name), default) {
            (Some(given), _) => Some(given.clone()),
            (None, Some(default)) => Some(expander.expand(default)?),
            (None, None) => self.globals.get(name).cloned(),
        };
        Ok(value.map(|value| (name.into(), value)))
    }
}

struct Needed {
    stages: BTreeSet<usize>,
    /// Each with a line that names it.
    images: HashMap<Location, usize>,
}

fn is_proxy_arg(name: &str) -> bool {
    PROXY_ARGS.iter().any(|known| known.eq_ignore_ascii_case(name))
}

fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it has more than {MAX_FILE_BYTES} bytes");
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    for (number, line) in (1..).zip(bytes.split(|&byte| byte == b'\n')) {
        let is_text = str::from_utf8(line).is_ok() || line.trim_ascii_start().starts_with(b"#");
        ensure!(
            is_text && !line.contains(&0),
            "line {number} is not UTF-8; save the file as UTF-8"
        );
        ensure!(
            !line.trim_ascii_end().contains(&b'\r'),
            "line {number} has a bare CR; end lines with LF or CRLF"
        );
    }
    Ok(String::from_utf8_lossy(bytes).into())
}
