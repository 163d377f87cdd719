//! One command's input, output and end, kept between its VM and whoever is attached.
//!
//! Output goes to files, so that a slow or absent reader holds up nothing and loses nothing.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use mayfly_proto::flow::{
    BATCH, FILES_IN_WINDOW, INPUTS, MAX_CHUNK, OUTPUTS, PerStream, QUEUED_CHUNKS,
};
use mayfly_proto::id::CommandId;
use mayfly_proto::types::{Chunk, CommandInfo, Exit, Nudge, Stream};
use rustix::buffer::spare_capacity;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::processes::Process;

#[derive(Clone, Default)]
pub struct Progress {
    /// Bytes stored of each output, and bytes that the command has taken of each input.
    pub offsets: PerStream<u64>,
    pub start_us: u64,
    /// Zero until a findable command has started.
    pub pid: u32,
    pub exit: Option<Exit>,
    /// The caller has it all, and the output has been deleted.
    pub released: bool,
    /// The sandbox ran out of room for output, and the rest is dropped.
    pub cut: bool,
    /// Time past its limit that the command may take, since its caller was cut off.
    pub excused: Duration,
    /// How often its stream to the VM has been dropped, with any input that was on its way.
    pub breaks: u32,
}

pub struct Spool {
    pub id: CommandId,
    pub argv: Vec<String>,
    pub accepted_unix_us: u64,
    folder: PathBuf,
    /// For a command that is findable.
    pub process: Option<Box<Process>>,
    pub progress: watch::Sender<Progress>,
    pub cancel: CancellationToken,
    /// How many callers are attached.
    pub attached: watch::Sender<usize>,
    input: mpsc::Sender<Chunk>,
    /// Apart from the input, which may be held up for ever.
    nudges: mpsc::Sender<Nudge>,
}

/// What is on its way to a command.
pub struct Mailbox {
    pub chunks: mpsc::Receiver<Chunk>,
    pub nudges: mpsc::Receiver<Nudge>,
}

impl Mailbox {
    pub fn close(&mut self) {
        self.chunks.close();
        self.nudges.close();
    }
}

pub fn file_name(id: &CommandId, stream: Stream) -> String {
    format!("{id}.{}", stream as i32)
}

impl Spool {
    pub fn new(
        folder: &Path,
        id: CommandId,
        argv: Vec<String>,
        accepted_unix_us: u64,
        progress: Progress,
    ) -> (Self, Mailbox) {
        let ((input, chunks), (nudger, nudges)) = (mpsc::channel(QUEUED_CHUNKS), mpsc::channel(16));
        let (progress, cancel, attached) =
            (watch::Sender::new(progress), CancellationToken::new(), watch::Sender::new(0));
        (
            Self {
                id,
                argv,
                accepted_unix_us,
                folder: folder.into(),
                process: None,
                progress,
                cancel,
                attached,
                input,
                nudges: nudger,
            },
            Mailbox { chunks, nudges },
        )
    }

    pub fn info(&self) -> CommandInfo {
        let Progress { offsets, exit, released, pid, .. } = self.progress.borrow().clone();
        CommandInfo {
            id: self.id.to_string(),
            argv: self.argv.clone(),
            started_unix_ms: self.accepted_unix_us / 1000,
            exit,
            stored: Some(offsets.into()),
            released,
            pid,
            tag: self
                .process
                .as_ref()
                .map(|process| process.outline.tag.clone())
                .unwrap_or_default(),
        }
    }

    pub async fn nudge(&self, nudge: Nudge) {
        let _command_has_ended = self.nudges.send(nudge).await;
    }

    /// Counts the output that an earlier run of the worker stored.
    pub fn recount(&self) {
        self.progress.send_modify(|progress| {
            for stream in OUTPUTS {
                progress.offsets[stream] =
                    fs::metadata(self.path(stream)).map_or(0, |meta| meta.len());
            }
        });
    }

    pub fn note_delivery(&self, stream: Stream, offset: u64) {
        if let Some(process) = &self.process {
            let delivered = &mut process.delivered.lock()[stream];
            *delivered = offset.max(*delivered);
        }
    }

    pub fn path(&self, stream: Stream) -> PathBuf {
        self.folder.join(file_name(&self.id, stream))
    }

    /// At most a batch of what lies between the offsets.
    pub fn read(&self, stream: Stream, from: u64, to: u64) -> io::Result<Vec<Chunk>> {
        let size = usize::try_from(to - from).map_or(BATCH, |left| left.min(BATCH));
        let mut data = Vec::with_capacity(size);
        if rustix::io::pread(File::open(self.path(stream))?, spare_capacity(&mut data), from)? == 0
        {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        data.truncate(size);
        let data = Bytes::from(data);
        let parts = (from..).step_by(MAX_CHUNK).zip(data.chunks(MAX_CHUNK));
        Ok(parts.map(|(offset, part)| Chunk::new(stream, offset, data.slice_ref(part))).collect())
    }

    pub fn stored_bytes(&self) -> u64 {
        let progress = self.progress.borrow();
        if progress.released {
            0
        } else {
            OUTPUTS.iter().map(|&stream| progress.offsets[stream]).sum()
        }
    }

    pub fn delete_output(&self) {
        self.progress.send_modify(|progress| progress.released = true);
        let offsets = self.progress.borrow().offsets;
        for stream in OUTPUTS.into_iter().filter(|&stream| offsets[stream] > 0) {
            let _goes_with_the_folder_at_the_latest = fs::remove_file(self.path(stream));
        }
    }

    /// Waits until the command has room for this input. Input that comes after its end is dropped.
    pub async fn feed(&self, chunk: Chunk) -> Result<(), Status> {
        if !INPUTS.contains(&chunk.stream()) || chunk.data.len() > MAX_CHUNK {
            return Err(Status::invalid_argument(
                "input is STDIN or FILES_IN, in chunks of at most 64 KiB",
            ));
        }
        // After the worker's restart, the agent's count may lag by less than a window.
        let fits = |progress: &Progress| {
            chunk.next_offset() <= progress.offsets[chunk.stream()] + FILES_IN_WINDOW
        };
        drop(
            self.progress
                .subscribe()
                .wait_for(|progress| fits(progress) || progress.exit.is_some())
                .await,
        );
        let _command_has_ended = self.input.send(chunk).await;
        Ok(())
    }
}
