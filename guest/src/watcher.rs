//! The WATCH builtin: a line of JSON for each change to a file or folder.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, BufWriter, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

/// A move is a `rename` of the old path, and a `create` of the new.
const EVENTS: [(ReadFlags, &str); 6] = [
    (ReadFlags::CREATE.union(ReadFlags::MOVED_TO), "create"),
    (ReadFlags::MODIFY, "write"),
    (ReadFlags::DELETE.union(ReadFlags::DELETE_SELF), "remove"),
    (ReadFlags::MOVED_FROM.union(ReadFlags::MOVE_SELF), "rename"),
    (ReadFlags::ATTRIB, "chmod"),
    (ReadFlags::QUEUE_OVERFLOW, "overflow"),
];

/// Ends when the path itself is removed or moved.
pub fn watch(args: &[String], cwd: &Path) -> Result<i32> {
    let (path, recursive) = match args {
        [path] => (path, false),
        [path, option] if option == "--recursive" => (path, true),
        _ => bail!("watching takes PATH [--recursive]"),
    };
    let top = cwd.join(path).components().collect();
    let (mut watcher, mut out) =
        (Watcher::new(top, recursive)?, BufWriter::new(io::stdout().lock()));
    writeln!(out, r#"{{"event": "ready"}}"#)?;
    out.flush()?;
    while !watcher.is_over() {
        for (event, path) in watcher.next_changes()? {
            let path = serde_json::to_string(&path.to_string_lossy())?;
            writeln!(out, r#"{{"event": "{event}", "path": {path}}}"#)?;
        }
        out.flush()?;
    }
    Ok(0)
}

pub struct Watcher {
    pub inotify: OwnedFd,
    top: PathBuf,
    recursive: bool,
    paths: HashMap<i32, PathBuf>,
    changes: Vec<(&'static str, PathBuf)>,
}

impl Watcher {
    pub fn new(top: PathBuf, recursive: bool) -> Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC).context("can't watch files")?;
        let mut watcher = Self {
            inotify,
            top: top.clone(),
            recursive,
            paths: HashMap::new(),
            changes: Vec::new(),
        };
        watcher.add(top, false)?;
        Ok(watcher)
    }

    /// What is in a new folder got there unseen, so it is reported now, and perhaps again.
    fn add(&mut self, path: PathBuf, is_new: bool) -> Result<()> {
        let all = EVENTS.iter().fold(0, |all, (flags, _)| all | flags.bits());
        let wanted = WatchFlags::from_bits_truncate(all) | WatchFlags::EXCL_UNLINK;
        let mut waiting = vec![path];
        while let Some(path) = waiting.pop() {
            let is_top = path == self.top;
            let flags = if is_top { wanted } else { wanted | WatchFlags::DONT_FOLLOW };
            match inotify::add_watch(&self.inotify, &path, flags) {
                Ok(id) => self.paths.insert(id, path.clone()),
                Err(Errno::NOSPC) => bail!("{} has too many folders to watch", self.top.display()),
                Err(error) if is_top => bail!("can't watch {}: {error}", path.display()),
                // It is gone already, or is not the user's to see.
                Err(_) => continue,
            };
            let entries = self.recursive.then(|| fs::read_dir(path).ok()).flatten();
            for entry in entries.into_iter().flatten().flatten() {
                if is_new {
                    self.changes.push(("create", entry.path()));
                }
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    waiting.push(entry.path());
                }
            }
        }
        Ok(())
    }

    pub fn is_over(&self) -> bool {
        self.paths.is_empty()
    }

    /// Waits for the kernel's next events.
    pub fn next_changes(&mut self) -> Result<Vec<(&'static str, PathBuf)>> {
        let (inotify, mut buffer) = (self.inotify.try_clone()?, [MaybeUninit::uninit(); 16 << 10]);
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        loop {
            let event = reader.next()?;
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
            self.handle(event.wd(), event.events(), name)?;
            if reader.is_buffer_empty() {
                return Ok(std::mem::take(&mut self.changes));
            }
        }
    }

    fn handle(&mut self, id: i32, flags: ReadFlags, name: Option<&OsStr>) -> Result<()> {
        let Some((_, event)) = EVENTS.into_iter().find(|(known, _)| known.intersects(flags)) else {
            // The kernel has dropped this watch.
            self.paths.remove(&id);
            return Ok(());
        };
        let path = match (self.paths.get(&id), name) {
            (Some(folder), Some(name)) => folder.join(name),
            // A folder below the top is told of by its parent.
            (Some(path), None) if *path == self.top => path.clone(),
            _ if event == "overflow" => self.top.clone(),
            _ => return Ok(()),
        };
        self.changes.push((event, path.clone()));
        let is_watched = path == self.top || self.recursive && flags.contains(ReadFlags::ISDIR);
        match event {
            "create" | "overflow" if is_watched => self.add(path, event == "create")?,
            "rename" if is_watched => {
                for (id, _) in self.paths.extract_if(|_, watched| watched.starts_with(&path)) {
                    let _gone_already = inotify::remove_watch(&self.inotify, id);
                }
            }
            _ => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_and_moved_folders_are_followed_until_the_top_is_gone() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join("top").join(name);
        fs::create_dir(at("")).unwrap();
        let mut watcher = Watcher::new(folder.path().join("top"), true).unwrap();
        let mut heard = |more: bool| {
            let changes = watcher.next_changes().unwrap();
            assert_eq!(watcher.is_over(), !more);
            let show = |(event, path): (_, PathBuf)| {
                format!("{event} {}", path.strip_prefix(at("")).unwrap().display())
            };
            Vec::from_iter(changes.into_iter().map(show))
        };

        fs::create_dir_all(at("a/b")).unwrap();
        assert_eq!(heard(true), ["create a", "create a/b"]);
        fs::rename(at("a"), at("c")).unwrap();
        assert_eq!(heard(true), ["rename a", "create c", "create c/b"]);
        fs::write(at("c/b/\"\n"), "x").unwrap();
        assert_eq!(heard(true), ["create c/b/\"\n", "write c/b/\"\n"]);
        fs::remove_dir_all(at("")).unwrap();
        assert_eq!(heard(false), ["remove c/b/\"\n", "remove c/b", "remove c", "remove "]);
    }
}
