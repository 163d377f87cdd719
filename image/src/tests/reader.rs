//! Reads an image back as the kernel would, sharing no code with the writer.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

/// By path, with odd bytes escaped. The root is "".
pub struct Files(pub BTreeMap<String, Item>);

#[derive(Debug, Default, PartialEq)]
pub struct Item {
    pub nid: u64,
    pub mode: u64,
    pub owner: (u64, u64),
    pub mtime: (i64, u64),
    pub links: u64,
    /// Or the first block.
    pub device: u64,
    pub size: u64,
    /// At most the last 16 MiB.
    pub contents: Vec<u8>,
    pub xattrs: BTreeMap<String, Vec<u8>>,
}

impl Files {
    pub fn read(image: &File) -> Self {
        let superblock = bytes(image, 1024, 128);
        assert_eq!(number(&superblock[36..40]) * 4096, image.metadata().unwrap().len());
        let root = number(&superblock[14..16]);
        let mut files = BTreeMap::new();
        let mut pending = vec![(String::new(), root, root, 2)];
        while let Some((path, nid, parent, kind)) = pending.pop() {
            let item = Item::read(image, nid);
            assert_eq!(item.mode >> 12, [0, 8, 4, 2, 6, 1, 12, 10][usize::from(kind)], "{path}");
            if item.is_folder() {
                let children = item.children();
                assert!(children.is_sorted_by(|a, b| a.0 < b.0), "{path} is out of order");
                assert!(children.contains(&(b".", nid, 2)));
                assert!(children.contains(&(b"..", parent, 2)));
                assert_eq!(item.links, children.iter().filter(|child| child.2 == 2).count() as u64);
                for (name, child, kind) in children {
                    if name != b"." && name != b".." {
                        let path = format!("{path}/{}", name.escape_ascii());
                        pending.push((path.trim_start_matches('/').into(), child, nid, kind));
                    }
                }
            }
            files.insert(path, item);
        }
        let mut names = BTreeMap::<u64, u64>::new();
        files.values().for_each(|item| *names.entry(item.nid).or_default() += 1);
        assert!(files.values().all(|item| item.is_folder() || item.links == names[&item.nid]));
        assert_eq!(number(&superblock[16..24]), names.len() as u64);
        Self(files)
    }

    /// `folder/`, `link -> target` or `file=contents`, in order.
    pub fn summary(&self) -> String {
        let lines = self.0.iter().skip(1).map(|(path, item)| match item.mode >> 12 {
            4 => format!("{path}/"),
            10 => format!("{path} -> {}", item.contents.escape_ascii()),
            _ => format!("{path}={}", item.contents.escape_ascii()),
        });
        lines.collect::<Vec<_>>().join(", ")
    }
}

impl Item {
    pub fn is_folder(&self) -> bool {
        self.mode >> 12 == 4
    }

    fn read(image: &File, nid: u64) -> Self {
        let inode = bytes(image, nid * 32, 64);
        let field = |at: usize, length: usize| number(&inode[at..at + length]);
        let (size, device) = (field(8, 8), field(16, 4));
        let xattr_bytes = if field(2, 2) == 0 { 0 } else { 8 + 4 * field(2, 2) };
        let tail_at = nid * 32 + 64 + xattr_bytes;
        let body = match field(0, 2) {
            1 => size,
            5 => (size.div_ceil(4096) - 1) * 4096,
            other => panic!("the format {other}"),
        };
        assert!(tail_at % 4096 + (size - body) <= 4096, "a tail crosses blocks");
        let skipped = size.saturating_sub(16 << 20);
        let mut contents = bytes(image, device * 4096 + skipped, body - skipped);
        contents.extend(bytes(image, tail_at, size - body));
        Self {
            nid,
            mode: field(4, 2),
            owner: (field(24, 4), field(28, 4)),
            mtime: (field(32, 8).cast_signed(), field(40, 4)),
            links: field(44, 4),
            device,
            size,
            contents,
            xattrs: xattrs(bytes(image, nid * 32 + 64, xattr_bytes).get(12..).unwrap_or_default()),
        }
    }

    fn children(&self) -> Vec<(&[u8], u64, u8)> {
        let mut children = Vec::new();
        for block in self.contents.chunks(4096) {
            for entry in block[..short(&block[8..])].chunks(12).enumerate() {
                let (next, entry) = ((entry.0 + 1) * 12, entry.1);
                let is_last = next == short(&block[8..]);
                let end = if is_last { block.len() } else { short(&block[next + 8..]) };
                let name = block[short(&entry[8..])..end].split(|&byte| byte == 0).next().unwrap();
                children.push((name, number(&entry[..8]), entry[10]));
            }
        }
        children
    }
}

fn xattrs(mut rest: &[u8]) -> BTreeMap<String, Vec<u8>> {
    let (access, default) = ("system.posix_acl_access", "system.posix_acl_default");
    let prefixes = ["", "user.", access, default, "trusted.", "lustre.", "security."];
    let mut xattrs = BTreeMap::new();
    while !rest.is_empty() {
        let (name, value) = rest[4..].split_at(rest[0].into());
        let value = &value[..short(&rest[2..])];
        let prefix = prefixes[usize::from(rest[1])];
        xattrs.insert(format!("{prefix}{}", name.escape_ascii()), value.into());
        rest = &rest[(4 + name.len() + value.len()).next_multiple_of(4)..];
    }
    xattrs
}

fn bytes(image: &File, offset: u64, length: u64) -> Vec<u8> {
    let mut bytes = vec![0; length.try_into().unwrap()];
    image.read_exact_at(&mut bytes, offset).unwrap();
    bytes
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

fn short(bytes: &[u8]) -> usize {
    u16::from_le_bytes([bytes[0], bytes[1]]).into()
}
