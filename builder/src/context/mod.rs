//! The folder that a Dockerfile copies from. To its links, that folder is the root.

mod glob;
mod ignore;
mod selection;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use mayfly_proto::limits::MAX_IMAGE_ENTRIES;

use self::glob::has_wildcards;
pub use self::ignore::Ignore;
use self::ignore::Verdict;
pub use self::selection::Selection;
use self::selection::{Entry, Source};
use crate::recipe::absolute;

const MAX_LINKS: usize = 40;

pub struct Context {
    root: PathBuf,
    ignore: Ignore,
}

/// Something in the context, with no link on the way to it.
#[derive(Clone)]
struct Place {
    path: PathBuf,
    verdict: Verdict,
    meta: Metadata,
}

impl Context {
    pub fn new(root: &Path, ignore: Ignore) -> Result<Self> {
        let found = root.canonicalize().ok().filter(|root| root.is_dir());
        let root =
            found.with_context(|| format!("the context {} is not a folder", root.display()))?;
        Ok(Self { root, ignore })
    }

    /// Adds what a path or a pattern names. As with Docker, a pattern may match nothing.
    pub fn select(&self, pattern: &str, unpack: bool, selection: &mut Selection) -> Result<()> {
        let mut found = false;
        for path in self.expand(pattern)? {
            let Some(place) = self.resolve(&path)? else { continue };
            let (top, meta) = (self.root.join(&place.path), place.meta.clone());
            let source = if meta.is_dir() {
                let mut entries = Vec::new();
                self.walk(&place, Path::new(""), &mut entries)?;
                if entries.is_empty() && self.ignore.hides(&place.verdict) {
                    continue;
                }
                Source::Folder { top, meta, entries }
            } else {
                ensure!(meta.is_file(), "{} is not a file or a folder", path.display());
                Source::File {
                    top,
                    meta,
                    name: path.file_name().unwrap_or_default().into(),
                    unpack,
                }
            };
            selection.push(source);
            found = true;
        }
        if found || has_wildcards(pattern) {
            return Ok(());
        }
        let hint = match fs::symlink_metadata(self.root.join(&absolute("/", pattern)[1..])) {
            _ if pattern.starts_with("..") => "; --context names a larger one",
            Ok(_) => {
                "; .dockerignore hides it, or it is behind a link that leads nowhere in the context"
            }
            Err(_) => "",
        };
        bail!("there is no {pattern} in the context, {}{hint}", self.root.display())
    }

    fn expand(&self, pattern: &str) -> Result<Vec<PathBuf>> {
        let mut paths = vec![PathBuf::new()];
        for part in absolute("/", pattern).split('/').filter(|part| !part.is_empty()) {
            if !has_wildcards(part) {
                paths.iter_mut().for_each(|path| path.push(part));
                continue;
            }
            let regex = glob::compile(part, false)?;
            for path in std::mem::take(&mut paths) {
                let Some(folder) = self.resolve(&path)?.filter(|place| place.meta.is_dir()) else {
                    continue;
                };
                let names = self.list(&folder)?.into_iter().map(|(name, _)| name);
                paths.extend(
                    names
                        .filter(|name| regex.is_match(&name.to_string_lossy()))
                        .map(|name| path.join(name)),
                );
            }
        }
        Ok(paths)
    }

    /// Follows links as a process would whose root was the context. A hidden folder is still found,
    /// since something in it may be spared.
    fn resolve(&self, path: &Path) -> Result<Option<Place>> {
        let root = Place {
            path: PathBuf::new(),
            verdict: Verdict::default(),
            meta: self.root.metadata()?,
        };
        let (mut trail, mut rest, mut links) = (vec![root], path.to_owned(), 0);
        loop {
            let mut parts = rest.components();
            let (next, after) = (parts.next(), parts.as_path().to_owned());
            let here = trail.last().expect("the root stays");
            rest = match next {
                None => return Ok(trail.pop()),
                Some(Component::Normal(name)) => {
                    let full = self.root.join(&here.path).join(name);
                    let place = match fs::symlink_metadata(&full) {
                        Err(error)
                            if matches!(
                                error.kind(),
                                ErrorKind::NotFound | ErrorKind::NotADirectory
                            ) =>
                        {
                            return Ok(None);
                        }
                        meta => self.below(
                            here,
                            name.as_ref(),
                            meta.with_context(|| unreadable(&full))?,
                        ),
                    };
                    if self.ignore.hides(&place.verdict) && !place.meta.is_dir() {
                        return Ok(None);
                    }
                    if place.meta.is_symlink() {
                        links += 1;
                        ensure!(links <= MAX_LINKS, "the links at {} form a loop", path.display());
                        fs::read_link(full)?.join(after)
                    } else {
                        trail.push(place);
                        after
                    }
                }
                Some(Component::CurDir) => after,
                Some(Component::ParentDir) => {
                    trail.truncate((trail.len() - 1).max(1));
                    after
                }
                Some(Component::RootDir | Component::Prefix(_)) => {
                    trail.truncate(1);
                    after
                }
            };
        }
    }

    fn below(&self, folder: &Place, name: &Path, meta: Metadata) -> Place {
        let path = folder.path.join(name);
        Place { verdict: self.ignore.judge(&path.to_string_lossy(), &folder.verdict), path, meta }
    }

    /// In order. A folder that is wholly hidden is not even opened.
    fn list(&self, folder: &Place) -> Result<Vec<(OsString, Metadata)>> {
        let Place { path, verdict, .. } = folder;
        if self.ignore.hides(verdict)
            && !self.ignore.may_spare_below(&path.to_string_lossy(), verdict)
        {
            return Ok(Vec::new());
        }
        let full = self.root.join(path);
        let entries = fs::read_dir(&full).and_then(|entries| {
            entries
                .map(|entry| entry.and_then(|entry| Ok((entry.file_name(), entry.metadata()?))))
                .collect()
        });
        let mut entries: Vec<(OsString, _)> = entries.with_context(|| unreadable(&full))?;
        entries.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
        Ok(entries)
    }

    /// Links are kept as links. Sockets, FIFOs and devices are left out.
    fn walk(&self, folder: &Place, prefix: &Path, entries: &mut Vec<Entry>) -> Result<()> {
        for (name, meta) in self.list(folder)? {
            ensure!(
                entries.len() < MAX_IMAGE_ENTRIES,
                "it has more than {MAX_IMAGE_ENTRIES} files"
            );
            let (path, place) = (prefix.join(&name), self.below(folder, name.as_ref(), meta));
            let (is_hidden, kind) = (self.ignore.hides(&place.verdict), place.meta.file_type());
            if kind.is_dir() {
                entries.push(Entry { path: path.clone(), meta: place.meta.clone() });
                let before = entries.len();
                self.walk(&place, &path, entries)?;
                if is_hidden && entries.len() == before {
                    entries.pop();
                }
            } else if !is_hidden && (kind.is_file() || kind.is_symlink()) {
                entries.push(Entry { path, meta: place.meta });
            }
        }
        Ok(())
    }
}

fn unreadable(path: &Path) -> String {
    format!("can't read {}", path.display())
}
