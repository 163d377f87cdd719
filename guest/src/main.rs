//! The agent: PID 1 in every VM.
//!
//! ```text
//! boot ─► serve ─► Freeze ─► (snapshot) ─► in each clone: Prepare ─► Run, Run, ...
//!   │                 ▲                                                  │
//!   │                 └── after a start command, or to pause or fork ────┘
//!   └─ on any failure it exits, the kernel panics, and the VMM ends
//! ```

mod account;
mod archive;
mod boot;
mod build;
mod cgroup;
mod channel;
mod command;
mod exchange;
mod feed;
mod files;
mod freezer;
mod heap;
mod identity;
mod launcher;
mod layout;
mod metrics;
mod process;
mod root;
mod script;
mod service;
mod strict;
mod terminal;
mod tripwires;
mod trust;
mod tunnel;
mod watcher;

use std::time::Duration;

use anyhow::bail;

fn main() -> anyhow::Result<()> {
    let args: Vec<String> = std::env::args().collect();
    match args.as_slice() {
        [name, settings @ ..] if name == launcher::NAME => launcher::main(settings),
        // Anywhere else it would remount the machine's filesystems.
        _ if std::process::id() != 1 => bail!("the agent runs only as PID 1 of a Mayfly VM"),
        _ => {
            let disk = boot::boot()?;
            let runtime = tokio::runtime::Builder::new_current_thread()
                // An idle thread would be in the snapshot, and end in every clone.
                .thread_keep_alive(Duration::ZERO)
                .enable_all()
                .build()?;
            runtime.block_on(service::serve(disk))
        }
    }
}
