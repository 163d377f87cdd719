//! Turns an SDK's archive, whose names start at its context, into the one source of a COPY.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use mayfly_builder::recipe::{Files, absolute, header};
use mayfly_client::Client;
use mayfly_proto::types::Bundle;
use tar::EntryType;
use tokio::runtime::Handle;

use super::scratch::scratch;

const MAX_EXPANDED_BYTES: u64 = 4 << 30;
/// `tar` reads a long name into memory, however long it claims to be.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const BLOCK: u64 = 512;

pub struct Upload {
    pub client: Client,
    pub bundle: Bundle,
    /// A path or a glob, which the SDK has already matched.
    pub source: String,
}

impl Files for Upload {
    fn fingerprint(&self) -> Option<String> {
        Some(format!("upload {:?} {:?}", self.source, self.bundle.blobs))
    }

    fn pack(&self, to: &mut dyn Write) -> Result<()> {
        let mut file = scratch()?;
        Handle::current().block_on(self.client.get_bundle(&self.bundle, &file))?;
        file.rewind()?;
        let mut bytes = BufReader::new(file);
        let packed = match bytes.fill_buf()? {
            [0x1f, 0x8b, ..] => repack(MultiGzDecoder::new(bytes), &self.source, to),
            _ => repack(bytes, &self.source, to),
        };
        packed.context("can't use the uploaded archive")
    }
}

/// Gives no more bytes than it has been allowed.
struct Rationed<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(bytes, allowed) = self;
        if allowed.get() == 0 && !buffer.is_empty() {
            return Err(io::Error::other(format!("a header passes {MAX_HEADER_BYTES} bytes")));
        }
        let count = bytes.take(allowed.get()).read(buffer)?;
        allowed.update(|left| left - count as u64);
        Ok(count)
    }
}

/// As in E2B, a glob stands for the folder before its first wildcard, less what it does not match.
fn top_of(source: &str) -> PathBuf {
    let source = absolute("/", source);
    let literal = source.split('/').take_while(|part| !part.contains(['*', '?', '[', '{']));
    literal.filter(|part| !part.is_empty()).collect()
}

fn below(top: &Path, path: &Path) -> Result<PathBuf> {
    let path = PathBuf::from_iter(path.components().filter(|part| *part != Component::CurDir));
    let rest = path.strip_prefix(top).ok();
    let rest =
        rest.filter(|rest| rest.components().all(|part| matches!(part, Component::Normal(_))));
    let outside = || format!("{:.200} is outside what the step copies", path.to_string_lossy());
    Ok(rest.with_context(outside)?.into())
}

fn repack(bytes: impl Read, source: &str, to: &mut dyn Write) -> Result<()> {
    let (top, folder, allowed) = (top_of(source), Path::new("0"), Cell::new(MAX_HEADER_BYTES));
    let mut archive = tar::Archive::new(Rationed(bytes, &allowed));
    let (mut out, mut expanded) = (tar::Builder::new(to), 0_u64);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let (kind, rest) = (entry.header().entry_type(), below(&top, &entry.path()?)?);
        let is_top = rest.as_os_str().is_empty();
        let mut new = header(kind, entry.header().mode()?, entry.header().mtime().unwrap_or(0));
        if expanded == 0 && !is_top {
            out.append_data(&mut header(EntryType::Directory, 0o755, 0), folder, io::empty())?;
        }
        let name = match top.file_name() {
            Some(name) if is_top && !kind.is_dir() => folder.join(name),
            _ => folder.join(rest),
        };
        let size = entry.size();
        expanded = size.saturating_add(expanded + BLOCK + MAX_HEADER_BYTES - allowed.get());
        ensure!(expanded <= MAX_EXPANDED_BYTES, "it expands past {MAX_EXPANDED_BYTES} bytes");
        allowed.set(size);
        match (kind, entry.link_name()?.map(|target| target.into_owned())) {
            (EntryType::Regular, _) => {
                new.set_size(size);
                out.append_data(&mut new, name, &mut entry)?;
                ensure!(allowed.get() == 0, "it is cut short");
            }
            (EntryType::Directory, _) => out.append_data(&mut new, name, io::empty())?,
            (EntryType::Symlink, Some(target)) => out.append_link(&mut new, name, target)?,
            (EntryType::Link, Some(target)) => {
                out.append_link(&mut new, name, folder.join(below(&top, &target)?))?;
            }
            _ => bail!("{:.200} is no file, folder or link", entry.path()?.to_string_lossy()),
        }
        allowed.set(MAX_HEADER_BYTES);
    }
    ensure!(expanded > 0, "it is empty");
    Ok(out.finish()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A name that ends in `/` is a folder.
    fn names(source: &str, entries: &[&str]) -> Result<Vec<String>> {
        let mut tar = tar::Builder::new(Vec::new());
        for name in entries {
            let kind = if name.ends_with('/') { EntryType::Directory } else { EntryType::Regular };
            tar.append_data(&mut header(kind, 0o644, 1), name, io::empty())?;
        }
        let mut out = Vec::new();
        repack(&*tar.into_inner()?, source, &mut out)?;
        let mut out = tar::Archive::new(&*out);
        out.entries()?.map(|entry| Ok(absolute("/", &entry?.path()?.to_string_lossy()))).collect()
    }

    #[test]
    fn a_file_a_folder_and_a_glob_each_become_one_source() {
        assert_eq!(names("src/a", &["src/a"]).unwrap(), ["/0/a"]);
        assert_eq!(names("./src/", &["src/", "src/a"]).unwrap(), ["/0", "/0/a"]);
        assert_eq!(names(".", &["./", "a"]).unwrap(), ["/0", "/0/a"]);
        assert_eq!(names("src/**/*.py", &["src/b/a.py"]).unwrap(), ["/0", "/0/b/a.py"]);
    }

    #[test]
    fn an_archive_that_lies_is_refused() {
        let refusal = |source, entries: &[&str]| names(source, entries).unwrap_err().to_string();
        assert!(refusal("src", &["other/a"]).contains("outside"));
        assert!(refusal(".", &[&"long/".repeat(300_000)]).contains("a header passes"));
        assert!(refusal(".", &[]).contains("empty"));
        for (size, why) in [(MAX_EXPANDED_BYTES, "expands past"), (1, "cut short")] {
            let mut claim = header(EntryType::Regular, 0o644, 1);
            claim.set_path("a").unwrap();
            claim.set_size(size);
            claim.set_cksum();
            let refusal = repack(&claim.as_bytes()[..], ".", &mut io::sink()).unwrap_err();
            assert!(refusal.to_string().contains(why), "{refusal}");
        }
    }
}
