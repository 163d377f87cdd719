//! What each instruction of a stage means, given those before it.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use mayfly_proto::limits::MAX_COMMAND_BYTES;
use mayfly_proto::types::ImageConfig;

use super::parse::Instruction;
use super::words::{self, Expander, Variables};
use super::{Dockerfile, is_proxy_arg};
use crate::context::Selection;
use crate::recipe::{Action, Base, Origin, Step, absolute, in_shell};

pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone)]
pub struct Scope<'a> {
    file: &'a Dockerfile,
    config: ImageConfig,
    args: Variables,
    /// In this very stage.
    has_cmd: bool,
}

impl<'a> Scope<'a> {
    pub fn new(file: &'a Dockerfile, base: &Base) -> Result<Self> {
        let mut config = ImageConfig::default();
        if let Base::Image(image) = base {
            ensure!(
                !image.has_triggers,
                "the image has ONBUILD instructions, which are not supported"
            );
            config.clone_from(&image.config);
        }
        let args = file.given.clone().into_iter().filter(|(name, _)| is_proxy_arg(name)).collect();
        Ok(Self { file, config, args, has_cmd: false })
    }

    pub fn child(&self) -> Self {
        Self { has_cmd: false, ..self.clone() }
    }

    /// `source` is the recipe's stage for `--from`.
    pub fn steps(&mut self, instruction: &Instruction, source: Option<usize>) -> Result<Vec<Step>> {
        let actions = self.actions(instruction, source)?;
        actions.iter().for_each(|action| action.configure(&mut self.config));
        let size: usize =
            self.variables().iter().map(|(name, value)| name.len() + value.len()).sum();
        ensure!(
            size <= MAX_COMMAND_BYTES,
            "the variables take more than {MAX_COMMAND_BYTES} bytes"
        );
        let step = |action| {
            let title = match &action {
                Action::Folder { path, .. } => format!("line {}: mkdir {path}", instruction.line),
                _ => instruction.title(),
            };
            Step { title, action }
        };
        Ok(actions.into_iter().map(step).collect())
    }

    fn variables(&self) -> Variables {
        let path = [("PATH".into(), DEFAULT_PATH.into())];
        path.into_iter().chain(self.args.clone()).chain(self.config.env.clone()).collect()
    }

    fn actions(&mut self, instruction: &Instruction, source: Option<usize>) -> Result<Vec<Action>> {
        let Instruction { keyword, rest, .. } = instruction;
        let variables = self.variables();
        let expander = self.file.expander(&variables);
        let command = || instruction.json().unwrap_or_else(|| in_shell(&self.config, rest));
        if !matches!(&**keyword, "RUN" | "COPY" | "ADD" | "HEALTHCHECK") {
            instruction.allow_flags(&[])?;
        }
        Ok(match &**keyword {
            "RUN" => self.run(instruction, expander)?,
            "COPY" | "ADD" => Vec::from_iter(self.copy(instruction, source, expander)?),
            "ARG" => {
                for word in words::split(rest, self.file.escape) {
                    self.args
                        .extend(self.file.argument(word, self.file.expander(&self.variables()))?);
                }
                Vec::new()
            }
            "ENV" => vec![Action::Env(pairs(instruction, expander)?)],
            "LABEL" => vec![Action::Labels(pairs(instruction, expander)?)],
            "USER" => vec![Action::User(expander.expand(rest)?)],
            "WORKDIR" => {
                vec![Action::Workdir(absolute(&self.config.workdir, &expander.expand(rest)?))]
            }
            "SHELL" => {
                let shell = instruction.json().filter(|argv| !argv.is_empty());
                vec![Action::Shell(
                    shell.context(r#"SHELL takes a JSON array, such as ["bash", "-c"]"#)?,
                )]
            }
            "CMD" => {
                let cmd = Action::Cmd(command());
                self.has_cmd = true;
                vec![cmd]
            }
            // The base's CMD was meant for the base's ENTRYPOINT.
            "ENTRYPOINT" if !self.has_cmd && !self.config.cmd.is_empty() => {
                vec![Action::Entrypoint(command()), Action::Cmd(Vec::new())]
            }
            "ENTRYPOINT" => vec![Action::Entrypoint(command())],
            "EXPOSE" | "VOLUME" | "HEALTHCHECK" | "STOPSIGNAL" | "MAINTAINER" => Vec::new(),
            other => bail!("{other} is not supported"),
        })
    }

    fn run(&self, instruction: &Instruction, expander: Expander) -> Result<Vec<Action>> {
        instruction.allow_flags(&["mount", "network", "security"])?;
        let mut actions = Vec::new();
        for (name, value) in &instruction.flags {
            match (&**name, &*expander.expand(value)?) {
                ("mount", mount) => actions.push(self.cache_folder(mount)?),
                ("network", "default") | ("security", "sandbox") => {}
                (name, value) => bail!("RUN --{name}={value} is not supported"),
            }
        }
        let Instruction { rest, heredocs, .. } = instruction;
        let words = words::split(rest, '\\');
        let is_bare = words[0].starts_with("<<")
            && (words.len() == 1 || (words.len() == 2 && words[0].len() <= 3));
        let (argv, script) = match (instruction.json(), &heredocs[..]) {
            (Some(argv), _) => (argv, None),
            (None, [only]) if is_bare => {
                let text = only.text();
                match text.strip_prefix("#!").and_then(|text| text.lines().next()) {
                    // As to the kernel, all that follows the interpreter is one argument.
                    Some(line) => (
                        line.trim().splitn(2, [' ', '\t']).map(|word| word.trim().into()).collect(),
                        Some(text),
                    ),
                    None => (in_shell(&self.config, &text), None),
                }
            }
            (None, _) => {
                let bodies =
                    heredocs.iter().map(|heredoc| format!("\n{}{}", heredoc.body, heredoc.name));
                (in_shell(&self.config, &format!("{rest}{}", String::from_iter(bodies))), None)
            }
        };
        ensure!(argv.first().is_some_and(|program| !program.is_empty()), "RUN names no program");
        actions.push(Action::Run { argv, args: self.args.clone(), script });
        Ok(actions)
    }

    /// A cache may be empty at any time, so a plain folder will do for one.
    fn cache_folder(&self, mount: &str) -> Result<Action> {
        let option = |names: &[&str]| {
            let mut options = mount.split(',').filter_map(|option| option.split_once('='));
            options.rfind(|(name, _)| names.contains(name)).map(|(_, value)| value)
        };
        let kind = option(&["type"]).unwrap_or("bind");
        let advice = match kind {
            "secret" | "ssh" => "; --secret adds a credential to a step's requests",
            "bind" => "; COPY the files first",
            _ => "",
        };
        ensure!(kind == "cache", "RUN --mount=type={kind} is not supported{advice}");
        ensure!(option(&["from"]).is_none(), "RUN --mount=type=cache with from= is not supported");
        let target =
            option(&["target", "dst", "destination"]).context("RUN --mount needs a target")?;
        let owner = match (option(&["uid"]), option(&["gid"])) {
            (None, None) => self.config.user.clone(),
            (user, group) => format!("{}:{}", user.unwrap_or("0"), group.unwrap_or("0")),
        };
        Ok(Action::Folder { path: absolute(&self.config.workdir, target), owner })
    }

    /// None if its patterns match nothing.
    fn copy(
        &self,
        instruction: &Instruction,
        source: Option<usize>,
        expander: Expander,
    ) -> Result<Option<Action>> {
        let Instruction { keyword, rest, heredocs, .. } = instruction;
        let is_add = keyword == "ADD";
        instruction.allow_flags(&[
            "chown",
            "chmod",
            "link",
            if is_add { "unpack" } else { "from" },
        ])?;
        let flag = |name| expander.expand(instruction.flag(name).unwrap_or_default());
        let (owner, mode) = (flag("chown")?, flag("chmod")?);
        ensure!(
            mode.is_empty() || u32::from_str_radix(&mode, 8).is_ok_and(|bits| bits <= 0o7777),
            "{keyword} --chmod={mode} is not supported; write it in octal"
        );
        let words = instruction.json();
        let words = words.unwrap_or_else(|| {
            words::split(rest, self.file.escape).into_iter().map(Into::into).collect()
        });
        let (written, sources) = words
            .split_last()
            .filter(|(_, sources)| !sources.is_empty())
            .with_context(|| format!("{keyword} needs a source and a destination"))?;
        let written = expander.expand(written)?;
        let is_folder = matches!(written.rsplit('/').next(), Some("" | "." | ".."));
        let to = absolute(&self.config.workdir, &written);
        let to = if is_folder && to != "/" { to + "/" } else { to };

        if let Some(stage) = source {
            ensure!(heredocs.is_empty(), "COPY --from takes no heredoc");
            let patterns = sources.iter().map(|word| Ok(absolute("/", &expander.expand(word)?)));
            let from = Origin::Stage(stage, patterns.collect::<Result<_>>()?);
            return Ok(Some(Action::Copy { from, to, owner, mode }));
        }
        let (mut selection, mut heredocs, mut words) =
            (Selection::new(), heredocs.iter(), sources.iter());
        let unpack = is_add && flag("unpack")? != "false";
        while let Some(word) = words.next() {
            if word.starts_with("<<")
                && let Some(heredoc) = heredocs.next()
            {
                if matches!(&**word, "<<" | "<<-") {
                    words.next();
                }
                ensure!(
                    !heredoc.name.contains('/') && heredoc.name != "..",
                    "a heredoc's name must be a file's"
                );
                let expander = Expander { keeps_quotes: true, ..expander };
                let text = if heredoc.expands {
                    expander.expand(&heredoc.text())?
                } else {
                    heredoc.text()
                };
                selection.push_text(heredoc.name.clone(), text);
                continue;
            }
            let pattern = expander.expand(word)?;
            ensure!(
                !pattern.contains("://") && !pattern.starts_with("git@"),
                "{keyword} from a URL is not supported; fetch it in a RUN step, and name its host with --allow"
            );
            self.file.context.select(&pattern, unpack, &mut selection)?;
        }
        let is_empty = selection.is_empty();
        Ok((!is_empty).then(|| Action::Copy {
            from: Origin::Files(Arc::new(selection)),
            to,
            owner,
            mode,
        }))
    }
}

/// `NAME=VALUE...`, or the older `NAME VALUE`.
fn pairs(Instruction { keyword, rest, .. }: &Instruction, expander: Expander) -> Result<Variables> {
    let words = words::split(rest, expander.escape);
    let written = match words[0].contains('=') {
        true => words.iter().map(|word| word.split_once('=')).collect(),
        false => (words.len() > 1).then(|| vec![(words[0], rest[words[0].len()..].trim_start())]),
    };
    let usage =
        || format!("write {keyword} NAME=VALUE, with quotes around a value that has spaces");
    let pair = |(name, value)| {
        let name = expander.expand(name)?;
        ensure!(!name.is_empty(), usage());
        Ok((name, expander.expand(value)?))
    };
    written.with_context(usage)?.into_iter().map(pair).collect()
}
