mod formats;
mod model;
mod reader;
mod refusals;
mod semantics;

use std::fs::File;
use std::process::Command;

use tar::{Builder, EntryType, Header};
use tempfile::NamedTempFile;

use self::reader::Files;
use crate::{Compression, flatten};

/// Writes what it is told, however wrong.
struct Layer(Builder<Vec<u8>>);

fn layer() -> Layer {
    Layer(Builder::new(Vec::new()))
}

fn as_it_is(_: &mut Header) {}

impl Layer {
    fn file(self, name: impl AsRef<[u8]>, contents: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, name, "", contents.as_ref(), as_it_is)
    }

    fn folder(self, name: &str, mode: u32) -> Self {
        self.entry(EntryType::Directory, name, "", &[], |header| header.set_mode(mode))
    }

    fn symlink(self, name: &str, target: &str) -> Self {
        self.entry(EntryType::Symlink, name, target, &[], as_it_is)
    }

    fn link(self, name: &str, target: &str) -> Self {
        self.entry(EntryType::Link, name, target, &[], as_it_is)
    }

    fn device(self, kind: EntryType, name: &str, major: u32, minor: u32) -> Self {
        self.entry(kind, name, "", &[], |header| {
            header.set_device_major(major).unwrap();
            header.set_device_minor(minor).unwrap();
        })
    }

    /// For the next entry.
    fn pax(mut self, records: &[(&str, &[u8])]) -> Self {
        self.0.append_pax_extensions(records.iter().copied()).unwrap();
        self
    }

    fn entry(
        mut self,
        kind: EntryType,
        name: impl AsRef<[u8]>,
        target: &str,
        contents: &[u8],
        adjust: impl FnOnce(&mut Header),
    ) -> Self {
        let mut header = Header::new_gnu();
        let fields = header.as_old_mut();
        for (field, text, long) in [
            (&mut fields.name, name.as_ref(), EntryType::GNULongName),
            (&mut fields.linkname, target.as_bytes(), EntryType::GNULongLink),
        ] {
            field.iter_mut().zip(text).for_each(|(slot, byte)| *slot = *byte);
            if text.len() > field.len() {
                self = self.entry(long, "@LongLink", "", &[text, &[0]].concat(), as_it_is);
            }
        }
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_size(contents.len() as u64);
        adjust(&mut header);
        header.set_cksum();
        self.0.append(&header, contents).unwrap();
        self
    }

    fn tar(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

/// It has passed `fsck.erofs`.
fn image_of(layers: &[(Compression, Vec<u8>)]) -> NamedTempFile {
    let image = NamedTempFile::new().unwrap();
    flatten(layers.iter().map(|(kind, bytes)| (*kind, bytes.as_slice())), image.as_file()).unwrap();
    run(Command::new("fsck.erofs").arg(image.path()));
    image
}

fn plain(layers: impl IntoIterator<Item = Layer>) -> Vec<(Compression, Vec<u8>)> {
    layers.into_iter().map(|layer| (Compression::None, layer.tar())).collect()
}

fn files_of(layers: impl IntoIterator<Item = Layer>) -> Files {
    Files::read(image_of(&plain(layers)).as_file())
}

fn digest(image: &NamedTempFile) -> String {
    let file = File::open(image.path()).unwrap();
    blake3::Hasher::new().update_reader(file).unwrap().finalize().to_string()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, bytes).unwrap();
    encoder.finish().unwrap()
}

/// The same for a seed, in every release.
fn noise(seed: usize, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(seed.to_string().as_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

fn run(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && complaint.is_empty(), "{command:?}: {complaint}");
    output.stdout
}
