//! What has been heard from the agent about one command, none of it believed beyond its bounds.
//!
//! The agent enforces the command's limits. Root in the guest can subvert it, so each phase also
//! has a deadline here, past which the whole VM ends.

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use mayfly_proto::flow::{INPUTS, OUTPUTS, PerStream, WINDOW};
use mayfly_proto::guest::GuestFrame;
use mayfly_proto::process::CANCELLED;
use mayfly_proto::types::{Ack, Chunk, Command, Exit, Outcome, Stream};
use tokio::time::Instant;

use super::now_us;
use super::spool::Spool;

/// How long files may stand still on their way in or out.
pub const FILES_PATIENCE: Duration = Duration::from_secs(120);
const SLOWEST_PACKING_BYTES_PER_SECOND: u64 = 256 << 10;
const LONGEST_PACKING_SECONDS: u64 = 900;
const MAX_REASON_CHARS: usize = 500;

/// Why a VM can't go on.
pub struct Fatal(pub Exit);

pub fn broke_protocol(how: impl std::fmt::Display) -> Fatal {
    Fatal(Exit::because(Outcome::Crashed, format!("the guest's agent broke protocol: {how}")))
}

pub fn shorten(text: &str) -> String {
    text.chars().take(MAX_REASON_CHARS).collect()
}

pub struct Transcript<'a> {
    spool: &'a Spool,
    files: PerStream<Option<File>>,
    /// The most that each output may hold, and how much of each input has been sent.
    bounds: PerStream<u64>,
    heard: PerStream<u64>,
    acked: PerStream<u64>,
    timeout: Duration,
    output_paths: usize,
    /// While files are being copied in: when they last moved.
    unpacking: Option<Instant>,
    /// Time that the worker was away is not held against the command.
    running: Instant,
    packing: Option<Instant>,
    pub cancelled: Option<Instant>,
}

impl<'a> Transcript<'a> {
    pub fn new(spool: &'a Spool, command: &Command, max_files_out: u64) -> Self {
        let mut bounds = PerStream::default();
        bounds[Stream::Stdout] = command.max_output;
        bounds[Stream::Stderr] = command.max_output;
        bounds[Stream::FilesOut] = if command.sends_files() { max_files_out } else { 0 };
        Self {
            spool,
            files: PerStream::default(),
            bounds,
            heard: spool.progress.borrow().offsets,
            acked: spool.progress.borrow().offsets,
            timeout: Duration::from_millis(command.timeout_ms),
            output_paths: command.outputs.len(),
            unpacking: command.stream_files.then(Instant::now),
            running: Instant::now(),
            packing: None,
            cancelled: spool.cancel.is_cancelled().then(Instant::now),
        }
    }

    /// When the current phase must be over, and what it means if it is not.
    pub fn deadline(&self) -> (Instant, fn() -> Exit) {
        if let Some(cancelled) = self.cancelled {
            (cancelled, || {
                Exit::because(Outcome::Crashed, "the guest did not stop a cancelled command")
            })
        } else if let Some(packing) = self.packing {
            let packed = self.spool.progress.borrow().offsets[Stream::FilesOut];
            let earned = Duration::from_secs(
                (packed / SLOWEST_PACKING_BYTES_PER_SECOND).min(LONGEST_PACKING_SECONDS),
            );
            (packing + FILES_PATIENCE + earned, || {
                Exit::because(Outcome::Crashed, "the guest did not send the output files")
            })
        } else if let Some(moved) = self.unpacking {
            (moved + FILES_PATIENCE, || {
                Exit::because(Outcome::Cancelled, "the input files stopped arriving")
            })
        } else {
            (self.running + self.timeout + self.spool.progress.borrow().excused, || {
                Exit::because(Outcome::Timeout, "the guest did not stop the command")
            })
        }
    }

    pub fn note_input(&mut self, chunk: &Chunk) {
        let sent = &mut self.bounds[chunk.stream()];
        if chunk.next_offset() > *sent {
            *sent = chunk.next_offset();
            if chunk.stream() == Stream::FilesIn {
                self.unpacking = self.unpacking.map(|_| Instant::now());
            }
        }
    }

    pub fn ack_due(&self) -> Option<Ack> {
        let stored = self.heard;
        let stream = OUTPUTS
            .into_iter()
            .find(|&stream| stored[stream] - self.acked[stream] >= WINDOW / 4)?;
        Some(Ack { stream: stream.into(), offset: stored[stream] })
    }

    pub fn take_ack(&mut self) -> Option<Ack> {
        self.ack_due().inspect(|ack| self.acked[ack.stream()] = ack.offset)
    }

    /// `find_room` says whether the sandbox may store this many more bytes.
    pub fn hear(
        &mut self,
        frame: GuestFrame,
        find_room: impl Fn(u64) -> bool,
    ) -> Result<Option<Exit>, Fatal> {
        let mut progress = self.spool.progress.borrow().clone();
        if let Some(running_us) = frame.running_us.filter(|_| progress.start_us == 0) {
            progress.start_us = self.age_us().saturating_sub(running_us).max(1);
        }
        if frame.running_us.is_some() && self.unpacking.take().is_some() {
            self.running = Instant::now();
        }
        if frame.packing && self.bounds[Stream::FilesOut] > 0 {
            self.packing.get_or_insert_with(Instant::now);
        }
        for ack in frame.input_acks.iter().filter(|ack| INPUTS.contains(&ack.stream())) {
            progress.offsets[ack.stream()] =
                ack.offset.clamp(progress.offsets[ack.stream()], u64::MAX / 2);
        }
        for chunk in frame.output {
            let stream = chunk.stream();
            if !OUTPUTS.contains(&stream) || chunk.next_offset() > self.bounds[stream] {
                return Err(broke_protocol("it sent output past the limit"));
            }
            self.heard[stream] = self.heard[stream].max(chunk.next_offset());
            if progress.cut {
                continue;
            }
            let data = chunk.after(progress.offsets[stream]).map_err(broke_protocol)?;
            if !find_room(data.len() as u64) {
                progress.cut = true;
                continue;
            }
            self.store(stream, &data).map_err(|error| {
                Fatal(Exit::because(
                    Outcome::InfraError,
                    format!("the worker can't store output: {error}"),
                ))
            })?;
            progress.offsets[stream] += data.len() as u64;
        }
        self.spool.progress.send_if_modified(|old| {
            let moved = old.offsets != progress.offsets;
            (old.offsets, old.start_us, old.cut) =
                (progress.offsets, progress.start_us, progress.cut);
            moved
        });
        frame.exit.map(|exit| self.vet(exit)).transpose()
    }

    fn store(&mut self, stream: Stream, data: &[u8]) -> std::io::Result<()> {
        let file = match &mut self.files[stream] {
            Some(file) => file,
            none => none
                .insert(File::options().create(true).append(true).open(self.spool.path(stream))?),
        };
        file.write_all(data)
    }

    fn age_us(&self) -> u64 {
        now_us().saturating_sub(self.spool.accepted_unix_us)
    }

    fn vet(&self, mut exit: Exit) -> Result<Exit, Fatal> {
        match (exit.outcome(), exit.exit_code, exit.signal) {
            (Outcome::Exited, Some(0..=255), None)
            | (Outcome::Signaled, None, Some(1..=64))
            | (Outcome::Timeout | Outcome::Oom | Outcome::Crashed, None, None) => {}
            (Outcome::Cancelled, None, None) if self.cancelled.is_some() => {
                exit.reason = CANCELLED.into();
            }
            _ => return Err(broke_protocol("it reported an end that it can't have had")),
        }
        exit.reason = shorten(&exit.reason);
        exit.truncated |= self.spool.progress.borrow().cut;
        exit.run_us = exit.run_us.min(self.age_us());
        exit.missing_outputs.retain(|&index| (index as usize) < self.output_paths);
        exit.missing_outputs.truncate(self.output_paths);
        Ok(exit)
    }
}

#[cfg(test)]
mod tests {
    use mayfly_proto::id::CommandId;

    use super::*;

    fn spool_in(folder: &tempfile::TempDir) -> Spool {
        Spool::new(folder.path(), CommandId::main(), Vec::new(), 0, Default::default()).0
    }

    fn hear(frame: GuestFrame) -> Outcome {
        let folder = tempfile::tempdir().unwrap();
        let spool = spool_in(&folder);
        let command = Command { max_output: 4, ..Command::default() };
        match Transcript::new(&spool, &command, 100).hear(frame, |bytes| bytes < 4) {
            Ok(exit) => exit.unwrap_or_default().outcome(),
            Err(Fatal(exit)) => exit.outcome(),
        }
    }

    #[test]
    fn a_guest_can_claim_no_fault_of_the_fleet_or_the_caller() {
        let claim = |exit| hear(GuestFrame { exit: Some(exit), ..GuestFrame::default() });
        assert_eq!(claim(Exit::with_code(3)), Outcome::Exited);
        assert_eq!(claim(Exit::with_code(256)), Outcome::Crashed);
        assert_eq!(claim(Exit::default()), Outcome::Crashed);
        assert_eq!(claim(Exit::because(Outcome::InfraError, "")), Outcome::Crashed);
        assert_eq!(claim(Exit::because(Outcome::Cancelled, "")), Outcome::Crashed);
    }

    #[test]
    fn output_stays_within_its_stream_and_limit() {
        let send = |stream, offset, data: &'static str| {
            let output = vec![Chunk::new(stream, offset, data.into())];
            hear(GuestFrame { output, exit: Some(Exit::with_code(0)), ..GuestFrame::default() })
        };
        assert_eq!(send(Stream::Stdout, 0, "1234"), Outcome::Exited);
        assert_eq!(send(Stream::Stdout, 0, "12345"), Outcome::Crashed);
        assert_eq!(send(Stream::Stdout, 1, "2"), Outcome::Crashed);
        assert_eq!(send(Stream::FilesOut, 0, "1"), Outcome::Crashed);
        assert_eq!(send(Stream::Stdin, 0, "1"), Outcome::Crashed);
    }

    #[test]
    fn output_that_finds_no_room_is_dropped_from_there_on() {
        let folder = tempfile::tempdir().unwrap();
        let spool = spool_in(&folder);
        let chunks = [(0, "ab"), (2, "cdef"), (6, "g")]
            .map(|(offset, data)| Chunk::new(Stream::Stdout, offset, data.into()));
        let frame = GuestFrame {
            output: chunks.into(),
            exit: Some(Exit::with_code(0)),
            ..GuestFrame::default()
        };
        let command = Command { max_output: 100, ..Command::default() };
        let exit = Transcript::new(&spool, &command, 0)
            .hear(frame, |bytes| bytes < 4)
            .ok()
            .flatten()
            .unwrap();
        assert_eq!((exit.exit_code, exit.truncated), (Some(0), true));
        assert_eq!(std::fs::read(spool.path(Stream::Stdout)).unwrap(), b"ab");
    }

    #[test]
    fn a_mangled_frame_never_blames_the_fleet_or_passes_a_limit() {
        let output =
            [(Stream::Stdout, 0), (Stream::Stdout, 2), (Stream::Stderr, 0), (Stream::FilesOut, 0)]
                .map(|(stream, offset)| Chunk::new(stream, offset, "abc".into()));
        let frame = GuestFrame {
            output: output.into(),
            input_acks: vec![Ack { stream: Stream::Stdin.into(), offset: 9 }],
            running_us: Some(7),
            exit: Some(Exit { missing_outputs: vec![0], ..Exit::with_code(1) }),
            ..GuestFrame::default()
        };
        let command = Command { max_output: 5, outputs: vec!["out".into()], ..Command::default() };
        mayfly_fuzz::fuzz(5000, &[prost::Message::encode_to_vec(&frame)], |bytes| {
            let Ok(frame) = prost::Message::decode(bytes) else { return };
            let folder = tempfile::tempdir().unwrap();
            let spool = spool_in(&folder);
            let exit = match Transcript::new(&spool, &command, 5).hear(frame, |_| true) {
                Ok(exit) => exit.unwrap_or(Exit::with_code(0)),
                Err(Fatal(exit)) => exit,
            };
            let barred = [Outcome::Unspecified, Outcome::InfraError, Outcome::Cancelled];
            assert!(!barred.contains(&exit.outcome()), "{exit:?}");
            assert!(exit.missing_outputs.is_empty() || exit.missing_outputs == [0]);
            for stream in OUTPUTS {
                let stored = std::fs::metadata(spool.path(stream)).map_or(0, |file| file.len());
                assert!(stored <= 5);
            }
        });
    }
}
