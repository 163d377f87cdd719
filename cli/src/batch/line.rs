//! One line of a batch file, as a task.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use mayfly_proto::public::BatchTask;
use mayfly_proto::types::{Command, Egress, File, Inputs, Payload, Spec};
use mayfly_proto::{TASK_DIR, saturate};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::blobs::Blobs;
use super::egress::{Keys, Words};
use super::id;
use crate::files::{Transfer, Upload};
use crate::options::{CommandOptions, Profile, SpecOptions};
use crate::template::Images;
use crate::units;

/// What the flags give.
pub struct Defaults {
    spec: Spec,
    /// It may allow nothing, and hold secrets or limits for the lines that bring their own rules.
    pub egress: Egress,
    command: Command,
    copy: Vec<Transfer>,
    pub images: RefCell<Images>,
}

impl Defaults {
    /// A bad flag is reported here, once, and not for every line.
    pub fn new(spec: SpecOptions, options: CommandOptions) -> Result<Self> {
        let mut command = options.command(vec!["true".into()]);
        command.outputs = output_paths(options.output)?;
        Inputs::default().resolve(command.clone())?;
        Upload::plan(&options.copy)?;
        command.argv.clear();
        let egress = spec.egress.written();
        Egress { secrets: Vec::new(), ..egress.clone() }.resolved()?;
        let images = Images::new(spec.image.clone()).into();
        let spec = spec.without_egress().resolved()?;
        Ok(Self { spec, egress, command, copy: options.copy, images })
    }
}

/// A null is the same as no key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Line<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    command: Vec<String>,
    files: Option<Texts>,
    files_base64: Option<Texts>,
    stdin: Option<String>,
    stdin_base64: Option<String>,
    env: Option<Texts>,
    template: Option<String>,
    image: Option<String>,
    cpus: Option<Value>,
    memory: Option<Value>,
    disk: Option<Value>,
    profile: Option<Profile>,
    labels: Option<Vec<String>>,
    timeout: Option<Value>,
    cwd: Option<String>,
    user: Option<String>,
    max_output: Option<Value>,
    max_processes: Option<Value>,
    copy: Option<Vec<String>>,
    output: Option<Vec<String>>,
    allow: Option<Words>,
    #[serde(alias = "secret")]
    secrets: Option<Words>,
    bandwidth: Option<Value>,
    max_egress: Option<Value>,
    max_connections: Option<Value>,
    max_lookups: Option<Value>,
    repeatable: Option<bool>,
    agent: Option<String>,
}

#[derive(Default, Deserialize)]
struct Texts(
    #[serde(with = "serde_with::rust::maps_duplicate_key_is_error")] BTreeMap<String, String>,
);

/// The task's `shape` is left for the caller to number.
pub fn parse(
    text: &[u8],
    number: u64,
    defaults: &Defaults,
    blobs: &mut Blobs,
) -> Result<(Spec, BatchTask)> {
    let line = Line::read(text)?;
    let (id, has_template) = (id::encode(line.id, number)?, line.template.is_some());
    let Defaults { spec, egress, command, copy, images } = defaults;
    let keys = Keys {
        allow: line.allow.map(Words::split),
        secrets: line.secrets.map(Words::split),
        bandwidth: amount("bandwidth", line.bandwidth, units::bytes_a_second)?,
        max_egress: amount("max_egress", line.max_egress, units::bytes)?,
        max_connections: amount("max_connections", line.max_connections, count)?.map(Into::into),
        max_lookups: amount("max_lookups", line.max_lookups, count)?.map(Into::into),
        repeatable: line.repeatable,
    };
    let mut spec = Spec {
        template: line.template.unwrap_or_else(|| spec.template.clone()),
        cpus: amount("cpus", line.cpus, count)?.unwrap_or(spec.cpus),
        memory_mib: amount("memory", line.memory, units::mebibytes)?.unwrap_or(spec.memory_mib),
        disk_mib: amount("disk", line.disk, units::mebibytes)?.unwrap_or(spec.disk_mib),
        profile: line.profile.map_or(spec.profile, Into::into),
        labels: line.labels.unwrap_or_else(|| spec.labels.clone()),
        egress: keys.over(egress)?,
        agent: line.agent.unwrap_or_else(|| spec.agent.clone()),
        template_digest: String::new(),
    };
    images.borrow_mut().assign(line.image, has_template, &mut spec)?;
    let timeout = amount("timeout", line.timeout, units::duration)?;
    let outputs = transfers("output", line.output)?.map(output_paths).transpose()?;
    let mut command = Command {
        argv: line.command,
        timeout_ms: timeout.map_or(command.timeout_ms, |timeout| saturate(timeout.as_millis())),
        cwd: line.cwd.unwrap_or_else(|| command.cwd.clone()),
        user: line.user.unwrap_or_else(|| command.user.clone()),
        max_output: amount("max_output", line.max_output, units::bytes)?
            .unwrap_or(command.max_output),
        max_processes: amount("max_processes", line.max_processes, count)?
            .unwrap_or(command.max_processes),
        outputs: outputs.unwrap_or_else(|| command.outputs.clone()),
        ..command.clone()
    };
    command.env.extend(line.env.unwrap_or_default().0);

    let mut inputs = Inputs {
        stdin: match (line.stdin, line.stdin_base64) {
            (Some(_), Some(_)) => bail!("give stdin or stdin_base64, not both"),
            (None, Some(encoded)) => Some(from_base64(&encoded).context("stdin_base64")?),
            (text, None) => text.map(inline),
        },
        files: files(line.files.unwrap_or_default(), line.files_base64.unwrap_or_default())?,
        archive: blobs.archive(transfers("copy", line.copy)?.as_ref().unwrap_or(copy))?,
    };
    blobs.take_excess(&mut inputs)?;
    let command = Some(inputs.resolve(command)?);
    Ok((spec.resolved()?, BatchTask { id, shape: 0, command, inputs: Some(inputs) }))
}

impl<'a> Line<'a> {
    fn read(text: &'a [u8]) -> Result<Self> {
        let text = str::from_utf8(text).map_err(|error| {
            anyhow!("byte {} is not UTF-8; save the file as UTF-8", error.valid_up_to() + 1)
        })?;
        ensure!(
            text.trim_start().starts_with('{'),
            r#"each line must be one JSON object, such as {{"command": ["echo", "hi"]}}"#
        );
        serde_json::from_str(text).map_err(|error| Self::explain(text, &error))
    }

    /// Tracking the key is slow, so it is done only once a line has failed.
    fn explain(text: &'a str, error: &serde_json::Error) -> anyhow::Error {
        let (whole, column) = (error.to_string(), error.column());
        let cause = whole.rsplit_once(" at line ").map_or(&*whole, |(cause, _)| cause);
        if !error.is_data() {
            return anyhow!(
                "bad JSON at column {column}: {cause}; write each task on one line of its own"
            );
        }
        let tracked = serde_path_to_error::deserialize::<_, Self>(
            &mut serde_json::Deserializer::from_str(text),
        );
        match tracked.err().map(|error| error.path().to_string()).as_deref() {
            Some("command") => anyhow!(
                r#"command: it must be a list of words, such as ["python3", "main.py"]; for a shell, write ["sh", "-c", "..."]"#
            ),
            Some(key) if key != "." => anyhow!("{key:.100}: {cause:.400}"),
            _ => anyhow!("{cause:.400}"),
        }
    }
}

/// A count, a size or a duration, as its flag takes it. A bare number then gets the flag's advice.
fn amount<T>(
    key: &'static str,
    value: Option<Value>,
    parse: fn(&str) -> Result<T>,
) -> Result<Option<T>> {
    let parse = |value| match value {
        Value::String(text) => parse(&text),
        other => parse(&other.to_string()),
    };
    value.map(parse).transpose().context(key)
}

/// A data frame writes 2 as 2.0 in any column that has a gap.
fn count(text: &str) -> Result<u32> {
    let count = text.strip_suffix(".0").unwrap_or(text).parse().ok().filter(|&count| count > 0);
    count.with_context(|| format!("{text:.40} is not a whole number from 1"))
}

fn transfers(key: &'static str, texts: Option<Vec<String>>) -> Result<Option<Vec<Transfer>>> {
    texts
        .map(|texts| texts.iter().map(|text| text.parse::<Transfer>()).collect::<Result<_>>())
        .transpose()
        .context(key)
}

fn output_paths(outputs: Vec<Transfer>) -> Result<Vec<String>> {
    ensure!(
        !outputs.iter().any(Transfer::is_renamed),
        "a batch's outputs come back inside its results, so give their paths with no :DST"
    );
    Ok(outputs.into_iter().map(|output| output.source).collect())
}

fn files(Texts(texts): Texts, Texts(encoded): Texts) -> Result<Vec<File>> {
    let file = |path, contents| File { path, contents: Some(contents) };
    let mut files: Vec<_> =
        texts.into_iter().map(|(path, text)| file(path, inline(text))).collect();
    for (path, encoded) in encoded {
        let contents =
            from_base64(&encoded).with_context(|| format!("files_base64.{path:.100}"))?;
        files.push(file(path, contents));
    }
    let mut places: Vec<_> =
        files.iter().map(|file| Path::new(TASK_DIR).join(&file.path)).collect();
    places.sort();
    for (place, next) in places.iter().zip(places.iter().skip(1)) {
        ensure!(
            !next.starts_with(place),
            "the files {} and {} overlap",
            place.display(),
            next.display()
        );
    }
    Ok(files)
}

fn inline(data: impl Into<bytes::Bytes>) -> Payload {
    Payload { data: data.into(), blob: String::new() }
}

fn from_base64(encoded: &str) -> Result<Payload> {
    BASE64_STANDARD.decode(encoded).map(inline).context("it is not base64")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        spec: SpecOptions,
        #[command(flatten)]
        command: CommandOptions,
    }

    fn egress(flags: &str, keys: &str) -> Result<Option<Egress>> {
        let Flags { spec, command } = Flags::parse_from(format!("run {flags}").split_whitespace());
        let line = format!(r#"{{"command": ["true"], {keys}}}"#);
        Ok(parse(line.as_bytes(), 1, &Defaults::new(spec, command)?, &mut Blobs::new()?)?.0.egress)
    }

    #[test]
    fn each_egress_key_replaces_only_its_own_flag() {
        let flags = "--allow a.test --secret api --max-lookups 5 --max-connections 6 --repeatable";
        let keys = r#""allow": "b.test, c.test:443", "max_lookups": 7.0, "repeatable": false"#;
        let found = egress(flags, keys).unwrap().unwrap();
        assert_eq!(
            (found.allow.join(" "), found.secrets.join(" ")),
            ("b.test c.test:443".into(), "api".into())
        );
        assert_eq!((found.max_lookups, found.max_connections, found.repeatable), (7, 6, false));
        assert_eq!(egress(flags, r#""allow": null"#).unwrap().unwrap().allow, ["a.test"]);
        assert_eq!(egress(flags, r#""allow": []"#).unwrap(), None);
    }

    #[test]
    fn the_flags_secrets_wait_for_a_line_with_rules_but_a_lines_own_need_them() {
        assert_eq!(egress("--secret api", r#""id": 1"#).unwrap(), None);
        assert_eq!(
            egress("--secret api", r#""allow": ["a.test"]"#).unwrap().unwrap().secrets,
            ["api"]
        );
        for keys in
            [r#""secrets": "api""#, r#""bandwidth": "1M""#, r#""allow": [], "secrets": ["api"]"#]
        {
            assert!(egress("", keys).unwrap_err().to_string().contains("`allow`"), "{keys}");
        }
        assert!(
            egress("", r#""allow": true"#)
                .unwrap_err()
                .to_string()
                .starts_with("allow: it must be")
        );
    }

    #[test]
    fn a_mangled_line_is_refused_or_gives_a_spec_within_the_limits() {
        let Flags { spec, command } = Flags::parse_from(["run"]);
        let defaults = Defaults::new(spec, command).unwrap();
        let read = |line: &[u8]| parse(line, 1, &defaults, &mut Blobs::new()?);
        let sample = br#"{"id": 7, "command": ["sh"], "files": {"a/b": "c"}, "timeout": "1m 5s",
        "memory": "1.5G", "cpus": 2, "env": {"A": "b"}, "allow": "*.a.test:443, 192.0.2.0/24"}"#;
        read(sample).unwrap();
        mayfly_fuzz::fuzz(5000, &[sample], |line| {
            if let Ok((spec, ..)) = read(line) {
                spec.resolved().unwrap();
            }
        });
    }
}
