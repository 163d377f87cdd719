//! A whole file's tasks, checked and set aside, so that what runs is what was checked.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use mayfly_client::Client;
use mayfly_proto::limits::{BATCH_TASKS, MAX_BATCH_SHAPES, MAX_TASKS_PER_REQUEST};
use mayfly_proto::public::{Batch, BatchTask, CreateBatchRequest};
use mayfly_proto::types::Spec;
use prost::Message;

use super::blobs::Blobs;
use super::line::{self, Defaults};
use super::source::Source;
use crate::{files, terminal};

pub const NO_ROOM: &str = "can't set the tasks aside; set TMPDIR to a larger disk";

const SHOWN_MISTAKES: u64 = 10;
/// Tasks are read back about a request at a time.
const PART_BYTES: usize = 1000 << 10;
/// Leaves room in gRPC's 4 MiB for the rest of a request.
const MAX_TASK_BYTES: u32 = 3 << 20;

pub struct Spool {
    /// Each encoded task, behind its length.
    file: BufWriter<File>,
    blobs: Blobs,
    tasks: u32,
    content: blake3::Hasher,
    /// Each with the first line that has it.
    shapes: Vec<(Spec, u64)>,
}

/// The line of each id, by a hash that is long enough never to collide.
type Ids = HashMap<[u8; 12], u32>;

impl Spool {
    pub fn check(path: &Path, defaults: &Defaults) -> Result<Self> {
        let name = if path == "-" { "stdin".into() } else { path.display().to_string() };
        let unreadable = || format!("can't read {name}");
        let mut source = Source::open(path).with_context(unreadable)?;
        let mut spool = Self {
            file: BufWriter::with_capacity(1 << 16, files::scratch()?),
            blobs: Blobs::new()?,
            tasks: 0,
            content: blake3::Hasher::new(),
            shapes: Vec::new(),
        };
        let (mut ids, mut mistakes) = (Ids::new(), 0);
        while let Some((number, text)) = source.next().with_context(unreadable)? {
            if spool.tasks == 0 && mistakes == 0 && text.trim_ascii_start().starts_with(b"[") {
                bail!(
                    "{name} is a JSON array, and a batch is one object on each line; `jq -c '.[]'` converts it"
                );
            }
            match spool.admit(text, number, defaults, &mut ids) {
                Ok(task) => spool.push(&task)?,
                Err(mistake) => {
                    mistakes += 1;
                    if mistakes <= SHOWN_MISTAKES {
                        terminal::complain(format_args!(
                            "line {number}: {:.600}",
                            format!("{mistake:#}")
                        ));
                    }
                }
            }
        }
        let plural = if mistakes == 1 { "" } else { "s" };
        ensure!(mistakes == 0, "{name} has {mistakes} bad line{plural}, so nothing was run");
        ensure!(spool.tasks > 0, "{name} has no tasks");
        spool.file.flush().context(NO_ROOM)?;
        Ok(spool)
    }

    fn admit(
        &mut self,
        text: &[u8],
        number: u64,
        defaults: &Defaults,
        ids: &mut Ids,
    ) -> Result<Vec<u8>> {
        let (spec, mut task) = line::parse(text, number, defaults, &mut self.blobs)?;
        let hash = *blake3::hash(task.id.as_bytes()).as_bytes().first_chunk().expect("32 bytes");
        let first = u64::from(*ids.entry(hash).or_insert(number.try_into()?));
        if first != number {
            bail!(
                "line {first} has the same id, {}",
                serde_json::to_string(&super::id::decode(&task.id))?
            );
        }
        let known = self.shapes.iter().position(|(shape, _)| *shape == spec);
        task.shape = known.unwrap_or(self.shapes.len()).try_into()?;
        if known.is_none() {
            ensure!(
                self.shapes.len() < MAX_BATCH_SHAPES,
                "a batch has at most {MAX_BATCH_SHAPES} kinds of VM"
            );
            self.shapes.push((spec, number));
        }
        let task = task.encode_to_vec();
        ensure!(
            task.len() <= MAX_TASK_BYTES as usize,
            "the command and the files' names take more than {MAX_TASK_BYTES} bytes"
        );
        Ok(task)
    }

    fn push(&mut self, task: &[u8]) -> Result<()> {
        self.tasks = BATCH_TASKS.resolve(self.tasks + 1)?;
        for part in [&u32::try_from(task.len())?.to_le_bytes(), task] {
            self.content.update(part);
            self.file.write_all(part).context(NO_ROOM)?;
        }
        Ok(())
    }

    pub fn request(&self) -> CreateBatchRequest {
        CreateBatchRequest {
            shapes: self.shapes.iter().map(|(shape, _)| shape.clone()).collect(),
            tasks: self.tasks,
            content: self.content.finalize().to_string(),
            ..CreateBatchRequest::default()
        }
    }

    pub fn line_of(&self, shape: usize) -> Option<u64> {
        self.shapes.get(shape).map(|&(_, line)| line)
    }

    /// A blob goes just ahead of its first task, since one that no task names soon expires.
    pub async fn upload(mut self, client: &Client, mut batch: Batch) -> Result<()> {
        let client = &client.near(&batch.id);
        self.file.rewind()?;
        let (mut file, mut next) = (BufReader::with_capacity(1 << 16, self.file.get_ref()), 0);
        while !batch.cancelled && batch.received < self.tasks {
            let (mut part, mut bytes) = (Vec::new(), 0);
            while next < self.tasks && part.len() < MAX_TASKS_PER_REQUEST && bytes < PART_BYTES {
                let task = read_task(&mut file)?;
                if next >= batch.received {
                    bytes += task.len();
                    part.push(BatchTask::decode(task)?);
                }
                next += 1;
            }
            self.blobs.send_for(client, &part).await?;
            batch = client.upload_part(&batch, batch.received, part.into_iter()).await?;
        }
        Ok(())
    }
}

fn read_task(file: &mut impl Read) -> Result<Bytes> {
    let mut length = [0; 4];
    file.read_exact(&mut length)?;
    let mut task = vec![0; u32::from_le_bytes(length) as usize];
    file.read_exact(&mut task)?;
    Ok(task.into())
}
