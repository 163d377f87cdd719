//! The commands that go with a saved VM, as a tar archive: their record, and then their output.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use mayfly_proto::flow::OUTPUTS;
use mayfly_proto::id::CommandId;
use prost::Message;

use super::Sandbox;
use super::journal::Record;
use super::spool::file_name;
use crate::blocking;

const RECORD_ENTRY: &str = "record";
const MAX_RECORD_BYTES: u64 = 1 << 30;

/// The part of a journal that holds on any worker.
fn portable(record: Record) -> Record {
    Record {
        commands: record.commands,
        cancelled: record.cancelled,
        cut: record.cut,
        lookups: record.lookups,
        authority_key: record.authority_key,
        finds_processes: record.finds_processes,
        processes: record.processes,
        ..Record::default()
    }
}

impl Sandbox {
    pub(super) fn pack_commands(
        &self,
    ) -> Result<impl FnOnce(&mut dyn Write) -> Result<()> + use<>> {
        let commands = self.commands.lock();
        let mut record = portable(self.journal.read()?);
        record.commands.retain(|id, _| id.parse().is_ok_and(|id| commands.by_id.contains_key(&id)));
        record.processes =
            commands.by_id.values().filter_map(|spool| spool.process_record()).collect();
        record.lookups = self.gate.lookups();
        let (record, mut outputs) = (record.encode_to_vec(), Vec::new());
        for spool in commands.by_id.values().filter(|spool| spool.stored_bytes() > 0) {
            let stored = spool.progress.borrow().offsets;
            for stream in OUTPUTS.into_iter().filter(|&stream| stored[stream] > 0) {
                outputs.push((file_name(&spool.id, stream), File::open(spool.path(stream))?));
            }
        }
        Ok(move |packer: &mut dyn Write| {
            let (mut archive, mut header) = (tar::Builder::new(packer), tar::Header::new_gnu());
            header.set_size(record.len() as u64);
            archive.append_data(&mut header, RECORD_ENTRY, record.as_slice())?;
            outputs
                .into_iter()
                .try_for_each(|(name, mut file)| archive.append_file(name, &mut file))?;
            Ok(archive.finish()?)
        })
    }

    pub(super) async fn unpack_commands(
        &self,
        archive: impl Read + Send + 'static,
    ) -> Result<Record> {
        let folder = self.journal.folder.clone();
        blocking(move || unpack(archive, &folder)).await
    }
}

/// Another worker wrote it, and is trusted with no more than the sandbox.
fn unpack(archive: impl Read, folder: &Path) -> Result<Record> {
    let (mut archive, mut record) = (tar::Archive::new(archive), Vec::new());
    for entry in archive.entries()? {
        let mut entry = entry?;
        let name = String::from_utf8(entry.path_bytes().into())?;
        if name == RECORD_ENTRY {
            entry.take(MAX_RECORD_BYTES).read_to_end(&mut record)?;
            continue;
        }
        let id: CommandId = name.split('.').next().unwrap_or_default().parse()?;
        ensure!(
            OUTPUTS.iter().any(|&stream| file_name(&id, stream) == name),
            "{name:.80?} is no command's output"
        );
        io::copy(&mut entry, &mut File::create(folder.join(name))?)?;
    }
    Ok(portable(Record::decode(record.as_slice())?))
}
