//! What a hostile image may cost, over all of its layers.

use mayfly_proto::limits::{MAX_IMAGE_BYTES, MAX_IMAGE_ENTRIES};

use crate::{Result, require};

/// Of a path, or of a link's target.
pub const MAX_PATH: usize = 4095;
pub const MAX_NAME: usize = 255;
/// Of folders within each other.
pub const MAX_DEPTH: u16 = 1024;
/// Followed on one path, as in Linux.
pub const MAX_LINKS: usize = 40;
pub const MAX_PAX_BYTES: usize = 1 << 20;
/// Of one file's xattrs, as EROFS stores them.
pub const MAX_XATTR_BYTES: usize = 128 << 10;
/// Of data between the holes of one sparse file.
pub const MAX_REGIONS: usize = 1 << 20;
/// 128 MiB, which is what `zstd` itself accepts unless told otherwise.
pub const MAX_WINDOW_LOG: u32 = 27;

#[derive(Clone, Copy)]
pub struct Budget {
    /// Of the tar streams.
    pub stream: Allowance,
    /// The sizes that files declare, which may be far more if they are sparse.
    pub contents: Allowance,
    pub entries: Allowance,
    /// An estimate from above of what the tree of names holds.
    pub memory: Allowance,
    /// A chain of links can make each entry cost thousands.
    pub lookups: Allowance,
}

impl Default for Budget {
    fn default() -> Self {
        let entries = MAX_IMAGE_ENTRIES as u64;
        Self {
            stream: Allowance::new(MAX_IMAGE_BYTES, "bytes once unpacked"),
            contents: Allowance::new(MAX_IMAGE_BYTES, "bytes of files"),
            entries: Allowance::new(entries, "entries"),
            memory: Allowance::new(1 << 30, "bytes of names, links and folders"),
            lookups: Allowance::new(entries * 64, "steps along its paths and links"),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Allowance {
    pub limit: u64,
    spent: u64,
    unit: &'static str,
}

impl Allowance {
    fn new(limit: u64, unit: &'static str) -> Self {
        Self { limit, spent: 0, unit }
    }

    pub fn spend(&mut self, amount: u64) -> Result<()> {
        self.spent = self.spent.saturating_add(amount);
        require(self.spent <= self.limit, || {
            format!("an image has at most {} {}; make it smaller", self.limit, self.unit)
        })
    }
}
