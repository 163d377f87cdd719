use std::io::{Read, Write};
use std::os::unix::fs::symlink;
use std::time::Duration;

use tempfile::TempDir;

use super::*;
use crate::recipe::Files;

/// The context is `in`, and `secret` lies beside it. Each file holds its own path.
fn folder(paths: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    for path in paths.split(' ').chain(["../secret"]) {
        let full = folder.path().join("in").join(path);
        fs::create_dir_all(full.parent().unwrap()).unwrap();
        fs::write(full, path).unwrap();
    }
    folder
}

fn select(folder: &TempDir, rules: &str, pattern: &str) -> Result<Selection> {
    let mut selection = Selection::new();
    Context::new(&folder.path().join("in"), Ignore::parse(rules)?)?.select(
        pattern,
        true,
        &mut selection,
    )?;
    Ok(selection)
}

fn packed(folder: &TempDir, rules: &str, pattern: &str) -> Result<String> {
    let mut tar = Vec::new();
    select(folder, rules, pattern)?.pack(&mut tar)?;
    let show = |entry: std::io::Result<tar::Entry<_>>| {
        let mut entry = entry.unwrap();
        let mut shown = entry.path().unwrap().display().to_string();
        if let Some(target) = entry.link_name().unwrap() {
            shown += &format!(">{}", target.display());
        } else if entry.size() > 0 {
            shown += "=";
            entry.read_to_string(&mut shown).unwrap();
        }
        shown
    };
    Ok(Vec::from_iter(tar::Archive::new(&*tar).entries()?.map(show)).join(" "))
}

#[test]
fn patterns_and_rules_choose_the_files() {
    let folder = folder("a.txt b.txt d/e/keep d/e/lose d/f/lose");
    for (rules, pattern, expected) in [
        ("", "*.txt", "0/a.txt=a.txt 1/b.txt=b.txt"),
        ("a*", "./*.txt", "0/b.txt=b.txt"),
        ("", "/d/*/lose", "0/lose=d/e/lose 1/lose=d/f/lose"),
        ("", "none*", ""),
        ("*\n!**/keep", ".", "0 0/d 0/d/e 0/d/e/keep=d/e/keep"),
        ("d\n!d/e/keep", "d/", "0 0/e 0/e/keep=d/e/keep"),
        ("**/lose", "d/f", "0"),
    ] {
        assert_eq!(packed(&folder, rules, pattern).unwrap(), expected, "{rules} {pattern}");
    }
    for pattern in ["d", "d/e/keep"] {
        assert!(packed(&folder, "d", pattern).unwrap_err().to_string().contains(".dockerignore"));
    }
}

#[test]
fn no_link_leads_out_of_the_context_or_to_what_is_hidden() {
    let folder = folder("d/file hidden");
    let outside = folder.path().to_str().unwrap();
    for (name, target) in [
        ("up", "../secret"),
        ("out", outside),
        ("rooted", "/d/file"),
        ("d/link", "../../secret"),
        ("peek", "hidden"),
        ("loop", "loop"),
    ] {
        symlink(target, folder.path().join("in").join(name)).unwrap();
    }
    for pattern in ["up", "../secret", "out/secret", "d/link", "peek", "loop"] {
        assert!(packed(&folder, "hidden", pattern).is_err(), "{pattern}");
    }
    assert_eq!(packed(&folder, "", "out/*").unwrap(), "");
    assert_eq!(packed(&folder, "", "rooted").unwrap(), "0/rooted=d/file");
    assert_eq!(packed(&folder, "", "d").unwrap(), "0 0/file=d/file 0/link>../../secret");

    let selection = select(&folder, "", "d/file").unwrap();
    fs::write(folder.path().join("file"), "outside").unwrap();
    fs::rename(folder.path().join("in/d"), folder.path().join("moved")).unwrap();
    symlink(outside, folder.path().join("in/d")).unwrap();
    assert!(selection.pack(&mut Vec::new()).unwrap_err().to_string().contains("replaced"));
}

#[test]
fn an_archive_is_unpacked_unless_it_leads_out() {
    let folder = folder("plain.tar");
    let write = |name: &str| {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_mode(0o644);
        header.set_size(2);
        header.set_cksum();
        let mut tar = tar::Builder::new(Vec::new());
        tar.append(&header, &b"hi"[..]).unwrap();
        header.set_size(0);
        header.set_entry_type(tar::EntryType::Link);
        tar.append_link(&mut header, "same", "a/b").unwrap();
        let file = fs::File::create(folder.path().join("in/any")).unwrap();
        let mut gzip = flate2::write::GzEncoder::new(file, flate2::Compression::fast());
        gzip.write_all(&tar.into_inner().unwrap()).unwrap();
    };
    write("./a/b");
    assert_eq!(packed(&folder, "", "any").unwrap(), "0 0/a/b=hi 0/same>0/a/b");
    assert_eq!(packed(&folder, "", "plain.tar").unwrap(), "0/plain.tar=plain.tar");
    write("../b");
    assert!(format!("{:#}", packed(&folder, "", "any").unwrap_err()).contains("leads out"));
}

#[test]
fn a_fingerprint_sees_a_change_that_keeps_the_size_and_the_mtime() {
    let folder = folder("a");
    let settled = || loop {
        match select(&folder, "", ".").unwrap().fingerprint() {
            Some(fingerprint) => break fingerprint,
            None => std::thread::sleep(Duration::from_millis(20)),
        }
    };
    let first = settled();
    assert_eq!(first, settled());
    let mut file = fs::File::options().write(true).open(folder.path().join("in/a")).unwrap();
    let mtime = file.metadata().unwrap().modified().unwrap();
    file.write_all(b"b").and_then(|()| file.set_modified(mtime)).unwrap();
    assert_ne!(first, settled());
}
