//! What layers add up to.

use std::os::unix::fs::MetadataExt;

use super::*;

#[test]
fn nothing_gives_an_empty_root() {
    let kinds = [Compression::None, Compression::Gzip, Compression::Zstd];
    for layers in [Vec::new(), plain([layer()]), kinds.map(|kind| (kind, Vec::new())).into()] {
        let files = Files::read(image_of(&layers).as_file());
        assert_eq!((files.0.len(), files.0[""].mode), (1, 0o40755));
    }
}

#[test]
fn whiteouts_hide_only_lower_layers_wherever_they_come() {
    let lower = || layer().folder("d/sub", 0o700).file("d/sub/old", "").file("d/old", "");
    for marker in ["d/.wh..wh..opq", ".wh.d", ".wh..wh..opq"] {
        let first = layer().file(marker, "").file("d/sub/new", "1");
        let last = layer().file("d/sub/new", "1").file(marker, "");
        for upper in [first, last] {
            let files = files_of([lower(), upper]);
            assert_eq!(files.summary(), "d/, d/sub/, d/sub/new=1", "{marker}");
            assert_eq!(files.0["d/sub"].mode, 0o40755);
        }
    }
}

#[test]
fn a_whiteout_does_not_go_through_the_link_that_replaced_its_folder() {
    let lower = layer().file("lib/a", "1").file("usr/a", "2");
    let upper = layer().symlink("lib", "usr").file("lib/.wh.a", "").file("none/.wh.a", "");
    assert_eq!(files_of([lower, upper]).summary(), "lib -> usr, usr/, usr/a=2");
}

#[test]
fn a_folder_merges_with_a_folder_and_replaces_anything_else() {
    let lower =
        layer().file("a/x", "").file("b", "").symlink("c", "a").file("d/x", "").file("e", "");
    let upper = layer().file("a", "1").folder("b", 0).folder("c", 0).folder("./d/", 0o1777);
    let files = files_of([lower, upper.file("/e/../e//y", "2").folder("./", 0o750)]);
    assert_eq!(files.summary(), "a=1, b/, c/, d/, d/x=, e/, e/y=2");
    assert_eq!((files.0["d"].mode, files.0[""].mode), (0o41777, 0o40750));
}

#[test]
fn links_among_parents_are_followed_within_the_root() {
    let lower = layer()
        .file("usr/bin/old", "")
        .symlink("bin", "usr/bin")
        .symlink("usr/up", "../../../etc")
        .symlink("usr/run", "/run/");
    let upper = layer().file("bin/sh", "1").file("usr/up/passwd", "2").link("usr/run/sh", "bin/sh");
    assert_eq!(
        files_of([lower, upper.file("bin/.wh.old", "")]).summary(),
        "bin -> usr/bin, etc/, etc/passwd=2, run/, run/sh=1, usr/, usr/bin/, usr/bin/sh=1, \
         usr/run -> /run/, usr/up -> ../../../etc"
    );
}

#[test]
fn a_hard_link_keeps_the_file_that_its_target_was() {
    let upper = layer().link("c", "./a").file("a", "new").link("b", "b");
    let files = files_of([layer().file("a", "old").link("b", "/a"), upper]);
    assert_eq!(files.summary(), "a=new, b=old, c=old");
    assert_eq!((files.0["b"].nid, files.0["b"].links), (files.0["c"].nid, 2));
}

#[test]
fn attributes_are_kept() {
    let files = files_of([layer()
        .entry(EntryType::Regular, "su", "", b"x", |header| {
            header.set_mode(0o104755);
            header.set_uid(4_000_000_000);
            header.set_gid(70_000);
            header.set_mtime(1 << 34);
        })
        .device(EntryType::Char, "char", 1, 3)
        .device(EntryType::Block, "block", 259, 0x12345)
        .device(EntryType::Fifo, "fifo", 0, 0)
        .file("whiteout", "")
        .device(EntryType::Char, "whiteout", 0, 0)
        .link("its-link", "whiteout")]);
    let su = &files.0["su"];
    assert_eq!((su.mode, su.owner, su.mtime), (0o104755, (4_000_000_000, 70_000), (1 << 34, 0)));
    assert_eq!((files.0["char"].mode, files.0["char"].device), (0o20644, 0x103));
    assert_eq!((files.0["block"].mode, files.0["block"].device), (0o60644, 0x1231_0345));
    assert_eq!(files.0["fifo"].mode, 0o10644);
    assert_eq!(files.summary(), "block=, char=, fifo=, su=x");
}

#[test]
fn xattrs_are_kept_unless_they_would_steer_the_overlay() {
    let large = noise(0, 65_535);
    let records: [(&str, &[u8]); 9] = [
        ("SCHILY.xattr.security.capability", b"\x01\0\n=\n"),
        ("SCHILY.xattr.system.posix_acl_access", b"access"),
        ("SCHILY.xattr.system.posix_acl_default", b"default"),
        ("SCHILY.xattr.trusted.mine", b"y"),
        ("SCHILY.xattr.user.empty", b""),
        ("SCHILY.xattr.user.large", &large),
        ("SCHILY.xattr.trusted.overlay.opaque", b"y"),
        ("SCHILY.xattr.com.apple.quarantine", b"y"),
        ("comment", b"y"),
    ];
    let upper = layer().pax(&records).folder("d", 0o755).pax(&records).folder("/", 0o755);
    let files = files_of([upper.pax(&records).file("f", "contents")]);
    let mut kept: std::collections::BTreeMap<_, _> =
        records[..6].iter().map(|(key, value)| (key[13..].to_owned(), value.to_vec())).collect();
    assert!(files.0["d"].xattrs == kept && files.0[""].xattrs == kept);
    kept.remove("system.posix_acl_default");
    assert!(files.0["f"].xattrs == kept);
    assert_eq!(files.summary(), "d/, f=contents");
}

#[test]
fn a_huge_folder_of_small_files_is_compact() {
    // Some names sort before `.`.
    let name = |n: usize| format!("d/{}{n}", ["!", "-", "a", "é"][n % 4]);
    let many = (0..100_000).fold(layer(), |layer, n| layer.file(name(n), noise(n, n % 300)));
    let image = image_of(&plain([many]));
    let files = Files::read(image.as_file());
    assert_eq!(files.0.len(), 100_002);
    assert_eq!(files.0[&name(99_998)].contents, noise(99_998, 98));
    assert!(image.as_file().metadata().unwrap().len() < 100_000 * 260);
}

#[test]
fn zeros_and_replaced_files_take_no_space() {
    let secret = [noise(1, 8 << 20), b"a secret".into()].concat();
    let lower = layer().file("zeros", vec![0; 8 << 20]).file("secret", secret);
    let image = image_of(&plain([lower, layer().file(".wh.secret", "")]));
    assert!(image.as_file().metadata().unwrap().blocks() * 512 < 100_000);
    assert!(!std::fs::read(image.path()).unwrap().windows(8).any(|bytes| bytes == b"a secret"));
}

/// Saved VMs depend on it. If this fails, either undo the change, or raise `LAYOUT` and pin both anew.
#[test]
fn the_layout_is_pinned() {
    let files = |layer: Layer, step: usize| {
        (0..900).step_by(step).fold(layer, |layer, n| {
            layer.file(format!("{}/file-{n}", n % 3), noise(n + step, n * n % 9001))
        })
    };
    let lower = files(layer(), 1)
        .pax(&[("SCHILY.xattr.user.a", b"b"), ("mtime", b"5.25"), ("uid", b"7")])
        .folder("1", 0o700)
        .symlink("link", &"./".repeat(2040))
        .device(EntryType::Block, "disk", 8, 1);
    let upper = files(layer(), 7).file("2/.wh..wh..opq", "").link("link/hard", "1/file-1");
    let image = image_of(&plain([lower, upper]));
    assert_eq!(
        (crate::LAYOUT, digest(&image).as_str()),
        (1, "faf7a3b185fe48a74f79b3725f9619935999f312fef488aed694310a6927ac24")
    );
}
