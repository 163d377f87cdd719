//! One option's values, from whichever layer, and what clap's definition says of them.

use std::error::Error;
use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::builder::{BoolishValueParser, TypedValueParser};
use clap::{Arg, ArgAction, Command};

pub fn key_of(arg: &Arg) -> &str {
    arg.get_long().expect("a daemon has no positional arguments")
}

/// A daemon that had `check` in its file or its environment would never start.
pub fn is_settable(arg: &Arg) -> bool {
    key_of(arg) != super::CHECK
}

pub fn is_switch(arg: &Arg) -> bool {
    matches!(arg.get_action(), ArgAction::SetTrue)
}

pub fn is_list(arg: &Arg) -> bool {
    matches!(arg.get_action(), ArgAction::Append)
}

pub fn is_path(arg: &Arg) -> bool {
    arg.get_value_parser().type_id() == clap::value_parser!(PathBuf).type_id()
}

/// The option with no default, no variable and no tie to any other. A switch also takes
/// `--name=false`, which turns off what a lower layer has turned on.
pub fn alone(arg: &Arg) -> Arg {
    let mut alone = Arg::new(arg.get_id().clone()).long(key_of(arg).to_owned());
    if is_switch(arg) {
        alone = alone.num_args(0..=1).require_equals(true).default_missing_value("true");
        return alone.value_parser(BoolishValueParser::new());
    }
    alone.action(arg.get_action().clone()).value_parser(arg.get_value_parser().clone())
}

pub fn nearest<'a>(unknown: &str, known: impl Iterator<Item = &'a str>) -> &'a str {
    let plain = |name: &str| name.to_lowercase().replace('_', "-");
    // Pairs of letters find a name of which only a part was written, and edits find a slip.
    let likeness = |name: &str| {
        let (unknown, name) = (plain(unknown), plain(name));
        strsim::sorensen_dice(&unknown, &name)
            + strsim::normalized_damerau_levenshtein(&unknown, &name)
    };
    known.max_by(|one, other| likeness(one).total_cmp(&likeness(other))).unwrap_or_default()
}

pub struct Setting {
    arg: Arg,
    pub values: Vec<OsString>,
    source: String,
}

impl Setting {
    /// One of a fixed set of values may be written in any case.
    pub fn new(arg: &Arg, mut values: Vec<OsString>, source: String) -> Self {
        for choice in arg.get_possible_values() {
            let same =
                values.iter_mut().filter(|value| value.eq_ignore_ascii_case(choice.get_name()));
            same.for_each(|value| *value = choice.get_name().into());
        }
        Self { arg: arg.clone(), values, source }
    }

    pub fn keyed(self) -> (String, Self) {
        (key_of(&self.arg).into(), self)
    }

    /// For a switch.
    pub fn is_on(&self) -> bool {
        let parse = |value: &OsString| {
            BoolishValueParser::new().parse_ref(&Command::new(""), None, value).unwrap_or_default()
        };
        self.values.iter().any(parse)
    }

    /// Has the option's own parser judge each value, while it is still known where that stands.
    pub fn check(&self) -> Result<()> {
        let mut judge = Command::new("").no_binary_name(true).arg(alone(&self.arg));
        for value in &self.values {
            let Err(refusal) = judge.try_get_matches_from_mut([self.flag(value)]) else { continue };
            let choices = self.arg.get_possible_values();
            let choices = Vec::from_iter(choices.iter().map(|choice| choice.get_name()));
            let reason = match refusal.source() {
                _ if is_switch(&self.arg) => "write true or false".into(),
                Some(cause) => cause.to_string(),
                None if choices.is_empty() => "it must be text, and not empty".into(),
                None => format!("write one of {}", choices.join(", ")),
            };
            let form = self.arg.get_value_names().and_then(<[_]>::first);
            let form = form.filter(|_| !is_switch(&self.arg)).map(|form| format!(" ({form})"));
            let (key, shown) = (key_of(&self.arg), self.show(value));
            bail!("{shown} is wrong for `{key}`{}: {reason}", form.unwrap_or_default());
        }
        Ok(())
    }

    pub fn words(&self) -> Vec<OsString> {
        if is_switch(&self.arg) {
            return Vec::from_iter(self.is_on().then(|| format!("--{}", key_of(&self.arg)).into()));
        }
        self.values.iter().map(|value| self.flag(value)).collect()
    }

    fn flag(&self, value: &OsString) -> OsString {
        let mut flag = OsString::from(format!("--{}=", key_of(&self.arg)));
        flag.push(value);
        flag
    }

    fn show(&self, value: &OsString) -> String {
        if self.arg.is_hide_env_values_set() { "(hidden)".into() } else { format!("{value:?}") }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let values = Vec::from_iter(self.values.iter().map(|value| self.show(value))).join(", ");
        let value = match &self.arg {
            arg if is_switch(arg) => self.is_on().to_string(),
            arg if is_list(arg) => format!("[{values}]"),
            _ => values,
        };
        write!(out, "{} = {value}  # {}", key_of(&self.arg), self.source)
    }
}
