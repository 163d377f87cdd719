//! A folder's contents. Each block has fixed-size entries and then their names, all in order.

use rustix::fs::FileType;

use super::{BLOCK, SLOT};

const ENTRY: usize = 12;

pub struct Child<'a> {
    pub name: &'a [u8],
    pub kind: FileType,
    /// Where its inode is.
    pub offset: u64,
}

/// `.` and `..` take their places in the order like any other name.
pub fn encode(mut children: Vec<Child>) -> Vec<u8> {
    children.sort_by_key(|child| child.name);
    let mut bytes = Vec::new();
    let mut rest = children.as_slice();
    while !rest.is_empty() {
        let mut used = 0;
        let fitting = rest.iter().take_while(|child| {
            used += ENTRY + child.name.len();
            used <= BLOCK
        });
        let block;
        (block, rest) = rest.split_at(fitting.count());
        bytes.resize(bytes.len().next_multiple_of(BLOCK), 0);
        let mut name_offset = block.len() * ENTRY;
        for child in block {
            bytes.extend((child.offset / SLOT as u64).to_le_bytes());
            bytes.extend(u16::try_from(name_offset).expect("it is in a block").to_le_bytes());
            bytes.extend([code_of(child.kind), 0]);
            name_offset += child.name.len();
        }
        bytes.extend(block.iter().flat_map(|child| child.name));
    }
    bytes
}

fn code_of(kind: FileType) -> u8 {
    match kind {
        FileType::Unknown => 0,
        FileType::RegularFile => 1,
        FileType::Directory => 2,
        FileType::CharacterDevice => 3,
        FileType::BlockDevice => 4,
        FileType::Fifo => 5,
        FileType::Socket => 6,
        FileType::Symlink => 7,
    }
}
