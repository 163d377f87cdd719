//! A Dockerfile's text, cut into instructions. Nothing is expanded yet.

use anyhow::{Context, Result, bail, ensure};

use super::words;

const KEYWORDS: &str = "ADD ARG CMD COPY ENTRYPOINT ENV EXPOSE FROM HEALTHCHECK LABEL MAINTAINER \
    ONBUILD RUN SHELL STOPSIGNAL USER VOLUME WORKDIR";

#[derive(Debug, PartialEq)]
pub struct Instruction {
    pub line: usize,
    /// In capitals.
    pub keyword: String,
    /// Names without their dashes, and values as written.
    pub flags: Vec<(String, String)>,
    pub rest: String,
    pub heredocs: Vec<Heredoc>,
}

#[derive(Debug, PartialEq)]
pub struct Heredoc {
    pub name: String,
    /// As written, with each line's end.
    pub body: String,
    pub expands: bool,
    strips_tabs: bool,
}

/// Also returns the escape character.
pub fn parse(text: &str) -> Result<(Vec<Instruction>, char)> {
    let escape = directives(text)?;
    let is_blank = |line: &str| line.trim_start().starts_with('#') || line.trim().is_empty();
    let (mut lines, mut instructions) = ((1..).zip(text.lines()), Vec::new());
    while let Some((number, mut line)) = lines.find(|(_, line)| !is_blank(line)) {
        let mut joined = String::new();
        while let Some(start) = line
            .trim_end_matches([' ', '\t', '\r'])
            .strip_suffix(escape)
            .filter(|start| !start.ends_with(escape))
        {
            joined += start;
            line = lines.find(|(_, line)| !is_blank(line)).map_or("", |(_, line)| line);
        }
        joined += line;
        let instruction = Instruction::read(number, joined.trim(), escape, &mut lines);
        instructions.push(instruction.with_context(|| format!("line {number}"))?);
    }
    Ok((instructions, escape))
}

fn directives(text: &str) -> Result<char> {
    let mut escape = '\\';
    for (number, line) in (1..).zip(text.lines()) {
        let Some((name, value)) =
            line.trim().strip_prefix('#').and_then(|line| line.split_once('='))
        else {
            break;
        };
        match (&*name.trim().to_lowercase(), value.trim()) {
            ("escape", "\\") | ("check", _) => {}
            ("escape", "`") => escape = '`',
            ("escape", _) => bail!("line {number}: the escape character must be \\ or `"),
            ("syntax", syntax) => ensure!(
                syntax.contains("docker/dockerfile"),
                "line {number}: only Docker's own syntax is supported, and not {syntax:.100}"
            ),
            _ => break,
        }
    }
    Ok(escape)
}

impl Instruction {
    fn read<'a>(
        line: usize,
        text: &str,
        escape: char,
        below: &mut (impl Iterator<Item = (usize, &'a str)> + Clone),
    ) -> Result<Self> {
        let (keyword, rest) = text.split_once([' ', '\t']).unwrap_or((text, ""));
        let (keyword, mut rest) = (keyword.to_uppercase(), rest.trim_start());
        ensure!(
            KEYWORDS.split(' ').any(|known| known == keyword),
            "there is no instruction {keyword:.40}"
        );
        let mut flags = Vec::new();
        for word in words::split(rest, escape).into_iter().take_while(|word| word.starts_with("--"))
        {
            let (name, value) = word[2..].split_once('=').unwrap_or((&word[2..], ""));
            flags.push((name.into(), value.into()));
            rest = rest[word.len()..].trim_ascii_start();
        }
        ensure!(!rest.is_empty(), "{keyword} needs an argument");
        let mut instruction =
            Self { line, keyword, flags, rest: rest.into(), heredocs: Vec::new() };
        if !matches!(&*instruction.keyword, "RUN" | "COPY" | "ADD") || instruction.json().is_some()
        {
            return Ok(instruction);
        }
        let words = words::split(rest, '\\');
        for (index, word) in words.iter().enumerate() {
            let Some((mut heredoc, is_spaced)) =
                Heredoc::opened_by(word, words.get(index + 1).copied())
            else {
                continue;
            };
            // With spaces, it may be a shift in a shell's arithmetic.
            if is_spaced && !below.clone().any(|(_, line)| heredoc.ends_at(line)) {
                continue;
            }
            loop {
                let (_, line) = below.next().with_context(|| {
                    format!(
                        "the heredoc {} needs a line with only its name to end it",
                        heredoc.name
                    )
                })?;
                if heredoc.ends_at(line) {
                    break;
                }
                heredoc.body.extend([line, "\n"]);
            }
            instruction.heredocs.push(heredoc);
        }
        Ok(instruction)
    }

    /// Its arguments, if they are a JSON array of strings.
    pub fn json(&self) -> Option<Vec<String>> {
        serde_json::from_str(&self.rest).ok()
    }

    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flags.iter().rfind(|(flag, _)| flag == name).map(|(_, value)| &**value)
    }

    pub fn allow_flags(&self, known: &[&str]) -> Result<()> {
        match self.flags.iter().find(|(name, _)| !known.contains(&&**name)) {
            Some((name, _)) => bail!("{} --{name:.40} is not supported", self.keyword),
            None => Ok(()),
        }
    }

    pub fn title(&self) -> String {
        let flags = self
            .flags
            .iter()
            .map(|(name, value)| format!("--{name}={value}").trim_end_matches('=').into());
        let words = [self.keyword.clone()]
            .into_iter()
            .chain(flags)
            .chain(self.rest.split_whitespace().map(Into::into));
        let text = Vec::from_iter(words).join(" ");
        format!(
            "line {}: {text:.80}{}",
            self.line,
            if text.chars().count() > 80 { "..." } else { "" }
        )
    }
}

impl Heredoc {
    /// Also says whether its name is the next word.
    fn opened_by(word: &str, next: Option<&str>) -> Option<(Self, bool)> {
        let mark = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<")?;
        let (written, strips_tabs) =
            mark.strip_prefix('-').map_or((mark, false), |name| (name, true));
        let is_spaced = written.is_empty();
        let written = if is_spaced { next? } else { written };
        let name = written.replace(['"', '\'', '\\'], "");
        let heredoc = Self { expands: name == written, name, body: String::new(), strips_tabs };
        (!written.contains('<') && !heredoc.name.is_empty()).then_some((heredoc, is_spaced))
    }

    fn ends_at(&self, line: &str) -> bool {
        self.unindented(line) == self.name
    }

    fn unindented<'a>(&self, line: &'a str) -> &'a str {
        if self.strips_tabs { line.trim_start_matches('\t') } else { line }
    }

    pub fn text(&self) -> String {
        self.body.split_inclusive('\n').map(|line| self.unindented(line)).collect()
    }
}
