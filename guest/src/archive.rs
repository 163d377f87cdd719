//! Files in and out, as tar archives on a launcher's stdin and stdout.

use std::cell::{Cell, RefCell};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use mayfly_proto::TASK_DIR;
use mayfly_proto::flow::MAX_CHUNK;
use rustix::pipe::{SpliceFlags, splice};
use tar::{Archive, Builder, Entry, EntryType, Header};

use crate::launcher::raw_stdout;

const BLOCK: u64 = 512;

/// Stdin, from which a file's contents can be moved by the kernel, behind the back of `tar`.
struct Input {
    pipe: RefCell<BufReader<File>>,
    /// Where `tar` takes itself to be, and how far the pipe is ahead of that.
    position: Cell<u64>,
    ahead: Cell<u64>,
}

impl Input {
    fn move_to(&self, mut file: &File, size: u64) -> io::Result<()> {
        let pipe = &mut *self.pipe.borrow_mut();
        let buffered = pipe.buffer().len() as u64;
        let mut left = size - io::copy(&mut pipe.by_ref().take(buffered.min(size)), &mut file)?;
        while left > 0 {
            let most = left.try_into().unwrap_or(usize::MAX);
            match splice(pipe.get_ref(), None, file, None, most, SpliceFlags::empty())? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                count => left -= count as u64,
            }
        }
        self.ahead.set(size);
        Ok(())
    }
}

impl Read for &Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.pipe.borrow_mut().read(buffer)?;
        self.position.update(|position| position + count as u64);
        Ok(count)
    }
}

impl Seek for &Input {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(step @ 0..) = to else { return Err(ErrorKind::NotSeekable.into()) };
        let ahead = self.ahead.take();
        self.position.update(|position| position + ahead);
        let rest = step.cast_unsigned().saturating_sub(ahead);
        io::copy(&mut self.by_ref().take(rest), &mut io::sink())?;
        Ok(self.position.get())
    }
}

pub fn unpack(work: &Path) -> Result<()> {
    unpack_from(io::stdin().as_fd().try_clone_to_owned()?.into(), work)
}

fn unpack_from(pipe: File, work: &Path) -> Result<()> {
    let pipe = BufReader::with_capacity(MAX_CHUNK, pipe).into();
    let input = Input { pipe, position: Cell::new(0), ahead: Cell::new(0) };
    let (mut archive, mut folders) = (Archive::new(&input), Vec::new());
    let failed = |path: &Path| format!("can't write {}", path.display());
    for entry in archive.entries_with_seek()? {
        let mut entry = entry?;
        let Some(path) = place_of(&entry.path()?, work) else { continue };
        if entry.header().entry_type().is_dir() {
            folders.push((path, entry));
        } else {
            put(&mut entry, &path, work, &input).with_context(|| failed(&path))?;
        }
    }
    // Last, and the deepest first, since a folder's mode may keep its own contents out.
    folders.sort_by(|(first, _), (second, _)| second.cmp(first));
    for (path, mut entry) in folders {
        if !(path.is_symlink() && path.is_dir()) {
            put(&mut entry, &path, work, &input).with_context(|| failed(&path))?;
        }
    }
    Ok(())
}

/// Callers name what is relative from `task`, whichever folder that stands for.
fn place_of(name: &Path, work: &Path) -> Option<PathBuf> {
    if name.components().any(|step| step == Component::ParentDir) {
        return None;
    }
    let path = Path::new("/").join(name);
    path.parent()?;
    let in_work = path.strip_prefix(TASK_DIR).map(|rest| work.join(rest));
    Some(in_work.as_ref().unwrap_or(&path).components().collect())
}

fn put(entry: &mut Entry<impl Read>, path: &Path, work: &Path, input: &Input) -> Result<()> {
    if let Some(parent) = path.parent().filter(|parent| !parent.is_dir()) {
        fs::create_dir_all(parent)?;
    }
    match entry.header().entry_type() {
        EntryType::Link => {
            let original = entry.link_name()?.and_then(|name| place_of(&name, work));
            fs::hard_link(original.context("it is a link to nothing")?, path)?;
        }
        EntryType::Regular if entry.size() > MAX_CHUNK as u64 => put_large(entry, path, input)?,
        _ => drop(entry.unpack(path)?),
    }
    Ok(())
}

fn put_large(entry: &Entry<impl Read>, path: &Path, input: &Input) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let file = File::create_new(path)?;
    input.move_to(&file, entry.size())?;
    let modified = entry.header().mtime().map(Duration::from_secs);
    if let Some(time) = modified.ok().and_then(|since| UNIX_EPOCH.checked_add(since)) {
        file.set_modified(time)?;
    }
    let mode = entry.header().mode();
    mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode & 0o777)))
}

/// Prints on stderr the index of each output that it could not read whole.
pub fn pack(outputs: &[String], work: &Path) -> Result<()> {
    let mut archive = Builder::new(BufWriter::with_capacity(MAX_CHUNK, raw_stdout()?));
    for (index, output) in outputs.iter().enumerate() {
        let path = work.join(output);
        let name = index.to_string();
        // A link that is asked for by name is followed. Links inside a folder are kept as links.
        let added =
            fs::metadata(&path).and_then(|meta| add(&mut archive, &path, name.as_ref(), &meta));
        if added.is_err() {
            eprintln!("{index}");
        }
    }
    Ok(archive.into_inner()?.flush()?)
}

/// Reads what `pack` printed.
pub fn missing_outputs(stderr: &str) -> Vec<u32> {
    stderr.lines().filter_map(|line| line.parse().ok()).collect()
}

fn add(
    archive: &mut Builder<BufWriter<File>>,
    path: &Path,
    name: &Path,
    meta: &Metadata,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_metadata(meta);
    if meta.is_file() {
        let file = File::open(path)?;
        archive.append_data(&mut header, name, io::empty())?;
        send(&file, meta.len(), archive.get_mut())
    } else if meta.is_symlink() {
        archive.append_link(&mut header, name, fs::read_link(path)?)
    } else if meta.is_dir() {
        archive.append_data(&mut header, name, io::empty())?;
        // One unreadable file must not cost the user the rest of the folder.
        let mut outcome = Ok(());
        for entry in fs::read_dir(path)? {
            let added = entry.and_then(|entry| {
                add(archive, &entry.path(), &name.join(entry.file_name()), &entry.metadata()?)
            });
            outcome = outcome.and(added);
        }
        outcome
    } else {
        // Sockets, pipes and devices have no contents to bring back.
        Ok(())
    }
}

/// Writes exactly `size` bytes and their padding, though a background process may change the file.
fn send(file: &File, size: u64, out: &mut BufWriter<File>) -> io::Result<()> {
    let mut left = size;
    if size > MAX_CHUNK as u64 {
        out.flush()?;
        // The pipe is lent the file's pages, with no copy.
        while let Ok(count @ 1..) =
            rustix::fs::sendfile(out.get_ref(), file, None, left.try_into().unwrap_or(usize::MAX))
        {
            left -= count as u64;
        }
    }
    let mut rest = file.take(left);
    let copied = io::copy(&mut rest, out);
    io::copy(&mut io::repeat(0).take(rest.limit() + size.next_multiple_of(BLOCK) - size), out)?;
    copied.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_and_small_files_cross_a_pipe_whole_and_a_cut_is_an_error() {
        let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let sizes = [3, 5 * MAX_CHUNK + 1, 0, MAX_CHUNK + 512, 700];
        let contents = |size| Vec::from_iter((0..=250).cycle().take(size));
        for size in sizes {
            fs::write(from.path().join(size.to_string()), contents(size)).unwrap();
        }
        let packed = tempfile::NamedTempFile::new().unwrap();
        let mut archive = Builder::new(BufWriter::new(packed.reopen().unwrap()));
        let meta = fs::metadata(&from).unwrap();
        add(&mut archive, from.path(), "task/in".as_ref(), &meta).unwrap();
        archive.into_inner().unwrap().flush().unwrap();
        let unpack = |bytes: Vec<u8>| {
            let (reader, mut writer) = io::pipe().unwrap();
            std::thread::spawn(move || writer.write_all(&bytes));
            unpack_from(std::os::fd::OwnedFd::from(reader).into(), to.path())
        };

        let packed = fs::read(packed).unwrap();
        assert!(unpack(packed[..3 * MAX_CHUNK].into()).is_err());
        unpack(packed).unwrap();
        for size in sizes {
            assert!(fs::read(to.path().join(format!("in/{size}"))).unwrap() == contents(size));
        }
    }

    #[test]
    fn names_below_task_lead_to_the_work_folder() {
        let place = |name: &str| place_of(name.as_ref(), "/srv/app".as_ref());
        for (name, path) in [
            ("task/a/b", "/srv/app/a/b"),
            ("./task/", "/srv/app"),
            ("tasks/a", "/tasks/a"),
            ("/tmp/task", "/tmp/task"),
        ] {
            assert_eq!(place(name).unwrap().as_os_str(), path);
        }
        assert_eq!([place("task/../a"), place(".")], [None, None]);
    }
}
