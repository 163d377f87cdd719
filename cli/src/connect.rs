//! The fleet that the environment names, and the regions of it that a command is for.

use std::ffi::OsString;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use clap::{Arg, ArgMatches, Command, Parser};
use mayfly_client::{Client, Config};
use mayfly_proto::public::Wish;

const REGION: &str = "wished_regions";
/// These call no fleet.
const LOCAL_COMMANDS: [&str; 6] = ["worker", "dev", "doctor", "setup", "prepare", "completions"];

static FLAG: OnceLock<Wish> = OnceLock::new();

/// Gives `--region` to each of the top commands that calls a fleet.
pub fn with_region(command: Command) -> Command {
    let region = Arg::new(REGION)
        .long("region")
        .value_name("NAME")
        .value_parser(|text: &str| text.parse::<Wish>())
        .help("The region to use; for new work, a list such as eu,us [default: MAYFLY_REGION]")
        .help_heading("Regions")
        .global(true);
    match command.get_name() {
        "scheduler" => command.mut_subcommand("backup", |backup| backup.arg(region)),
        name if LOCAL_COMMANDS.contains(&name) || command.is_hide_set() => command,
        _ => command.arg(region),
    }
}

/// Parses a command line, and keeps its `--region` for [`config`].
pub fn parse<Cli: Parser>(words: Vec<OsString>) -> Result<Cli, clap::Error> {
    let matches = Cli::command().try_get_matches_from(words)?;
    let mut levels = std::iter::successors(Some(&matches), |outer| Some(outer.subcommand()?.1));
    let flag = |level: &ArgMatches| level.try_get_one::<Wish>(REGION).ok()?.cloned();
    if let Some(wish) = levels.find_map(flag) {
        FLAG.get_or_init(|| wish);
    }
    Cli::from_arg_matches(&matches)
}

pub fn wish() -> Result<Wish> {
    Ok(FLAG.get().cloned().map_or_else(Config::wish_from_env, Ok)?)
}

/// Whatever it starts stays in one region, beside what it stores.
pub fn client() -> Result<Client> {
    let config = config()?;
    Ok(Client::new(&Config { wish: config.wish.first_only(), ..config })?)
}

pub fn config() -> Result<Config> {
    let config = Config::from_env()?.context(
        "MAYFLY_URL is not set; set it to a fleet's URL, or start a local fleet with `mayfly dev` \
         and source its env file",
    )?;
    Ok(Config { wish: wish()?, ..config })
}
