//! Layers that are hostile or damaged.

use std::io::{self, Read, Write};

use proptest::prelude::*;

use super::*;
use crate::budget::{Allowance, Budget};
use crate::{Error, check, flatten_within};

fn refusal(budget: Budget, layers: &[(Compression, Vec<u8>)]) -> String {
    let layers = layers.iter().map(|(kind, bytes)| (*kind, bytes.as_slice()));
    match flatten_within(budget, layers, None) {
        Err(Error::Refused(reason)) => reason,
        other => panic!("not refused: {other:?}"),
    }
}

#[test]
fn a_refusal_names_the_layer_and_the_entry() {
    let layers = plain([layer(), layer().file("a/../../\x1b", "")]);
    assert_eq!(
        refusal(Budget::default(), &layers),
        r#"layer 2: "a/../../\u{1b}": it leads out of the image's root"#
    );
}

#[test]
fn hostile_entries_are_refused() {
    // No contents follow, so one that was buffered first would be refused as cut short.
    let claim = |kind, size| layer().entry(kind, "f", "", &[], |header| header.set_size(size));
    let with = |key: &str, value: &[u8]| layer().pax(&[(key, value)]).file("f", "");
    let sparse = |size: &[u8], map: &[u8], contents| {
        layer().pax(&[("GNU.sparse.size", size), ("GNU.sparse.map", map)]).file("f", contents)
    };
    let half = [0; 65_535];
    let halves = [("SCHILY.xattr.user.a", &half[..]), ("SCHILY.xattr.user.b", &half)];
    let deep = "d/".repeat(1000);
    for (layer, reason) in [
        (layer().file("/../f", ""), "leads out"),
        (layer().file("../.wh.f", ""), "leads out"),
        (layer().file("f", "").link("l", "../f"), "target leads out"),
        (layer().link("l", "/etc/passwd"), "the image lacks"),
        (layer().folder("d", 0).link("d/l", "d"), "link to a folder"),
        (layer().symlink("a", "b").symlink("b", "/a").file("a/f", ""), "a loop"),
        (layer().symlink("a", ""), "target is not valid"),
        (layer().file("f", "").file("f/g", ""), "folders is a file"),
        (layer().symlink(".", "/"), "root must be a folder"),
        (layer().file("d/.wh...", ""), "names nothing"),
        (layer().file("n".repeat(256), ""), "at most 255 bytes"),
        (layer().folder(&deep, 0).symlink("l", &deep).folder(&format!("l/{deep}"), 0), "1024 deep"),
        (layer().device(EntryType::Char, "c", 4096, 0), "no device"),
        (claim(EntryType::Regular, 65 << 30), "68719476736 bytes of files"),
        (claim(EntryType::XHeader, 1 << 32), "a PAX header takes at most"),
        (claim(EntryType::GNULongName, 1 << 32), "a path takes at most"),
        (claim(EntryType::new(b'M'), 0), "tar type 'M'"),
        (layer().entry(EntryType::XHeader, "x", "", b"99 a=b\n", as_it_is).file("f", ""), "PAX"),
        (layer().pax(&[("path", b"f")]), "cut short"),
        (with("path", &[b'/'; 4096]), "a path takes at most"),
        (with("path", b"a\0b"), "NUL"),
        (with("uid", b"4294967296"), "uid is not valid"),
        (with("size", b"-1"), "size is not valid"),
        (with("SCHILY.xattr.user.a", &[0; 65_536]), "at most 65535 bytes"),
        (with(&format!("SCHILY.xattr.user.{}", "n".repeat(251)), b""), "xattr's name"),
        (layer().pax(&halves).file("f", ""), "xattrs take at most"),
        (sparse(b"99999999999999", b"0,1", "x"), "bytes of files"),
        (sparse(b"9", b"4,1,0,1", "xx"), "sparse map"),
        (sparse(b"9", b"9,1", "x"), "sparse map"),
        (sparse(b"9", b"0,1", "xx"), "sparse map"),
    ] {
        let said = refusal(Budget::default(), &plain([layer]));
        assert!(said.contains(reason), "{said:?} lacks {reason:?}");
    }
}

#[test]
fn limits_count_all_layers_together() {
    type Pick = fn(&mut Budget) -> &mut Allowance;
    let limits: [(Pick, u64, &str); 5] = [
        (|budget| &mut budget.stream, 10_000, "bytes once unpacked"),
        (|budget| &mut budget.contents, 5000, "bytes of files"),
        (|budget| &mut budget.entries, 1, "entries"),
        (|budget| &mut budget.memory, 1000, "bytes of names"),
        (|budget| &mut budget.lookups, 1, "steps"),
    ];
    let one = (Compression::Gzip, gzip(&layer().file("d/f", [0; 5000]).tar()));
    for (pick, limit, unit) in limits {
        let mut budget = Budget::default();
        pick(&mut budget).limit = limit;
        let said = refusal(budget, &[one.clone(), one.clone()]);
        assert!(said.starts_with("layer 2") && said.contains(&format!("{limit} {unit}")), "{said}");
    }
    assert!(refusal(Budget::default(), &vec![one; 257]).contains("at most 256 layers"));
}

#[test]
fn damage_is_the_images_fault() {
    let tar = layer().file("a", noise(0, 5000)).file("b", "").tar();
    let (gzip, zstd) = (gzip(&tar), zstd::encode_all(tar.as_slice(), 1).unwrap());
    let flipped =
        |bytes: &[u8], at: usize| [&bytes[..at], &[!bytes[at]], &bytes[at + 1..]].concat();
    let mut wide = zstd::Encoder::new(Vec::new(), 1).unwrap();
    wide.window_log(28).unwrap();
    wide.write_all(&tar).unwrap();
    for (kind, bytes, reason) in [
        (Compression::None, tar[..2048].into(), r#""a": the layer is cut short"#),
        (Compression::None, tar[..5700].into(), r#"after "a": the layer is cut short"#),
        (Compression::None, flipped(&tar, 5632), "damaged"),
        (Compression::None, [&[0; 512], &tar[..]].concat(), "damaged"),
        (Compression::None, gzip.clone(), "not a tar archive"),
        (Compression::Gzip, tar.clone(), "can't be decompressed"),
        (Compression::Gzip, gzip[..gzip.len() - 1].into(), "can't be decompressed"),
        (Compression::Gzip, flipped(&gzip, gzip.len() - 6), "can't be decompressed"),
        (Compression::Zstd, zstd[..zstd.len() - 1].into(), "can't be decompressed"),
        (Compression::Zstd, wide.finish().unwrap(), "too much memory"),
    ] {
        let said = refusal(Budget::default(), &[(kind, bytes)]);
        assert!(said.contains(reason), "{said:?} lacks {reason:?}");
    }
}

#[test]
fn a_reader_or_an_output_that_fails_is_not_the_images_fault() {
    struct Broken;
    impl Read for Broken {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::new(io::ErrorKind::UnexpectedEof, "ours"))
        }
    }
    let tar = layer().file("a", noise(0, 5000)).tar();
    for (kind, bytes) in [
        (Compression::None, tar.clone()),
        (Compression::Gzip, gzip(&tar)),
        (Compression::Zstd, zstd::encode_all(tar.as_slice(), 1).unwrap()),
    ] {
        for length in [0, 5, 2000, bytes.len()] {
            let error = check([(kind, bytes[..length].chain(Broken))]).unwrap_err();
            assert!(matches!(&error, Error::Io(cause) if cause.to_string() == "ours"), "{error:?}");
        }
    }
    let read_only = File::open(NamedTempFile::new().unwrap().path()).unwrap();
    let outcome = flatten([(Compression::None, tar.as_slice())], &read_only);
    assert!(matches!(outcome, Err(Error::Io(_))));
}

#[test]
fn a_mangled_sparse_map_or_long_name_is_judged_alike_however_it_is_read() {
    struct Trickle<'a>(&'a [u8]);
    impl Read for Trickle<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let most = buffer.len().min(7);
            self.0.read(&mut buffer[..most])
        }
    }
    let mut lines = b"2\n5\n1\n90\n2\n".to_vec();
    lines.resize(512, 0);
    lines.extend(b"xyz");
    let old_style = |header: &mut Header| {
        let header = header.as_gnu_mut().unwrap();
        header.sparse[0].set_offset(5);
        header.sparse[0].set_length(3);
        header.set_real_size(99);
    };
    let samples = [
        layer().pax(&[("GNU.sparse.major", b"1"), ("GNU.sparse.realsize", b"99")]).file("f", lines),
        layer().entry(EntryType::GNUSparse, "f", "", b"xyz", old_style),
        layer().symlink(&"d/".repeat(60), &"../t".repeat(30)),
    ];
    // Without the blocks that end it, so that more edits land on what is parsed.
    let samples = samples.map(Layer::tar).map(|tar| tar[..tar.len() - 1024].to_vec());
    let mut budget = Budget::default();
    budget.contents.limit = 1 << 16;
    let verdict =
        |tar: &mut dyn Read| match flatten_within(budget, [(Compression::None, tar)], None) {
            Ok(()) => None,
            Err(Error::Refused(reason)) => Some(reason),
            Err(Error::Io(error)) => panic!("the worker is blamed for {error}"),
        };
    assert!(samples.iter().all(|tar| verdict(&mut tar.as_slice()).is_none()));
    mayfly_fuzz::fuzz(1000, &samples, |tar| {
        let mut tar = tar.to_vec();
        tar.as_chunks_mut().0.iter_mut().for_each(mend_checksum);
        assert_eq!(verdict(&mut tar.as_slice()), verdict(&mut Trickle(&tar)));
    });
}

/// Or no edit of a header would get past it.
fn mend_checksum(block: &mut [u8; 512]) {
    if block[257..262] == *b"ustar" {
        let mut header = Header::from_byte_slice(block).clone();
        header.set_cksum();
        *block = *header.as_bytes();
    }
}

proptest! {
    #![proptest_config(model::seeded(2000))]

    #[test]
    fn a_mangled_layer_is_refused_or_gives_a_sound_image(
        edits in prop::collection::vec((0..10_usize, 0..380_usize, any::<u8>()), 1..6),
    ) {
        let mut tar = layer()
            .pax(&[("GNU.sparse.size", b"99"), ("GNU.sparse.map", b"5,1"), ("mtime", b"1.5")])
            .file("d/f", "x")
            .pax(&[("SCHILY.xattr.user.a", b"b")])
            .symlink("s", "d")
            .link("s/l", "d/f")
            .device(EntryType::Char, "c", 1, 1)
            .file("d/.wh.f", "")
            .tar();
        for (block, at, byte) in edits {
            let block = &mut tar.as_chunks_mut().0[block];
            block[at] = byte;
            mend_checksum(block);
        }
        let image = tempfile::tempfile().unwrap();
        match flatten([(Compression::None, tar.as_slice())], &image) {
            Ok(()) => drop(Files::read(&image)),
            Err(error) => prop_assert!(matches!(error, Error::Refused(_))),
        }
    }
}
