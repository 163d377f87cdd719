//! The `watch` operation, which prints changes as they come or keeps them until it is polled.

use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use mayfly_proto::guest::FileChange;
use mayfly_proto::guest::file_report::Report;
use mayfly_proto::limits::OUTPUT_BYTES;
use mayfly_proto::process::PollMark;
use mayfly_proto::types::Empty;
use rustix::event::{PollFd, PollFlags};

use super::{Files, entry, framed};
use crate::watcher::Watcher;

/// Past this, what waits for a poll gives way to one `overflow`.
const MAX_KEPT_BYTES: usize = 4 << 20;
/// Enough reads to empty the kernel's queue. A flood of changes holds a poll up no longer.
const MAX_READS_PER_POLL: usize = 512;

impl<W: Write> Files<'_, W> {
    pub(super) fn watch(&mut self, top: &Path, options: &[String]) -> Result<()> {
        let has = |option| options.iter().any(|given| given == option);
        if !top.metadata()?.is_dir() {
            bail!(io::Error::from(ErrorKind::NotADirectory));
        }
        let mut watcher = Watcher::new(top.into(), has("--recursive"))?;
        let (tables, with_entries) = (&self.tables, has("--entries"));
        let describe = |(event, path): (&str, PathBuf)| {
            let is_there = !matches!(event, "remove" | "rename");
            framed(Report::Change(FileChange {
                event: event.into(),
                path: path.strip_prefix(top).unwrap_or(&path).to_string_lossy().into(),
                entry: (with_entries && is_there).then(|| entry::of(&path, tables).ok()).flatten(),
            }))
        };
        // Past a command's limit its output is dropped, and only its end would tell of that.
        let mut room = OUTPUT_BYTES.default / 2;
        let mut print = |bytes: &[u8]| -> Result<()> {
            room = room.saturating_sub(bytes.len() as u64);
            ensure!(room > 0, "one watcher can report no more changes; start another");
            self.out.write_all(bytes)?;
            Ok(self.out.flush()?)
        };
        let caught_up = framed(Report::CaughtUp(Empty {}));
        print(&caught_up)?;
        if !has("--polled") {
            while !watcher.is_over() {
                print(&Vec::from_iter(watcher.next_changes()?.into_iter().flat_map(describe)))?;
            }
            return Ok(());
        }
        let (mut kept, mut reads) = (Vec::new(), 0);
        loop {
            let [has_changes, is_polled] = wait_for_either(&watcher.inotify, &io::stdin())?;
            // Changes go first, so that a poll hears of all that happened before it.
            if has_changes && reads < MAX_READS_PER_POLL {
                reads += usize::from(is_polled);
                kept.extend(watcher.next_changes()?.into_iter().flat_map(describe));
                if kept.len() > MAX_KEPT_BYTES {
                    kept = describe(("overflow", top.into()));
                }
                continue;
            }
            // Not through `Stdin`, whose buffer would hide the next poll.
            let mut mark = PollMark::default();
            if rustix::io::read(io::stdin(), &mut mark)? < mark.len() {
                return Ok(());
            }
            print(&[&mark[..], &std::mem::take(&mut kept), &caught_up].concat())?;
            reads = 0;
        }
    }
}

/// Says which of them can be read.
fn wait_for_either(first: &impl AsFd, second: &impl AsFd) -> io::Result<[bool; 2]> {
    let mut both = [PollFd::new(first, PollFlags::IN), PollFd::new(second, PollFlags::IN)];
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut both, None))?;
    Ok(both.map(|one| !one.revents().is_empty()))
}
