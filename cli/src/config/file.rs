//! The TOML file: one key for each option, and no tables.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{self, Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Arg, Command};
use toml::de::{DeTable, DeValue};

use super::option::{Setting, is_list, is_path, is_settable, is_switch, key_of, nearest};
use super::{CONFIG, Settings};

const MAX_BYTES: u64 = 1 << 20;

/// Every key is checked, even one that a flag overrides, and all that is wrong is said at once.
pub fn read(daemon: &Command, path: &Path) -> Result<Settings> {
    let text = text_of(path).with_context(|| format!("can't read {}", path.display()))?;
    let line_of =
        |span: Range<usize>| text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
    let place = |span| format!("{}, line {}", path.display(), line_of(span) + 1);
    // The library's own message quotes the line, which may hold a token or a password.
    let table = DeTable::parse(&text).map_err(|error| {
        let span = error.span().unwrap_or_default();
        if error.message() == "duplicate key" {
            return anyhow!(
                "{}: `{}` is set twice",
                place(span.clone()),
                text[span].escape_debug()
            );
        }
        // Text that is pasted from a page brings curly quotes and spaces that only look ordinary.
        let line = text.lines().nth(line_of(span.clone())).unwrap_or_default();
        let odd = line.chars().find(|letter| !letter.is_ascii() && !letter.is_alphanumeric());
        let hint = odd
            .map(|odd| format!("; the line has the character U+{:04X}, {odd:?}", u32::from(odd)));
        anyhow!("{}: not TOML: {}{}", place(span), error.message(), hint.unwrap_or_default())
    })?;
    let mut entries = Vec::from_iter(table.get_ref());
    entries.sort_by_key(|(key, _)| key.span().start);
    let folder = path::absolute(path)?.with_file_name("");
    let (mut settings, mut problems) = (Settings::new(), Vec::new());
    for (key, value) in entries {
        let place = place(key.span());
        let setting = option_for(daemon, key.get_ref(), value.get_ref()).and_then(|arg| {
            let setting = Setting::new(arg, values(arg, value.get_ref(), &folder)?, place.clone());
            setting.check().map(|()| setting.keyed())
        });
        match setting {
            Ok(setting) => settings.extend([setting]),
            Err(problem) => problems.push(format!("{place}: {problem}")),
        }
    }
    ensure!(problems.is_empty(), problems.join("\n"));
    Ok(settings)
}

fn text_of(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let count = File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(count as u64 <= MAX_BYTES, "it is larger than 1 MiB");
    String::from_utf8(bytes).context("TOML must be saved as UTF-8")
}

fn option_for<'a>(daemon: &'a Command, key: &str, value: &DeValue) -> Result<&'a Arg> {
    let options = || daemon.get_arguments().filter(|arg| is_settable(arg) && key_of(arg) != CONFIG);
    options().find(|arg| key_of(arg) == key).ok_or_else(|| {
        let (role, key) = (daemon.get_name(), key.escape_debug().to_string());
        if value.is_table() {
            return anyhow!("`{key}` is a table, and the file has none; write each key at the top");
        }
        let hint = nearest(&key, options().map(key_of));
        anyhow!("a {role} has no key `{key}`; the nearest is `{hint}`")
    })
}

fn values(arg: &Arg, value: &DeValue, folder: &Path) -> Result<Vec<OsString>> {
    match value.as_array().filter(|_| is_list(arg)) {
        Some(items) => items.iter().map(|item| single(arg, item.get_ref(), folder)).collect(),
        None => Ok(vec![single(arg, value, folder)?]),
    }
}

fn single(arg: &Arg, value: &DeValue, folder: &Path) -> Result<OsString> {
    let key = key_of(arg);
    let text = match value {
        DeValue::String(text) if is_path(arg) && !text.is_empty() => {
            ensure!(!text.starts_with('~'), "`{key}` starts with ~, which only a shell expands");
            return Ok(folder.join(&**text).into());
        }
        DeValue::String(text) => text.to_string(),
        DeValue::Boolean(on) if is_switch(arg) => on.to_string(),
        DeValue::Integer(number) if !is_path(arg) => {
            i128::from_str_radix(number.as_str(), number.radix())?.to_string()
        }
        DeValue::Float(number) if !is_path(arg) => number.as_str().into(),
        other => bail!("`{key}` takes no {}", other.type_str()),
    };
    Ok(text.into())
}
