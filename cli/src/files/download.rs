//! `--output`: reads the archive that comes back, which is as hostile as the guest that wrote it.

mod lead;

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tar::{Archive, Entry, EntryType};

use self::lead::Lead;
use super::destination::Destination;
use super::{BLOCK, Transfer};

/// The tar reader keeps an entry's long names in memory, however long they claim to be.
const MAX_HEADER_BYTES: u64 = 32 << 10;
/// Links are remembered until the end, to be checked together.
const MAX_LINK_NAME_BYTES: usize = 32 << 20;

pub struct Download {
    outputs: Vec<Output>,
    first_header: Vec<u8>,
    lead: Option<Lead>,
    /// The rest of the archive waits here for the result, which says what in it is whole.
    spool: File,
}

struct Output {
    source: String,
    destination: Destination,
    arrived: bool,
    links: Vec<PathBuf>,
    first_problem: Option<String>,
    problems: u64,
}

impl Download {
    /// Checks each destination, so that a mistake is found before anything runs.
    pub fn plan(outputs: &[Transfer]) -> Result<Option<Self>> {
        if outputs.is_empty() {
            return Ok(None);
        }
        let outputs = outputs.iter().map(Output::new).collect::<Result<_>>()?;
        Ok(Some(Self { outputs, first_header: Vec::new(), lead: None, spool: super::scratch()? }))
    }

    pub fn receive(&mut self, mut data: &[u8]) -> Result<()> {
        let lacking = BLOCK - self.first_header.len() as u64;
        if lacking > 0
            && (&mut data).take(lacking).read_to_end(&mut self.first_header)? as u64 == lacking
        {
            self.lead = Lead::begin(&self.first_header, &self.outputs[0].destination);
        }
        let data = self.lead.as_mut().map_or(data, |lead| lead.take(data));
        self.spool.write_all(data).context("can't store the outputs; set TMPDIR to a larger disk")
    }

    /// Writes what is safe to write, and returns at most one warning for each output and one for
    /// the archive. `incomplete` is the indexes of the outputs that the guest could not read whole.
    pub fn unpack(self, incomplete: &[u32]) -> Result<Vec<String>> {
        let Self { mut outputs, mut first_header, lead, mut spool } = self;
        for (index, output) in (0..).zip(&mut outputs) {
            output.destination.incomplete = incomplete.contains(&index);
        }
        spool.seek(SeekFrom::Start(lead.as_ref().map_or(0, Lead::padding)))?;
        if let Some(lead) = lead {
            let output = &mut outputs[0];
            output.arrived = true;
            output.note(Path::new(""), lead.finish(&output.destination));
            first_header.clear();
        }
        let rest = first_header.as_slice().chain(BufReader::new(spool));
        let damage = read_archive(rest, &mut outputs).err();
        let damage = damage.map(|error| format!("the outputs are incomplete: {error:#}"));
        Ok(outputs.into_iter().filter_map(Output::finish).chain(damage).collect())
    }
}

/// Stops at the first thing that an honest guest would not have sent.
fn read_archive(reader: impl Read, outputs: &mut [Output]) -> Result<()> {
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive = Archive::new(Rationed { reader, allowance: &allowance });
    let mut link_name_bytes = 0;
    for entry in archive.entries()? {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        let (output, inner) = locate(&name, outputs)
            .with_context(|| format!("{} is not among the outputs", name.display()))?;
        let kind = entry.header().entry_type();
        match kind {
            EntryType::Regular | EntryType::Directory => {}
            EntryType::Symlink => link_name_bytes += size_of::<PathBuf>() + inner.as_os_str().len(),
            _ => bail!("{} is of a kind that is not accepted ({kind:?})", name.display()),
        }
        ensure!(link_name_bytes <= MAX_LINK_NAME_BYTES, "there are too many links");
        allowance.set(entry.size());
        output.arrived = true;
        let added = output.add(&inner, &mut entry);
        output.note(&inner, added);
        io::copy(&mut entry, &mut io::sink())?;
        allowance.set(MAX_HEADER_BYTES);
    }
    Ok(())
}

/// Splits an entry's name into its output and the path inside that.
pub(super) fn locate<'a, T>(name: &Path, outputs: &'a mut [T]) -> Option<(&'a mut T, PathBuf)> {
    let mut names = name.components().map(|component| match component {
        Component::Normal(name) => Some(name),
        _ => None,
    });
    let index: usize = names.next()??.to_str()?.parse().ok()?;
    Some((outputs.get_mut(index)?, names.collect::<Option<_>>()?))
}

impl Output {
    fn new(output: &Transfer) -> Result<Self> {
        let destination = Destination::new(output)
            .with_context(|| format!("can't write an output to {}", output.destination))?;
        let source = output.source.clone();
        Ok(Self {
            source,
            destination,
            arrived: false,
            links: vec![],
            first_problem: None,
            problems: 0,
        })
    }

    fn add(&mut self, inner: &Path, entry: &mut Entry<impl Read>) -> Result<()> {
        let mode = entry.header().mode()?;
        match entry.header().entry_type() {
            EntryType::Directory => self.destination.add_folder(inner, mode),
            EntryType::Symlink => {
                let target = entry.link_name()?.context("it links to nothing")?;
                self.destination.add_link(inner, &target)?;
                self.links.push(inner.into());
                Ok(())
            }
            _ => self.destination.add_file(inner, mode, entry.size(), entry),
        }
    }

    fn note(&mut self, inner: &Path, outcome: Result<()>) {
        let Err(error) = outcome else { return };
        let path: PathBuf = Path::new(&self.source).join(inner).components().collect();
        self.first_problem.get_or_insert_with(|| format!("{}: {error:#}", path.display()));
        self.problems += 1;
    }

    /// Returns the warning, if this output earns one.
    fn finish(mut self) -> Option<String> {
        for link in std::mem::take(&mut self.links) {
            self.note(&link, self.destination.check_link(&link));
        }
        let source = &self.source;
        if !self.arrived {
            return Some(format!("the output {source} is missing, or could not be read"));
        }
        if self.destination.incomplete {
            return Some(format!("the output {source} is incomplete, so it replaced no file"));
        }
        let problem = self.first_problem?;
        Some(match self.problems - 1 {
            0 => format!("left out the output {problem}"),
            more => format!("left out the output {problem} (and {more} more)"),
        })
    }
}

/// Fails once it has given as many bytes as it is allowed.
struct Rationed<'a, R> {
    reader: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let allowance = self.allowance.get();
        if allowance == 0 && !buffer.is_empty() {
            return Err(io::Error::other("an entry's header is too long"));
        }
        let count = self.reader.by_ref().take(allowance).read(buffer)?;
        self.allowance.set(allowance - count as u64);
        Ok(count)
    }
}

#[cfg(test)]
mod tests;
