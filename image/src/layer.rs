//! What each entry of an OCI layer means.

use crate::Result;
use crate::archive::{Archive, Kind};
use crate::budget::Allowance;
use crate::erofs::{Attributes, Image};
use crate::tree::{Leaf, Tree};

const WHITEOUT: &[u8] = b".wh.";
/// After `WHITEOUT`.
const OPAQUE: &[u8] = b".wh..opq";
/// Of a name in a message.
const MAX_SHOWN: usize = 200;

pub struct Flattening<'a> {
    pub tree: Tree,
    pub image: Image<'a>,
    pub entries: Allowance,
    pub contents: Allowance,
}

impl Flattening<'_> {
    pub fn add_layer(&mut self, mut archive: Archive) -> Result<()> {
        self.add_entries(&mut archive).map_err(|error| {
            let name = String::from_utf8_lossy(&archive.name[..archive.name.len().min(MAX_SHOWN)]);
            match (archive.is_past_it, name.is_empty()) {
                (true, true) => error,
                (true, false) => error.at(&format!("after {name:?}")),
                (false, _) => error.at(&format!("{name:?}")),
            }
        })
    }

    fn add_entries(&mut self, archive: &mut Archive) -> Result<()> {
        while let Some(entry) = archive.next_entry()? {
            self.entries.spend(1)?;
            if let Kind::File { size } = entry.kind {
                self.contents.spend(size)?;
            }
            let name = archive.name.clone();
            let path = components(&name).ok_or("it leads out of the image's root")?;
            if let Some(at) = path.iter().position(|name| name.starts_with(WHITEOUT)) {
                match &path[at][WHITEOUT.len()..] {
                    // AUFS kept its own files in such folders.
                    _ if at + 1 < path.len() => {}
                    b"" | b"." | b".." => return Err("the whiteout names nothing".into()),
                    OPAQUE => self.tree.hide(&path[..at], None)?,
                    name => self.tree.hide(&path[..at], Some(name))?,
                }
                continue;
            }
            match &entry.kind {
                Kind::Folder => self.tree.add_folder(&path, Attributes::of(&entry)?)?,
                Kind::HardLink(target) => {
                    let target =
                        components(target).ok_or("its target leads out of the image's root")?;
                    self.tree.add_hard_link(&path, &target)?;
                }
                kind => {
                    let stored = self.image.add_leaf(&entry, |buffer| archive.read(buffer))?;
                    let target = match kind {
                        Kind::Symlink(target) => Some(target.as_slice().into()),
                        _ => None,
                    };
                    self.tree.add_leaf(&path, Leaf { stored, target })?;
                }
            }
        }
        Ok(())
    }
}

/// From the root, whether or not it starts with `/`. None if `..` would leave that.
fn components(path: &[u8]) -> Option<Vec<&[u8]>> {
    let mut names = Vec::new();
    for name in path.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => _ = names.pop()?,
            name => names.push(name),
        }
    }
    Some(names)
}
