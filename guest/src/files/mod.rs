//! The FILES builtin: one operation on files, as `FileReport` in the guest's contract describes them.

mod changes;
mod entry;

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::Path;

use anyhow::{Context, Result, bail};
use mayfly_proto::flow::MAX_CHUNK;
use mayfly_proto::guest::file_failure::Cause;
use mayfly_proto::guest::file_report::Report;
use mayfly_proto::guest::{FileFailure, FileMetadata, FileOpened, FileReport};
use prost::Message;

use crate::account::{Account, Tables};
use crate::launcher::raw_stdout;

/// An empty path stands for `cwd`.
pub fn serve(args: &[String], account: &Account, cwd: &Path) -> Result<i32> {
    let out = BufWriter::new(raw_stdout()?);
    let mut files = Files { out, tables: Tables::read()?, account, cwd };
    let outcome = files.operate(args, &mut io::stdin().lock());
    if let Err(error) = &outcome {
        files.report(Report::Failure(failure(error)))?;
    }
    files.out.flush()?;
    Ok(outcome.is_err().into())
}

fn failure(error: &anyhow::Error) -> FileFailure {
    let cause = match error.downcast_ref().map_or(ErrorKind::Other, io::Error::kind) {
        ErrorKind::NotFound => Cause::Missing,
        ErrorKind::AlreadyExists => Cause::Exists,
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Cause::Denied,
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Cause::Full,
        ErrorKind::InvalidInput
        | ErrorKind::InvalidFilename
        | ErrorKind::IsADirectory
        | ErrorKind::NotADirectory => Cause::Invalid,
        _ => Cause::Other,
    };
    FileFailure { cause: cause.into(), message: format!("{error:#}") }
}

fn framed(report: Report) -> Vec<u8> {
    FileReport { report: Some(report) }.encode_length_delimited_to_vec()
}

struct Files<'a, W> {
    out: W,
    tables: Tables,
    account: &'a Account,
    cwd: &'a Path,
}

impl<W: Write> Files<'_, W> {
    fn operate(&mut self, args: &[String], input: &mut impl Read) -> Result<()> {
        let [operation, path, rest @ ..] = args else { bail!("give an operation and a path") };
        let path = if path.is_empty() { self.cwd.into() } else { self.account.locate(path) };
        let outcome = match (operation.as_str(), rest) {
            ("stat", []) => self.describe(&path),
            ("mkdir", []) => self.make_folder(&path),
            ("move", [to]) => self.rename(&path, &self.account.locate(to)),
            ("list", [depth]) => self.list(&path, depth.parse()?),
            ("remove", []) => remove(&path),
            ("write", []) => self.write(&path, input),
            ("read", [offset, most]) => self.read(&path, offset.parse()?, most.parse()?),
            ("watch", options) => self.watch(&path, options),
            _ => bail!("there is no such operation on files"),
        };
        outcome.with_context(|| format!("can't {operation} {}", path.display()))
    }

    fn report(&mut self, report: Report) -> Result<()> {
        Ok(self.out.write_all(&framed(report))?)
    }

    fn describe(&mut self, path: &Path) -> Result<()> {
        let entry = entry::of(path, &self.tables).map_err(|error| match error.kind() {
            ErrorKind::NotADirectory => io::Error::new(ErrorKind::NotFound, error),
            _ => error,
        });
        self.report(Report::Entry(entry?))
    }

    fn make_folder(&mut self, path: &Path) -> Result<()> {
        if path.is_dir() {
            bail!(io::Error::from(ErrorKind::AlreadyExists));
        }
        make_all(path)?;
        self.describe(path)
    }

    fn rename(&mut self, from: &Path, to: &Path) -> Result<()> {
        fs::symlink_metadata(from)?;
        to.parent().into_iter().try_for_each(make_all)?;
        fs::rename(from, to)?;
        self.describe(to)
    }

    /// Of links, it follows only `folder` itself.
    fn list(&mut self, folder: &Path, depth: u32) -> Result<()> {
        let mut children = fs::read_dir(folder)?.collect::<Result<Vec<_>, _>>()?;
        children.sort_by_cached_key(fs::DirEntry::file_name);
        for child in children {
            let mut outcome = self.describe(&child.path());
            if outcome.is_ok() && depth > 1 && child.file_type()?.is_dir() {
                outcome = self.list(&child.path(), depth - 1);
            }
            // What has been removed meanwhile is left out.
            match outcome {
                Err(error) if failure(&error).cause() != Cause::Missing => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    fn write(&mut self, path: &Path, input: &mut impl Read) -> Result<()> {
        let FileMetadata { metadata } = read_metadata(input)?;
        path.parent().into_iter().try_for_each(make_all)?;
        let mut file = open_plain(path, File::options().write(true).create(true).truncate(true))?;
        // The kernel's files can't be given away, and under `strict` nor can another user's.
        let _ = fchown(&file, Some(self.account.uid), Some(self.account.gid));
        io::copy(input, &mut file)?;
        entry::set_metadata(path, &metadata).context("can't set its metadata")?;
        self.describe(path)
    }

    fn read(&mut self, path: &Path, offset: u64, most: u64) -> Result<()> {
        let mut file = open_plain(path, File::options().read(true))?;
        if offset > 0 {
            file.seek(SeekFrom::Start(offset))?;
        }
        // The kernel's files don't know their size, so a short file is measured by reading it.
        let mut head = Vec::new();
        let count = (&file).take(MAX_CHUNK as u64).read_to_end(&mut head)?;
        let (reached, meta) = (offset + count as u64, file.metadata()?);
        let size = if count < MAX_CHUNK {
            Some(reached)
        } else {
            Some(meta.len()).filter(|&size| size >= reached)
        };
        self.report(Report::Opened(FileOpened { size, inode: meta.ino() }))?;
        let most = size.map_or(most, |size| most.min(size - offset));
        io::copy(&mut head.chain(file).take(most), &mut self.out)?;
        Ok(())
    }
}

fn read_metadata(input: &mut impl Read) -> Result<FileMetadata> {
    let mut framed = Vec::new();
    while framed.last().is_none_or(|byte| byte & 0x80 != 0) {
        let mut byte = [0];
        input.read_exact(&mut byte)?;
        framed.extend(byte);
    }
    let length = prost::decode_length_delimiter(framed.as_slice())?;
    input.take(length as u64).read_to_end(&mut framed)?;
    Ok(FileMetadata::decode_length_delimited(framed.as_slice())?)
}

/// A pipe or a device could hold the caller up for ever.
fn open_plain(path: &Path, options: &mut fs::OpenOptions) -> io::Result<File> {
    let refuse = |why| Err(io::Error::new(ErrorKind::InvalidInput, why));
    match fs::metadata(path) {
        Ok(meta) if meta.is_dir() => refuse("it is a directory"),
        Ok(meta) if !meta.is_file() => refuse("it is not a plain file"),
        _ => options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path),
    }
}

fn make_all(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => ErrorKind::NotADirectory.into(),
        _ => error,
    })
}

fn remove(path: &Path) -> Result<()> {
    let removed = fs::symlink_metadata(path).and_then(|meta| {
        if meta.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
    });
    match removed {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests;
