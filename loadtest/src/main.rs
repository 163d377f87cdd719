//! Measures Mayfly, each figure beside a baseline from the same run.

mod batches;
mod by_hand;
mod cluster;
mod crowds;
mod dashboard;
mod dev;
mod e2b;
mod egress;
mod etcd;
mod faults;
mod heard;
mod load;
mod measure;
mod miss;
mod network;
mod nomad;
mod open_loop;
mod overload;
mod plot;
mod pools;
mod process;
mod python;
mod rollout;
mod samples;
mod sandboxes;
mod simulated;
mod singles;
mod soak;
mod start;
mod timed;
mod work;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;

use self::measure::Measure;

const ALL: [&str; 14] = [
    "load --through=run,submit,cli,e2b,python",
    "start",
    "miss",
    "crowds",
    "batches",
    "scale",
    "singles",
    "overload",
    "faults",
    "egress",
    "sandboxes",
    "python",
    "e2b",
    "dashboard",
];

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    suite: Suite,
    /// Print a JSON array
    #[arg(long, global = true, overrides_with = "json")]
    json: bool,
    /// Also draw the latencies, as SVG
    #[arg(long, global = true, value_name = "FILE")]
    plot: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Suite {
    /// Every suite but `rollout` and `soak`, at its default size
    All,
    /// Open-loop load through each interface, here or on a fleet that already runs
    Load(load::Args),
    /// From a request to the first output, on real VMs; it takes root or sudo
    Start(start::Args),
    /// The same when the pool is empty
    Miss(miss::Args),
    /// A burst of real VMs, and how many a second one host sustains
    Crowds(crowds::Args),
    /// Throughput and memory of three replicas, with simulated workers
    Batches(batches::Args),
    /// What a task costs with ten times those workers and tasks
    Scale(batches::Args),
    /// Ten times what the fleet can run, and readers that stall, with simulated workers
    Overload(overload::Args),
    /// Single submissions from many clients, against etcd
    Singles(singles::Args),
    /// How soon service is back after each kind of fault
    Faults(faults::Args),
    /// The egress proxy against a direct link; it takes root or sudo
    Egress(egress::Args),
    /// Pauses, forks, idle memory and file transfer, on real VMs; it takes root or sudo
    Sandboxes(sandboxes::Args),
    /// The Python client's `map` against the Rust client, with simulated workers
    Python(python::Args),
    /// A sandbox and its first command through E2B's API against gRPC, on real VMs
    E2b(e2b::Args),
    /// Starts before, during and after a rollout of the guest kernel, on real VMs
    Rollout(rollout::Args),
    /// Mixed work on real VMs under random faults, and what that leaks; it takes root or sudo
    Soak(soak::Args),
    /// The dashboard's calls after a large batch, with simulated workers
    Dashboard(batches::Args),
    #[command(hide = true)]
    ChannelBaseline(by_hand::Args),
    #[command(hide = true)]
    SnapshotBaseline(by_hand::Args),
    #[command(hide = true)]
    ByHand(by_hand::Args),
    #[command(hide = true)]
    CrowdBaseline {
        vms: u16,
        #[command(flatten)]
        args: by_hand::Args,
    },
    #[command(hide = true)]
    Workers(simulated::Args),
}

fn main() -> Result<()> {
    let Cli { suite, json, plot } = Cli::parse();
    let words: Vec<_> = std::env::args().skip(1).collect();
    match suite {
        Suite::ByHand(args) => by_hand::main(&args, by_hand::serve),
        Suite::ChannelBaseline(args) => by_hand::main(&args, sandboxes::baseline::print_channels),
        Suite::SnapshotBaseline(args) => by_hand::main(&args, sandboxes::baseline::print_snapshot),
        Suite::CrowdBaseline { vms, args } => {
            by_hand::main(&args, async |factory| crowds::print_baseline(factory, vms).await)
        }
        Suite::Workers(args) => block_on(simulated::main(&args)),
        suite => {
            // The isolated copy only hands its measures to the one that prints them.
            let must_pass = matches!(suite, Suite::Soak(_)) && !network::is_isolated();
            let measures = run(suite, &words)?;
            measure::print(&measures, json)?;
            ensure!(!must_pass || !measures.iter().any(Measure::is_missed), "a target was missed");
            plot.map_or(Ok(()), |file| plot::draw(&measures, &file))
        }
    }
}

/// `words` are the arguments that name `suite`.
fn run(suite: Suite, words: &[String]) -> Result<Vec<Measure>> {
    match suite {
        Suite::Load(args) => load::run(&args),
        Suite::Start(args) => network::isolated_with_vms(words, || start::run(&args)),
        Suite::Miss(args) => miss::run(&args),
        Suite::Crowds(args) => crowds::run(&args),
        Suite::E2b(args) => e2b::run(&args),
        Suite::Python(args) => python::run(&args, words),
        Suite::Rollout(args) => rollout::run(&args),
        Suite::Batches(args) => network::isolated(words, || block_on(batches::run(&args))),
        Suite::Scale(args) => network::isolated(words, || block_on(batches::scale(&args))),
        Suite::Overload(args) => network::isolated(words, || block_on(overload::run(&args))),
        Suite::Dashboard(args) => network::isolated(words, || block_on(dashboard::run(&args))),
        Suite::Singles(args) => network::isolated(words, || block_on(singles::run(&args))),
        Suite::Faults(args) => network::isolated(words, || block_on(faults::run(&args))),
        Suite::Soak(args) => network::isolated_with_vms(words, || block_on(soak::run(&args))),
        Suite::Egress(args) => network::isolated_with_vms(words, || egress::run(&args)),
        Suite::Sandboxes(args) => network::isolated_with_vms(words, || sandboxes::run(&args)),
        _ => {
            let each = ALL.into_iter().map(|line| {
                let words = Vec::from_iter(line.split(' ').map(String::from));
                run(Cli::parse_from([""].into_iter().chain(line.split(' '))).suite, &words)
            });
            Ok(each.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
        }
    }
}

/// One thread, so that the load takes as little as it can from what it measures.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// The `mayfly` that was built with this program.
fn mayfly() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("mayfly"))
}

/// Not in /tmp, which is often held in memory, where a sync costs nothing.
fn scratch() -> Result<tempfile::TempDir> {
    Ok(tempfile::TempDir::with_prefix_in("mayfly-loadtest-", "/var/tmp")?)
}
