//! Findable commands, which any caller may look up, attach to and feed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use mayfly_proto::fleet::{self, ProcessQuery};
use mayfly_proto::flow::PerStream;
use mayfly_proto::process::MAX_FEED_BYTES;
use mayfly_proto::types::{Command, Feed};
use parking_lot::Mutex;
use tonic::Status;

use super::Sandbox;
use super::journal::{ProcessRecord, Record};
use super::spool::Spool;
use super::turns::Turns;

/// Of a listed command's arguments, and again of its environment and its folder.
const MAX_LISTED_BYTES: usize = 16 << 10;

pub struct Process {
    /// What a caller must know to find it and talk to it.
    pub outline: Command,
    /// The same with what a listing shows, while it runs.
    details: Mutex<Command>,
    pub delivered: Mutex<PerStream<u64>>,
    /// A caller has all of the output, which goes once the others have left too.
    is_taken: AtomicBool,
    turns: Turns,
}

/// Takes as much of `text` as there is room for.
fn fit(text: &str, room: &mut usize) -> Option<String> {
    *room = room.checked_sub(size_of::<String>())?;
    let kept = &text[..text.floor_char_boundary(*room)];
    *room -= kept.len();
    Some(kept.into())
}

impl Process {
    pub fn of(command: &Command) -> Option<Box<Self>> {
        let Command { findable: true, terminal, builtin, open_stdin, .. } = *command else {
            return None;
        };
        let tag = command.tag.clone();
        let outline =
            Command { findable: true, tag, terminal, builtin, open_stdin, ..Command::default() };
        let [mut for_argv, mut for_env, mut for_cwd] = [MAX_LISTED_BYTES; 3];
        let whole = |(name, value): (&String, &String)| {
            for_env = for_env.checked_sub(2 * size_of::<String>() + name.len() + value.len())?;
            Some((name.clone(), value.clone()))
        };
        let details = Command {
            argv: command.argv.iter().map_while(|word| fit(word, &mut for_argv)).collect(),
            env: command.env.iter().filter_map(whole).collect(),
            cwd: fit(&command.cwd, &mut for_cwd).unwrap_or_default(),
            ..outline.clone()
        };
        Some(Box::new(Self {
            outline,
            details: details.into(),
            delivered: Mutex::default(),
            is_taken: false.into(),
            turns: Turns::default(),
        }))
    }

    pub fn forget_details(&self) {
        *self.details.lock() = Command::default();
    }
}

impl Spool {
    pub(super) fn process_record(&self) -> Option<(String, ProcessRecord)> {
        let (process, pid) = (self.process.as_ref()?, self.progress.borrow().pid);
        let delivered = Some((*process.delivered.lock()).into());
        Some((
            self.id.to_string(),
            ProcessRecord { pid, outline: Some(process.outline.clone()), delivered },
        ))
    }
}

impl Sandbox {
    /// If this fails, the agent repeats the pid, and some output may be sent again.
    fn note_process(&self, spool: &Spool) {
        if let Some(record) = spool.process_record() {
            drop(self.journal.append(&Record { processes: [record].into(), ..Record::default() }));
        }
    }

    /// Only the guest's first word on it counts.
    pub(super) fn note_pid(&self, spool: &Spool, pid: u32) {
        if pid != 0 && spool.process.is_some() && spool.progress.borrow().pid == 0 {
            spool.progress.send_modify(|progress| progress.pid = pid);
            self.note_process(spool);
        }
    }

    pub fn find_processes(&self, query: &ProcessQuery) -> Vec<fleet::Process> {
        let lists_all = query.pid.is_none() && query.tag.is_none();
        let fits = |spool: &&Arc<Spool>| {
            let Some(process) = &spool.process else { return false };
            let progress = spool.progress.borrow();
            progress.pid != 0
                && (progress.exit.is_none() || !lists_all && !progress.released)
                && query.pid.is_none_or(|pid| pid == progress.pid)
                && query.tag.as_ref().is_none_or(|tag| *tag == process.outline.tag)
        };
        let mut found = Vec::from_iter(self.commands.lock().by_id.values().filter(fits).cloned());
        found.sort_by_cached_key(|it| (it.progress.borrow().exit.is_none(), it.accepted_unix_us));
        let describe = |spool: &Arc<Spool>| {
            let (info, process) = (Some(spool.info()), spool.process.as_ref()?);
            let command =
                if lists_all { process.details.lock().clone() } else { process.outline.clone() };
            let delivered = Some((*process.delivered.lock()).into());
            Some(fleet::Process { info, command: Some(command), delivered })
        };
        let skipped = if lists_all { 0 } else { found.len().saturating_sub(1) };
        found[skipped..].iter().filter_map(describe).collect()
    }

    pub async fn feed(&self, spool: &Spool, feed: Feed) -> Result<(), Status> {
        let process = spool.process.as_ref().filter(|process| process.outline.open_stdin);
        let process =
            process.ok_or_else(|| Status::failed_precondition("the process has no stdin"))?;
        if feed.data.len() > MAX_FEED_BYTES {
            return Err(Status::invalid_argument("stdin comes in pieces of at most 256 KiB"));
        }
        let _turn = process.turns.take(feed.sender, feed.more).await;
        self.pass_on(feed).await
    }

    /// For a caller that has all of a command's output.
    pub fn take_output(&self, spool: &Spool) {
        match &spool.process {
            Some(process) => {
                process.is_taken.store(spool.progress.borrow().exit.is_some(), Ordering::SeqCst)
            }
            None => self.release(spool),
        }
    }

    pub fn detach(&self, spool: &Spool) {
        spool.attached.send_modify(|count| *count -= 1);
        let is_taken = spool.process.as_ref().is_some_and(|it| it.is_taken.load(Ordering::SeqCst));
        if is_taken && *spool.attached.borrow() == 0 {
            self.release(spool);
        } else if !is_taken {
            self.note_process(spool);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_holds_a_bounded_part_of_a_long_command() {
        let long = "é".repeat(MAX_LISTED_BYTES);
        let command = Command {
            argv: vec!["sh".into(), long.clone(), "more".into()],
            env: [("LONG".into(), long), ("SHORT".into(), "1".into())].into(),
            findable: true,
            ..Command::default()
        };
        let Command { argv, env, .. } = Process::of(&command).unwrap().details.into_inner();
        assert!(argv.len() == 2 && (16_000..MAX_LISTED_BYTES).contains(&argv[1].len()));
        assert_eq!(Vec::from_iter(env.into_keys()), ["SHORT"]);
    }
}
