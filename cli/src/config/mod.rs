//! A daemon's settings: flags over variables over one TOML file.
//!
//! An option is written once, for clap. Its long name is its key in the file, and gives its variable
//! a name. The three layers are merged into one list of arguments, in this process's memory only, so
//! clap's defaults and its rules between options hold whichever layer a value comes from.

mod file;
mod option;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result};
use clap::parser::ValueSource;
use clap::{Arg, Command};

use self::option::{Setting, is_settable, key_of, nearest};
use crate::terminal;

const DAEMONS: [&str; 2] = ["scheduler", "worker"];
const CONFIG: &str = "config";
const CHECK: &str = "check";

/// By key.
type Settings = BTreeMap<String, Setting>;
type Variables = BTreeMap<OsString, OsString>;

#[derive(clap::Args)]
#[group(skip)]
pub struct ConfigOptions {
    /// A TOML file whose keys are these options' names. MAYFLY_ROLE_NAME, such as
    /// MAYFLY_WORKER_CACHE_SIZE, overrides a key, and a flag overrides both
    #[arg(long = CONFIG, value_name = "FILE")]
    _file: Option<std::path::PathBuf>,
    /// Check the settings, print where each comes from, and exit
    #[arg(long = CHECK)]
    pub check: bool,
}

/// The process's arguments, and for a daemon also what its variables and its file add to them.
pub fn arguments(cli: impl FnOnce() -> Command) -> Result<Vec<OsString>> {
    let mut words: Vec<_> = std::env::args_os().collect();
    let is_named = |role: &&str| words.get(1).is_some_and(|word| word == role);
    let Some(role) = DAEMONS.into_iter().find(is_named) else { return Ok(words) };
    let cli = cli();
    let daemon = cli.find_subcommand(role).expect("each daemon is a subcommand");
    let variables = std::env::vars_os().collect();
    let Some(settings) = merge(daemon, &words[2..], &variables)? else { return Ok(words) };
    warn_of_unknown(daemon);
    if settings.get(CHECK).is_some_and(Setting::is_on) {
        let mut listed = settings.iter().filter(|(key, _)| *key != CHECK);
        listed.try_for_each(|(_, setting)| terminal::print_line(setting))?;
    }
    words.truncate(2);
    words.extend(settings.values().flat_map(Setting::words));
    Ok(words)
}

/// `None` if the words start no daemon: they ask for help or a subcommand, or clap will refuse them.
fn merge(daemon: &Command, words: &[OsString], variables: &Variables) -> Result<Option<Settings>> {
    let Some(mut settings) = from_flags(daemon, words) else { return Ok(None) };
    for arg in daemon.get_arguments().filter(|arg| is_settable(arg)) {
        if !settings.contains_key(key_of(arg)) {
            settings.extend(from_variable(daemon, arg, variables)?.map(Setting::keyed));
        }
    }
    let Some(path) = settings.get(CONFIG).and_then(|file| file.values.first().cloned()) else {
        return Ok(Some(settings));
    };
    for (key, setting) in file::read(daemon, Path::new(&path))? {
        settings.entry(key).or_insert(setting);
    }
    Ok(Some(settings))
}

fn from_flags(daemon: &Command, words: &[OsString]) -> Option<Settings> {
    // Values are judged later, with all the rest.
    let unjudged = |arg| match option::alone(arg) {
        switch if option::is_switch(arg) => switch,
        other => other.value_parser(clap::value_parser!(OsString)),
    };
    let lenient = Command::new("").no_binary_name(true).args(daemon.get_arguments().map(unjudged));
    let matches = lenient.disable_help_flag(true).try_get_matches_from(words).ok()?;
    let given = daemon.get_arguments().filter_map(|arg| {
        let id = arg.get_id().as_str();
        matches.value_source(id).filter(|source| *source == ValueSource::CommandLine)?;
        let values = matches.get_raw(id)?.map(Into::into).collect();
        Some(Setting::new(arg, values, "a flag".into()).keyed())
    });
    Some(given.collect())
}

/// The role is in the name, so that a variable that is meant for clients never reaches a daemon.
fn variable_of(role: &str, key: &str) -> String {
    format!("MAYFLY_{role}_{key}").to_uppercase().replace('-', "_")
}

/// Those of this process, which a node of a local fleet must not inherit.
pub fn variables_for(role: &str) -> impl Iterator<Item = OsString> {
    let prefix = variable_of(role, "");
    let names = std::env::vars_os().map(|(name, _)| name);
    names.filter(move |name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

/// An empty variable counts as unset. A list's items are separated by commas.
fn from_variable(daemon: &Command, arg: &Arg, variables: &Variables) -> Result<Option<Setting>> {
    let own = OsString::from(variable_of(daemon.get_name(), key_of(arg)));
    let mut names = std::iter::once(&*own).chain(arg.get_env());
    let found = names.find_map(|name| variables.get_key_value(name).filter(|(_, v)| !v.is_empty()));
    let Some((name, value)) = found else { return Ok(None) };
    let values = match value.to_str().filter(|_| option::is_list(arg)) {
        Some(list) => list.split(',').map(|item| item.trim().into()).collect(),
        None => vec![value.clone()],
    };
    let setting = Setting::new(arg, values, name.display().to_string());
    setting.check().with_context(|| format!("can't use {}", name.display()))?;
    Ok(Some(setting))
}

/// Not an error, since orchestrators make variables of their own from a service's name.
fn warn_of_unknown(daemon: &Command) {
    let (role, options) =
        (daemon.get_name(), daemon.get_arguments().filter(|arg| is_settable(arg)));
    let known = Vec::from_iter(options.map(|arg| variable_of(role, key_of(arg))));
    for name in variables_for(role).map(|name| name.display().to_string()) {
        if !known.contains(&name) {
            let hint = nearest(&name, known.iter().map(String::as_str));
            terminal::complain(format_args!("ignoring {name}; the nearest variable is {hint}"));
        }
    }
}
