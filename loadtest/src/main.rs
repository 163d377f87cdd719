//! Measures Mayfly, each figure beside a baseline from the same run.

mod by_hand;
mod dev;
mod measure;
mod start;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    suite: Suite,
    /// Print a JSON array
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Suite {
    /// Every suite, at its default size
    All,
    /// From a request to the first output, on real VMs
    Start(start::Args),
    #[command(hide = true)]
    ByHand(by_hand::Args),
}

fn main() -> Result<()> {
    let Cli { suite, json } = Cli::parse();
    let measures = match suite {
        Suite::All => start::run(&defaults())?,
        Suite::Start(args) => start::run(&args)?,
        Suite::ByHand(args) => return by_hand::main(&args),
    };
    measure::print(&measures, json)
}

fn defaults<T: Parser>() -> T {
    T::parse_from([""])
}

/// The `mayfly` that was built with this program.
fn mayfly() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("mayfly"))
}

/// Not in /tmp, which is often held in memory, where a sync costs nothing.
fn scratch() -> Result<tempfile::TempDir> {
    Ok(tempfile::TempDir::with_prefix_in("mayfly-loadtest-", "/var/tmp")?)
}
