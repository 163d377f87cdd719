//! The agent: PID 1 in every VM.
//!
//! ```text
//! boot ─► serve ─► Settle ─► (snapshot) ─► in each clone: Prepare ─► Run, Run, ...
//!   └─ on any failure it exits, the kernel panics, and the VMM ends
//! ```

mod archive;
mod boot;
mod cgroup;
mod channel;
mod command;
mod exchange;
mod identity;
mod launcher;
mod process;
mod service;
mod strict;
mod tripwires;
mod trust;

use anyhow::bail;

fn main() -> anyhow::Result<()> {
    let args: Vec<String> = std::env::args().collect();
    match args.as_slice() {
        [name, settings @ ..] if name == launcher::NAME => launcher::main(settings),
        // Anywhere else it would remount the machine's filesystems.
        _ if std::process::id() != 1 => bail!("the agent runs only as PID 1 of a Mayfly VM"),
        _ => {
            boot::boot()?;
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(service::serve())
        }
    }
}
