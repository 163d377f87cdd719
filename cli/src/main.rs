//! The `mayfly` binary.

mod audit;
mod backup;
mod batch;
mod config;
mod connect;
mod daemon;
mod dev;
mod doctor;
mod draft;
mod e2b;
mod egress;
mod files;
mod inventory;
mod kernel;
mod listing;
#[cfg(test)]
mod manual;
mod node;
mod options;
mod region;
mod report;
mod rollout;
mod run;
mod sandbox;
mod secret;
mod setup;
mod snapshot;
mod template;
mod tenant;
mod terminal;
mod units;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use mayfly_worker::{image, jail};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs untrusted code, each task in its own microVM
#[derive(Parser)]
#[command(name = "mayfly", version, mut_subcommands = connect::with_region)]
enum Cli {
    /// Run a command in a fresh VM
    Run(run::Args),
    /// Keep a VM, and run commands in it
    #[command(subcommand)]
    Sandbox(sandbox::Action),
    /// List or delete snapshots of sandboxes
    #[command(subcommand)]
    Snapshot(snapshot::Action),
    /// Build, list and delete root images of your own
    #[command(subcommand)]
    Template(template::Action),
    /// Run a file of tasks, each in a fresh VM
    #[command(subcommand)]
    Batch(batch::Action),
    /// Point E2B's SDKs at this fleet, and build the template of their code interpreter
    #[command(subcommand)]
    E2b(e2b::Action),
    /// Manage tenants, with their keys, grants and quotas
    #[command(subcommand)]
    Tenant(tenant::Action),
    /// Manage credentials that are added to a VM's requests, and never enter it
    #[command(subcommand)]
    Secret(secret::Action),
    /// Search, export or verify the log of what ran, what it reached, and what was changed
    Audit(audit::Args),
    /// List every key and agent label that can run code, and how far each can reach
    Inventory(listing::Listing),
    /// See and manage the fleet's schedulers and workers
    #[command(subcommand)]
    Node(node::Action),
    /// List, add and remove regions
    #[command(subcommand)]
    Region(region::Action),
    /// Add, list and revoke kernels and releases of Firecracker
    #[command(subcommand)]
    Kernel(kernel::Action),
    /// Change the guest kernel, the host kernel or Firecracker across the fleet
    #[command(subcommand)]
    Rollout(rollout::Action),
    /// Run a whole fleet on this machine, in the foreground
    Dev(dev::Args),
    /// Run a scheduler, or back one up
    Scheduler(daemon::scheduler::Args),
    /// Run a worker
    Worker(daemon::worker::Args),
    /// Check that this host can run VMs, and is fit for production
    Doctor(doctor::Args),
    /// Install what this host needs to run VMs: packages, Firecracker, the guest kernel and the base template
    Setup(setup::Args),
    /// Fetch the guest kernel and build the base template now, and print the cache's folder
    Prepare,
    /// Print a script that completes mayfly's commands and options in a shell
    Completions { shell: clap_complete::Shell },
    /// For benchmarks that drive a VM without a worker
    #[command(hide = true)]
    PrintAgent,
    #[command(name = jail::HELPER_COMMAND, hide = true)]
    JailHelper { settings: String },
}

fn main() -> ExitCode {
    // A daemon that has broken an invariant must stop and recover from disk, not limp on. As a
    // setting of the profile, this would have tests build every dependency a second time.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        run::tty::restore();
        report(panic);
        std::process::abort();
    }));
    let words = match config::arguments(Cli::command) {
        Ok(words) => words,
        Err(error) => {
            format!("{error:#}").lines().for_each(terminal::complain);
            return ExitCode::FAILURE;
        }
    };
    let outcome = match connect::parse(words) {
        Ok(Cli::Run(args)) => as_client(run::run(args)),
        Ok(Cli::Sandbox(action)) => as_client(sandbox::run(action)),
        Ok(Cli::Snapshot(action)) => as_client(snapshot::run(action)),
        Ok(Cli::Template(action)) => as_client(template::run(action)),
        Ok(Cli::Batch(action)) => as_client(batch::run(action)),
        Ok(Cli::E2b(action)) => as_client(e2b::run(action)),
        Ok(Cli::Tenant(action)) => as_client(tenant::run(action)),
        Ok(Cli::Secret(action)) => as_client(secret::run(action)),
        Ok(Cli::Audit(args)) => as_client(audit::run(args)),
        Ok(Cli::Inventory(listing)) => as_client(inventory::run(listing)),
        Ok(Cli::Node(action)) => as_client(node::run(action)),
        Ok(Cli::Region(action)) => as_client(region::run(action)),
        Ok(Cli::Kernel(action)) => as_client(kernel::run(action)),
        Ok(Cli::Rollout(action)) => as_client(rollout::run(action)),
        Ok(Cli::Dev(args)) => as_client(dev::run(args)),
        Ok(Cli::Scheduler(args)) => daemon::scheduler::run(args),
        Ok(Cli::Worker(args)) => daemon::worker::run(args),
        Ok(Cli::Doctor(args)) => doctor::run(args),
        Ok(Cli::Setup(args)) => setup::run(args),
        Ok(Cli::Completions { shell }) => print_completions(shell).map(success),
        Ok(Cli::Prepare) => {
            image::prepare().and_then(|cache| terminal::print_line(cache.display())).map(success)
        }
        Ok(Cli::PrintAgent) => {
            terminal::write(std::io::stdout(), daemon::worker::AGENT).map(success)
        }
        Ok(Cli::JailHelper { settings }) => jail::helper::main(&settings).map(success),
        Err(usage) if usage.use_stderr() && passes_on_a_status() => {
            let _ = usage.print();
            return ExitCode::from(run::FAILED);
        }
        Err(usage) => usage.exit(),
    };
    outcome.unwrap_or_else(|error| {
        if terminal::is_broken_pipe(&error) {
            return ExitCode::from(terminal::BROKEN_PIPE);
        }
        terminal::complain(format_args!("{error:#}"));
        if error.is::<template::Interrupted>() {
            return ExitCode::from(run::signals::INTERRUPTED);
        }
        ExitCode::from(if passes_on_a_status() { run::FAILED } else { 1 })
    })
}

fn success((): ()) -> ExitCode {
    ExitCode::SUCCESS
}

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    // The generator would offer hidden commands, and panics on a closed pipe.
    let all = Cli::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut cli =
        clap::Command::new("mayfly").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut cli, "mayfly", &mut script);
    terminal::write(std::io::stdout(), &script)
}

/// Whether the exit status is a guest command's, which our own failures must not be taken for.
/// This reads the raw arguments because it is also asked when they don't parse.
fn passes_on_a_status() -> bool {
    let word =
        |index, expected| std::env::args_os().nth(index).is_some_and(|word| word == expected);
    word(1, "run") || word(1, "sandbox") && (word(2, "exec") || word(2, "shell"))
}

/// One thread starts faster than a pool, and a client needs no more.
fn as_client(command: impl Future<Output = Result<ExitCode>>) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(command);
    // A read of stdin or a write to stdout may be blocked for ever.
    runtime.shutdown_background();
    outcome
}
