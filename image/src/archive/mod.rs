//! Reads a tar archive as Go does, which is what container tools use.
//!
//! The `tar` crate buffers extensions of any size, and can't read an xattr that holds a newline.

mod header;
mod pax;
mod sparse;

use std::collections::BTreeMap;

use self::header::{GID, Header, MAJOR, MINOR, MODE, MTIME, SIZE, UID, invalid};
use self::pax::Pax;
use self::sparse::Map;
use crate::budget::{MAX_PATH, MAX_PAX_BYTES};
use crate::source::Source;
use crate::{Error, Result, require};

pub struct Entry {
    pub kind: Kind,
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    /// In seconds, and nanoseconds after them.
    pub mtime: (i64, u32),
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

#[derive(PartialEq)]
pub enum Kind {
    File { size: u64 },
    Folder,
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    Char { major: u32, minor: u32 },
    Block { major: u32, minor: u32 },
    Fifo,
}

pub struct Archive<'a> {
    source: Source<'a>,
    /// Of the last entry that got so far as to have one.
    pub name: Vec<u8>,
    /// Whether all of that entry has been read.
    pub is_past_it: bool,
    map: Map,
    position: u64,
    padding: usize,
}

impl<'a> Archive<'a> {
    pub fn new(source: Source<'a>) -> Self {
        let map = Map::default();
        Self { source, name: Vec::new(), is_past_it: true, map, position: 0, padding: 0 }
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        self.skip_contents()?;
        self.is_past_it = true;
        let (mut records, mut long_name, mut long_target) = (None, None, None);
        while let Some(header) = self.next_header()? {
            match header.kind() {
                b'x' => records = Some(self.extension(&header, MAX_PAX_BYTES, "a PAX header")?),
                b'g' | b'V' => drop(self.extension(&header, MAX_PAX_BYTES, "a global header")?),
                b'L' => long_name = Some(self.extension(&header, MAX_PATH + 1, "a path")?),
                b'K' => long_target = Some(self.extension(&header, MAX_PATH + 1, "a path")?),
                _ => {
                    let pax = Pax::parse(records.as_deref().unwrap_or_default())?;
                    let name = pax.get("GNU.sparse.name").or(pax.get("path"));
                    let name = name.or(long_name.as_deref().map(header::text));
                    self.name = name.map_or_else(|| header.name(), Vec::from);
                    self.is_past_it = false;
                    let target = pax.get("linkpath").or(long_target.as_deref().map(header::text));
                    let target = target.map_or_else(|| header.target(), Vec::from);
                    return self.entry(&header, &pax, target).map(Some);
                }
            }
        }
        let is_whole = records.or(long_name).or(long_target).is_none();
        require(is_whole, || "the layer is cut short".into())?;
        self.source.drain().map(|()| None)
    }

    /// The next bytes of the current file.
    pub fn read(&mut self, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            let region = self.map.regions.front().cloned().unwrap_or(u64::MAX..u64::MAX);
            let is_hole = self.position < region.start;
            let length = if is_hole { region.start } else { region.end } - self.position;
            let (part, rest) = buffer.split_at_mut(at_most(length, buffer.len()));
            if is_hole {
                part.fill(0);
            } else {
                self.source.read(part)?;
            }
            self.position += part.len() as u64;
            if self.position == region.end {
                self.map.regions.pop_front();
            }
            buffer = rest;
        }
        Ok(())
    }

    fn skip_contents(&mut self) -> Result<()> {
        while let Some(region) = self.map.regions.pop_front() {
            let mut left = region.end - region.start.max(self.position);
            while left > 0 {
                let part = &mut [0; 4096][..at_most(left, 4096)];
                self.source.read(part)?;
                left -= part.len() as u64;
            }
        }
        Ok(())
    }

    /// Some tools end a layer with its last file's last byte.
    fn next_header(&mut self) -> Result<Option<Header>> {
        let mut header = Header([0; header::BYTES]);
        let padding = std::mem::take(&mut self.padding);
        if !self.source.read_or_end(&mut header.0[..padding])?
            || !self.source.read_or_end(&mut header.0)?
        {
            return Ok(None);
        }
        if header.is_blank() {
            self.source.read_or_end(&mut header.0)?;
            return require(header.is_blank(), || "the layer is damaged".into()).map(|()| None);
        }
        header.verify().map(|()| Some(header))
    }

    fn extension(&mut self, header: &Header, limit: usize, what: &str) -> Result<Vec<u8>> {
        let size: usize = header.number(SIZE)?;
        require(size <= limit, || format!("{what} takes at most {limit} bytes"))?;
        let mut bytes = vec![0; size];
        self.source.read(&mut bytes)?;
        self.padding = padding_after(size as u64);
        Ok(bytes)
    }

    fn entry(&mut self, header: &Header, pax: &Pax, target: Vec<u8>) -> Result<Entry> {
        for path in [&self.name, &target] {
            require(path.len() <= MAX_PATH, || format!("a path takes at most {MAX_PATH} bytes"))?;
            require(!path.contains(&0), || "a path holds a NUL byte".into())?;
        }
        let kind = match header.kind() {
            b'0' | b'\0' | b'7' | b'S' => {
                let stored = pax.number("size").unwrap_or_else(|| header.number(SIZE))?;
                self.map = Map::read(header, pax, stored, &mut self.source)?;
                (self.position, self.padding) = (0, padding_after(stored));
                let size = self.map.size;
                // The oldest archives have no other way to mark a folder.
                if size == 0 && self.name.ends_with(b"/") {
                    Kind::Folder
                } else {
                    Kind::File { size }
                }
            }
            b'1' | b'2' if target.is_empty() => return Err(invalid("target")),
            b'1' => Kind::HardLink(target),
            b'2' => Kind::Symlink(target),
            b'3' => Kind::Char { major: header.number(MAJOR)?, minor: header.number(MINOR)? },
            b'4' => Kind::Block { major: header.number(MAJOR)?, minor: header.number(MINOR)? },
            b'5' => Kind::Folder,
            b'6' => Kind::Fifo,
            other => {
                let kind = other.escape_ascii();
                return Err(Error::Refused(format!("an image can't hold the tar type '{kind}'")));
            }
        };
        let id = |key, field| match pax.number(key).unwrap_or_else(|| header.number(field))? {
            // Linux takes this to mean that there is none.
            u32::MAX => Err(invalid(key)),
            id => Ok(id),
        };
        Ok(Entry {
            kind,
            mode: (header.number::<u64>(MODE)? & 0o7777) as u16,
            uid: id("uid", UID)?,
            gid: id("gid", GID)?,
            mtime: pax.mtime().unwrap_or_else(|| Ok((header.number(MTIME)?, 0)))?,
            xattrs: pax.xattrs().map(|(name, value)| (name.into(), value.into())).collect(),
        })
    }
}

fn padding_after(size: u64) -> usize {
    (size.wrapping_neg() % 512) as usize
}

pub fn at_most(length: u64, limit: usize) -> usize {
    usize::try_from(length).map_or(limit, |length| length.min(limit))
}
