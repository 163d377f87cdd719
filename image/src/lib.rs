//! Turns a template's layers into the root image that a guest mounts.
//!
//! ```text
//! source ─► archive ─► layer ─┬─► erofs: each file, as it is read
//!                             └─► tree: its name ─► erofs: the folders, at the end
//! ```
//!
//! It takes one pass, and nothing is unpacked on the host. The layers are hostile: `budget` has
//! every limit. Memory is about 250 bytes for each entry, and stays below 1.5 GiB.

mod archive;
mod budget;
mod erofs;
mod layer;
mod source;
#[cfg(test)]
mod tests;
mod tree;

use std::fs::File;
use std::io::{self, Read};

use mayfly_proto::limits::MAX_LAYERS;
pub use mayfly_proto::types::bundle::Compression;

use crate::archive::Archive;
use crate::budget::Budget;
use crate::erofs::Image;
use crate::layer::Flattening;
use crate::source::Source;
use crate::tree::Tree;

/// The same layers give the same bytes for as long as this stays the same. A saved VM holds offsets
/// into its image, so it can be resumed only on an image of the same layout.
pub const LAYOUT: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The layers are at fault, and would fail anywhere.
    #[error("{0}")]
    Refused(String),
    /// A layer's reader failed, or the output did.
    #[error(transparent)]
    Io(#[from] io::Error),
}

type Result<T, E = Error> = std::result::Result<T, E>;

/// Replaces the contents of `to` with an EROFS image. The lowest layer comes first, and each is read
/// to its end before the next is asked for.
pub fn flatten(
    layers: impl IntoIterator<Item = (Compression, impl Read)>,
    to: &File,
) -> Result<(), Error> {
    flatten_within(Budget::default(), layers, Some(to))
}

/// Refuses what `flatten` would, and writes nothing.
pub fn check(layers: impl IntoIterator<Item = (Compression, impl Read)>) -> Result<(), Error> {
    flatten_within(Budget::default(), layers, None)
}

fn flatten_within(
    budget: Budget,
    layers: impl IntoIterator<Item = (Compression, impl Read)>,
    to: Option<&File>,
) -> Result<()> {
    let Budget { mut stream, contents, entries, memory, lookups } = budget;
    let (tree, image) = (Tree::new(memory, lookups), Image::new(to)?);
    let mut flattening = Flattening { tree, image, entries, contents };
    for (number, (compression, mut layer)) in (1..).zip(layers) {
        require(usize::from(number) <= MAX_LAYERS, || {
            format!("an image has at most {MAX_LAYERS} layers")
        })?;
        flattening.tree.layer = number;
        let archive = Archive::new(Source::new(compression, &mut layer, &mut stream)?);
        flattening.add_layer(archive).map_err(|error| error.at(&format!("layer {number}")))?;
    }
    flattening.image.finish(&flattening.tree)
}

impl Error {
    fn at(self, place: &str) -> Self {
        match self {
            Self::Refused(reason) => Self::Refused(format!("{place}: {reason}")),
            ours => ours,
        }
    }
}

impl From<&str> for Error {
    fn from(reason: &str) -> Self {
        Self::Refused(reason.into())
    }
}

fn require(holds: bool, reason: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Refused(reason())) }
}
