use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use tar::EntryType::{Char, Directory, Fifo, GNULongName, GNUSparse, Link, Regular, Symlink};
use tar::Header;
use tempfile::TempDir;

use super::*;

/// One entry, with none of the checks of `tar::Builder`. `body` is a link's target, or contents.
fn entry(kind: EntryType, name: &str, body: &str) -> Vec<u8> {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(0o6755);
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    let mut contents = body.as_bytes();
    if matches!(kind, Symlink | Link) {
        header.set_link_name_literal(std::mem::take(&mut contents)).unwrap();
    }
    if kind == GNUSparse {
        let gnu = header.as_gnu_mut().unwrap();
        gnu.set_real_size(1 << 30);
        gnu.sparse[0].set_offset(1 << 30);
        gnu.sparse[0].set_length(0);
    }
    header.set_size(contents.len() as u64);
    header.set_cksum();
    let mut bytes = [header.as_bytes(), contents].concat();
    bytes.resize(bytes.len().next_multiple_of(512), 0);
    bytes
}

fn root() -> Vec<u8> {
    entry(Directory, "0", "")
}

/// A folder that holds `precious`, and beside it the destination `dst`.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        let home = Self(tempfile::tempdir().unwrap());
        fs::write(home.path("precious"), "mine").unwrap();
        home
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn names(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    fn unpack(&self, entries: &[Vec<u8>], incomplete: &[u32]) -> Vec<String> {
        let output = format!("out:{}", self.path("dst").display()).parse().unwrap();
        let mut download = Download::plan(&[output]).unwrap().unwrap();
        entries.concat().chunks(500).for_each(|part| download.receive(part).unwrap());
        let warnings = download.unpack(incomplete).unwrap();
        assert_eq!(self.read("precious"), "mine");
        assert!(self.names("").iter().all(|name| name == "dst" || name == "precious"));
        warnings
    }
}

#[test]
fn a_folder_arrives_with_its_inner_links_and_without_setuid() {
    let home = Home::new();
    let (file, folder) = (entry(Regular, "0/tool", "hi"), entry(Directory, "0/bin", ""));
    let link = entry(Symlink, "0/bin/link", "../tool");
    assert_eq!(home.unpack(&[root(), folder, link, file], &[]), [""; 0]);
    assert_eq!(home.read("dst/bin/link"), "hi");
    let mode = fs::metadata(home.path("dst/tool")).unwrap().permissions().mode();
    assert_eq!(mode & 0o7700, 0o700);
}

#[test]
fn what_could_reach_outside_is_left_out_with_a_warning() {
    let home = Home::new();
    let precious = home.path("precious").display().to_string();
    for hostile in [
        entry(Regular, "0/../precious", "theirs"),
        entry(Regular, "../precious", "theirs"),
        entry(Regular, &precious, "theirs"),
        entry(Regular, "1", "theirs"),
        entry(Symlink, "0/link", "../precious"),
        entry(Symlink, "0/link", &precious),
        entry(Symlink, "0", "precious"),
        entry(Link, "0/link", &precious),
        entry(Char, "0/device", ""),
        entry(Fifo, "0/pipe", ""),
        entry(GNUSparse, "0/bomb", ""),
    ] {
        assert_eq!(home.unpack(&[root(), hostile], &[]).len(), 1);
        assert_eq!(home.names("dst"), [""; 0]);
    }
}

#[test]
fn links_cannot_be_chained_into_a_way_out() {
    let home = Home::new();
    let here = entry(Symlink, "0/here", ".");
    let (up, deeper) = (entry(Symlink, "0/up", "here/.."), entry(Symlink, "0/here/up", ".."));
    assert!(home.unpack(&[root(), here, up, deeper], &[])[0].contains("and 1 more"));
    assert_eq!(home.names("dst"), ["here"]);
}

#[test]
fn links_that_were_there_before_are_not_followed() {
    let home = Home::new();
    fs::create_dir(home.path("dst")).unwrap();
    symlink("..", home.path("dst/up")).unwrap();
    symlink("../precious", home.path("dst/file")).unwrap();
    let entries = [
        root(),
        entry(Directory, "0/up", ""),
        entry(Regular, "0/up/precious", "theirs"),
        entry(Symlink, "0/leak", "up/precious"),
        entry(Regular, "0/file", "theirs"),
    ];
    assert!(home.unpack(&entries, &[])[0].contains("and 2 more"));
    assert_eq!(home.names("dst"), ["file", "up"]);
}

#[test]
fn only_a_whole_file_replaces_one_that_exists() {
    let home = Home::new();
    fs::write(home.path("dst"), "old").unwrap();
    let file = || entry(Regular, "0", "new");
    let cut_short = file()[..514].to_vec();
    for (entries, incomplete) in
        [(vec![], &[0][..]), (vec![cut_short], &[]), (vec![file()], &[0]), (vec![root()], &[])]
    {
        assert!(!home.unpack(&entries, incomplete).is_empty());
        assert_eq!(home.read("dst"), "old");
    }
    assert!(home.unpack(&[file()], &[]).is_empty());
    assert_eq!(home.read("dst"), "new");
}

#[test]
fn a_large_first_file_skips_the_spool_and_still_replaces_only_when_whole() {
    let (home, body) = (Home::new(), "0123456".repeat(100_001));
    let file = || entry(Regular, "0", &body);
    fs::write(home.path("dst"), "old").unwrap();
    for (entry, incomplete) in [(file()[..body.len()].to_vec(), &[][..]), (file(), &[0])] {
        assert_eq!(home.unpack(&[entry], incomplete).len(), 1);
        assert_eq!(home.read("dst"), "old");
    }

    let outputs = ["dst", "next"].map(|name| format!("out:{}", home.path(name).display()));
    let mut download = Download::plan(&outputs.map(|it| it.parse().unwrap())).unwrap().unwrap();
    download.receive(&[file(), entry(Regular, "1", "small")].concat()).unwrap();
    assert!(download.spool.metadata().unwrap().len() < 2000);
    assert_eq!(download.unpack(&[]).unwrap(), [""; 0]);
    assert!(home.read("dst") == body && home.read("next") == "small");
    assert_eq!(fs::metadata(home.path("dst")).unwrap().permissions().mode() & 0o7700, 0o700);
}

#[test]
fn a_file_goes_into_a_folder_that_exists() {
    let home = Home::new();
    fs::create_dir(home.path("dst")).unwrap();
    home.unpack(&[entry(Regular, "0", "new")], &[]);
    assert_eq!(home.read("dst/out"), "new");
}

#[test]
fn an_endless_name_is_not_read_into_memory() {
    let name = entry(GNULongName, "././@LongLink", &"a".repeat(1 << 20));
    let warnings = Home::new().unpack(&[root(), name, entry(Regular, "0/a", "")], &[]);
    assert_eq!(warnings, ["the outputs are incomplete: an entry's header is too long"]);
}

#[test]
fn a_mangled_archive_touches_nothing_outside_its_destination() {
    // Mangled as text, since almost any edit to a header would only spoil its checksum.
    let listing =
        "5 0 \n5 0/a \n2 0/a/up ..\n2 0/in a/up\n0 0/in/f hi\n0 0/a/precious x\n1 0/h 0/a";
    mayfly_fuzz::fuzz(1000, &[listing, "2 0 dst/../precious\n0 0 x"], |listing| {
        let listing = String::from_utf8_lossy(listing).replace('\0', "");
        let entries = listing.lines().filter(|line| line.len() < 100).filter_map(|line| {
            let (name, body) = line.get(2..)?.split_once(' ')?;
            Some(entry(EntryType::new(line.as_bytes()[0]), name, body))
        });
        Home::new().unpack(&Vec::from_iter(entries), &[]);
    });
    let whole = [root(), entry(Regular, "0/f", "hi")].concat();
    mayfly_fuzz::fuzz(300, &[whole], |archive| drop(Home::new().unpack(&[archive.into()], &[])));
}
