//! Writes uncompressed EROFS, as the kernel's `fs/erofs/erofs_fs.h` lays it out.
//!
//! ```text
//! superblock │ the root's inode │ contents, and blocks of inodes, as entries arrive │ folders
//! ```
//!
//! An inode is named by its offset, so it can be anywhere, and a file is written as soon as it is
//! read. The end of its contents follows the inode, so that a small file takes no block of its own.
//! Folders, link counts and what was replaced are known only after the last layer.

mod inode;
mod listing;
mod output;

use std::fs::File;

use rustix::fs::FileType;

pub use self::inode::Attributes;
use self::inode::Inode;
use self::listing::Child;
use self::output::Output;
use crate::Result;
use crate::archive::{Entry, Kind};
use crate::budget::MAX_XATTR_BYTES;
use crate::tree::{Node, ROOT, Tree};

const BLOCK: usize = 4096;
/// Inodes start at multiples of this.
const SLOT: usize = 32;
const MAGIC: u32 = 0xE0F5_E1E2;
const SUPERBLOCK_OFFSET: u64 = 1024;
/// The superblock can name only an inode near the start.
const ROOT_OFFSET: u16 = 4096;
/// More would pack inodes more tightly, but further from their neighbours in the archive.
const OPEN_BLOCKS: usize = 16;

pub struct Image<'a> {
    output: Output<'a>,
    /// The unused ends of blocks of inodes: how long each is, and where.
    gaps: Vec<(usize, u64)>,
    inodes: u32,
}

/// Where something other than a folder has been written.
pub struct Stored {
    /// None for what the image leaves out.
    kind: Option<FileType>,
    offset: u64,
    inode_bytes: u32,
    first_block: u32,
    blocks: u32,
}

/// Where a folder will be written.
#[derive(Clone, Copy, Default)]
struct Plan {
    offset: u64,
    body_offset: u64,
    tail: usize,
}

impl<'a> Image<'a> {
    pub fn new(file: Option<&'a File>) -> Result<Self> {
        let mut output = Output::new(file)?;
        output.reserve(u64::from(ROOT_OFFSET) + (inode::BYTES + MAX_XATTR_BYTES) as u64)?;
        Ok(Self { output, gaps: Vec::new(), inodes: 0 })
    }

    /// `read` gives a file's next bytes.
    pub fn add_leaf(
        &mut self,
        entry: &Entry,
        mut read: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<Stored> {
        let attributes = Attributes::of(entry)?;
        let (size, mut target) = match &entry.kind {
            &Kind::File { size } => (size, None),
            Kind::Symlink(target) => (target.len() as u64, Some(target.as_slice())),
            _ => (0, None),
        };
        let mut read = |buffer: &mut [u8]| match &mut target {
            Some(target) => Ok(std::io::Read::read_exact(target, buffer)?),
            None => read(buffer),
        };
        let mut tail = vec![0; tail_of(&attributes, size)];
        let first_block = block_at(self.output.append(size - tail.len() as u64, &mut read)?);
        let blocks = block_at(self.output.end()) - first_block;
        read(&mut tail)?;
        let address = match entry.kind {
            Kind::Char { major, minor } | Kind::Block { major, minor } => {
                inode::device_number(major, minor)?
            }
            _ => first_block,
        };
        let number = self.next_number();
        let inode = Inode { attributes: &attributes, number, links: 1, size, address, tail: &tail };
        let inode = inode.encode();
        let offset = self.allocate(inode.len())?;
        self.output.write_at(offset, &inode)?;
        let inode_bytes = inode.len().try_into().expect("xattrs are bounded");
        // The guest's overlay would take this device for a whiteout.
        let kind = (entry.kind != Kind::Char { major: 0, minor: 0 }).then_some(attributes.kind);
        Ok(Stored { kind, offset, inode_bytes, first_block, blocks })
    }

    pub fn finish(mut self, tree: &Tree) -> Result<()> {
        let mut links = vec![0_u32; tree.leaves.len()];
        let mut plans = vec![Plan::default(); tree.folders.len()];
        let mut folders = vec![ROOT];
        // Folders name each other, so all are given a place before any is written.
        let mut planned = 0;
        while let Some(&index) = folders.get(planned) {
            for node in tree.folders[index].children.values() {
                match *node {
                    Node::Folder(index) => folders.push(index),
                    Node::Leaf { index, .. } => links[index] += 1,
                }
            }
            plans[index] = self.plan_folder(tree, index, &plans)?;
            planned += 1;
        }
        for &index in &folders {
            self.write_folder(tree, index, &plans)?;
        }
        self.output.flush()?;
        let mut inodes = folders.len() as u64;
        for (leaf, links) in tree.leaves.iter().zip(links) {
            let links = if leaf.stored.kind.is_some() { links } else { 0 };
            self.set_links(&leaf.stored, links)?;
            inodes += u64::from(links > 0);
        }
        self.output
            .write_at(SUPERBLOCK_OFFSET, &superblock(inodes, block_at(self.output.end())))?;
        Ok(self.output.finish()?)
    }

    fn plan_folder(&mut self, tree: &Tree, index: usize, plans: &[Plan]) -> Result<Plan> {
        let attributes = &tree.folders[index].attributes;
        let size = listing_of(tree, index, plans).len();
        let tail = tail_of(attributes, size as u64);
        let offset = match index {
            ROOT => ROOT_OFFSET.into(),
            _ => self.allocate(inode::BYTES + attributes.xattr_bytes() + tail)?,
        };
        Ok(Plan { offset, body_offset: self.output.reserve((size - tail) as u64)?, tail })
    }

    fn write_folder(&mut self, tree: &Tree, index: usize, plans: &[Plan]) -> Result<()> {
        let (folder, plan) = (&tree.folders[index], plans[index]);
        let listing = listing_of(tree, index, plans);
        let (body, tail) = listing.split_at(listing.len() - plan.tail);
        let nodes = folder.children.values();
        let inode = Inode {
            attributes: &folder.attributes,
            number: self.next_number(),
            links: nodes.fold(2, |links, node| links + u32::from(matches!(node, Node::Folder(_)))),
            size: listing.len() as u64,
            address: block_at(plan.body_offset),
            tail,
        };
        self.output.write_at(plan.body_offset, body)?;
        Ok(self.output.write_at(plan.offset, &inode.encode())?)
    }

    /// What has no name left gives its space back, and can't be read from the guest's disk.
    fn set_links(&mut self, stored: &Stored, links: u32) -> std::io::Result<()> {
        match links {
            0 => {
                let bytes = |blocks| u64::from(blocks) * BLOCK as u64;
                self.output.erase(stored.offset, stored.inode_bytes.into())?;
                self.output.erase(bytes(stored.first_block), bytes(stored.blocks))
            }
            1 => Ok(()),
            _ => self.output.write_at(stored.offset + inode::LINKS_OFFSET, &links.to_le_bytes()),
        }
    }

    /// Room for an inode, within one block if it is no larger than that.
    fn allocate(&mut self, bytes: usize) -> Result<u64> {
        let bytes = bytes.next_multiple_of(SLOT);
        if let Some((left, offset)) = self.gaps.iter_mut().filter(|gap| gap.0 >= bytes).min() {
            *left -= bytes;
            return Ok(std::mem::replace(offset, *offset + bytes as u64));
        }
        let offset = self.output.reserve(bytes as u64)?;
        self.gaps.retain(|gap| gap.0 >= inode::BYTES);
        if self.gaps.len() == OPEN_BLOCKS {
            self.gaps.remove(0);
        }
        self.gaps.push((bytes.next_multiple_of(BLOCK) - bytes, offset + bytes as u64));
        Ok(offset)
    }

    fn next_number(&mut self) -> u32 {
        self.inodes += 1;
        self.inodes
    }
}

fn listing_of(tree: &Tree, index: usize, plans: &[Plan]) -> Vec<u8> {
    let folder = &tree.folders[index];
    let own = [(&b"."[..], Node::Folder(index)), (b"..", Node::Folder(folder.parent))];
    let nodes = own.into_iter().chain(folder.children.iter().map(|(name, node)| (&**name, *node)));
    let children = nodes.filter_map(|(name, node)| {
        let (kind, offset) = match node {
            Node::Folder(index) => (FileType::Directory, plans[index].offset),
            Node::Leaf { index, .. } => {
                let stored = &tree.leaves[index].stored;
                (stored.kind?, stored.offset)
            }
        };
        Some(Child { name, kind, offset })
    });
    listing::encode(children.collect())
}

/// How much of the contents follows the inode. It must all be in the inode's block.
fn tail_of(attributes: &Attributes, size: u64) -> usize {
    let tail = usize::try_from(size % BLOCK as u64).expect("it is less than a block");
    if inode::BYTES + attributes.xattr_bytes() + tail <= BLOCK { tail } else { 0 }
}

fn block_at(offset: u64) -> u32 {
    (offset / BLOCK as u64).try_into().expect("the budget keeps an image far below 16 TiB")
}

fn superblock(inodes: u64, blocks: u32) -> Vec<u8> {
    let (no_checksum, has_mtimes, block_bits) = (0_u32, 2_u32, 12);
    [
        &MAGIC.to_le_bytes()[..],
        &no_checksum.to_le_bytes(),
        &has_mtimes.to_le_bytes(),
        &[block_bits, 0],
        &(ROOT_OFFSET >> SLOT.ilog2()).to_le_bytes(),
        &inodes.to_le_bytes(),
        // The time of the build.
        &[0; 12],
        &blocks.to_le_bytes(),
        // Inodes are counted from the first block, and no xattr is shared.
        &[0; 8],
        // Its UUID.
        b"mayfly template.",
    ]
    .concat()
}
