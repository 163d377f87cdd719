//! The many ways in which a layer may be written.

use std::fs;
use std::os::unix::fs::{FileExt, symlink};

use super::*;

#[test]
fn compression_makes_no_difference() {
    let tar = layer().file("a", noise(0, 3 << 20)).file("b", "1").tar();
    let (head, rest) = tar.split_at(1000);
    let zstd = |bytes| zstd::encode_all(bytes, 1).unwrap();
    let expected = digest(&image_of(&[(Compression::None, tar.clone())]));
    for layer in [
        (Compression::Gzip, [gzip(head), gzip(rest)].concat()),
        // The middle is a skippable frame, as in `zstd:chunked`.
        (
            Compression::Zstd,
            [zstd(head), b"\x50\x2a\x4d\x18\x01\0\0\0x".into(), zstd(rest)].concat(),
        ),
        // With no end marker, and then with no padding either.
        (Compression::None, tar[..tar.len() - 1024].into()),
        (Compression::None, tar[..tar.len() - 1535].into()),
    ] {
        assert_eq!(digest(&image_of(&[layer])), expected);
    }
}

#[test]
fn what_the_output_held_makes_no_difference() {
    let layers = plain([layer().file("zeros", [0; 9000])]);
    let used = NamedTempFile::new().unwrap();
    fs::write(used.path(), noise(0, 1 << 20)).unwrap();
    flatten([(Compression::None, layers[0].1.as_slice())], used.as_file()).unwrap();
    assert_eq!(digest(&used), digest(&image_of(&layers)));
}

#[test]
fn pax_records_override_the_header() {
    let files = files_of([layer()
        .entry(EntryType::XGlobalHeader, "global", "", b"13 comment=x\n", as_it_is)
        .pax(&[("path", b"\xff\nname"), ("size", b"5"), ("uid", b"3000000"), ("mtime", b"-1.25")])
        .entry(EntryType::Regular, "short", "", b"hello", |header| header.set_size(0))
        .pax(&[("linkpath", b"far"), ("gid", b"9"), ("mtime", b"7.1234567891")])
        .symlink("link", "near")
        .file(b"\xfe", "")
        .file("old-folder/", "")]);
    assert_eq!(files.summary(), r"\xfe=, \xff\nname=hello, link -> far, old-folder/");
    let (file, link) = (&files.0[r"\xff\nname"], &files.0["link"]);
    assert_eq!((file.owner, file.mtime), ((3_000_000, 0), (-2, 750_000_000)));
    assert_eq!((link.owner, link.mtime), ((0, 9), (7, 123_456_789)));
}

#[test]
fn every_format_of_gnu_tar_comes_back_out_of_fsck() {
    let folder = tempfile::tempdir().unwrap();
    let tree = folder.path().join("tree");
    let deep = tree.join("d".repeat(90));
    fs::create_dir_all(&deep).unwrap();
    for size in [0, 1, 4032, 4033, 4096, 4097, 3 << 20] {
        fs::write(deep.join(format!("{size:090}")), noise(size, size)).unwrap();
    }
    symlink("a//b/./c", tree.join("link")).unwrap();
    let sparse = File::create(tree.join("sparse")).unwrap();
    (1..60).for_each(|n| sparse.write_all_at(b"data", n * 20_000).unwrap());
    sparse.set_len(2_000_001).unwrap();
    for options in [
        "--format=ustar",
        "--format=gnu --sparse",
        "--format=posix --sparse-version=0.0",
        "--format=posix --sparse-version=0.1",
        "--format=posix --sparse-version=1.0",
    ] {
        let tar =
            run(Command::new("tar").args(options.split(' ')).args(["-c", "."]).current_dir(&tree));
        assert_eq!(tar.len() < 4 << 20, options.contains("sparse"));
        let (image, out) = (image_of(&[(Compression::None, tar)]), folder.path().join(options));
        run(Command::new("fsck.erofs")
            .arg(format!("--extract={}", out.display()))
            .arg(image.path()));
        run(Command::new("diff").args(["--recursive", "--no-dereference"]).args([&tree, &out]));
    }
}

#[test]
fn a_file_may_be_larger_than_4_gib() {
    let size = (4_u64 << 30) + 5000;
    let (total, map) = (size.to_string(), format!("{},3,{},3", size - 5000, size - 3));
    let records = [("GNU.sparse.size", total.as_bytes()), ("GNU.sparse.map", map.as_bytes())];
    let files =
        files_of([layer().pax(&records).file("huge", "abcxyz").file("next", noise(0, 9000))]);
    assert_eq!(files.0["huge"].size, size);
    assert!(files.0["huge"].contents.ends_with(&[&b"\0abc"[..], &[0; 4994], b"xyz"].concat()));
    assert_eq!(files.0["next"].contents, noise(0, 9000));
}
