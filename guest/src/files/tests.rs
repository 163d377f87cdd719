use std::os::unix::fs::symlink;

use mayfly_proto::guest::file_entry::Kind;

use super::*;

/// Returns what the operation printed.
fn run(home: &Path, args: &[&str], contents: &[u8]) -> Result<Vec<u8>, Cause> {
    let meta = home.metadata().unwrap();
    let account = Account {
        uid: meta.uid(),
        gid: meta.gid(),
        groups: Vec::new(),
        name: String::new(),
        home: home.to_str().unwrap().into(),
    };
    let tables = Tables::read().unwrap();
    let mut files = Files { out: Vec::new(), tables, account: &account, cwd: home };
    let input = [&FileMetadata::default().encode_length_delimited_to_vec(), contents].concat();
    let args = Vec::from_iter(args.iter().map(|&word| word.into()));
    let outcome = files.operate(&args, &mut input.as_slice());
    outcome.map(|()| files.out).map_err(|error| failure(&error).cause())
}

fn next(printed: &mut &[u8]) -> Option<Report> {
    FileReport::decode_length_delimited(printed).ok()?.report
}

#[test]
fn a_listing_is_sorted_stops_at_its_depth_and_enters_no_link() {
    let home = tempfile::tempdir().unwrap();
    for path in ["b/c/d", "a"] {
        run(home.path(), &["write", path], b"").unwrap();
    }
    symlink("b", home.path().join("link")).unwrap();
    symlink("nothing", home.path().join("lost")).unwrap();
    let printed = run(home.path(), &["list", "", "2"], b"").unwrap();
    let (mut rest, mut listed) = (printed.as_slice(), Vec::new());
    while let Some(Report::Entry(entry)) = next(&mut rest) {
        listed.push((entry.path[home.path().as_os_str().len()..].to_owned(), entry.kind()));
    }
    let expected = [
        ("/a", Kind::File),
        ("/b", Kind::Folder),
        ("/b/c", Kind::Folder),
        ("/link", Kind::Folder),
        ("/lost", Kind::BrokenLink),
    ];
    assert_eq!(listed, expected.map(|(path, kind)| (path.to_owned(), kind)));
}

#[test]
fn a_file_is_read_in_parts_and_the_kernels_are_measured() {
    let home = tempfile::tempdir().unwrap();
    let contents = Vec::from_iter((0..=250).cycle().take(3 * MAX_CHUNK));
    run(home.path(), &["write", "file"], &contents).unwrap();
    let read = |path, offset: usize, most: usize| {
        let args = ["read", path, &offset.to_string(), &most.to_string()];
        let printed = run(home.path(), &args, b"").unwrap();
        let mut rest = printed.as_slice();
        let Some(Report::Opened(opened)) = next(&mut rest) else { panic!("it was not opened") };
        (opened.size, rest.to_vec())
    };
    for (offset, most) in [(0, 10), (7, 2 * MAX_CHUNK), (contents.len() - 5, 100)] {
        let part = &contents[offset..contents.len().min(offset + most)];
        assert!(read("file", offset, most) == (Some(contents.len() as u64), part.into()));
    }
    assert_eq!(read("/proc/sys/kernel/ostype", 0, 100), (Some(6), b"Linux\n".into()));
}

#[test]
fn each_failure_has_its_cause() {
    let home = tempfile::tempdir().unwrap();
    run(home.path(), &["write", "folder/file"], b"x").unwrap();
    for (args, cause) in [
        (&["stat", "folder/file/below"][..], Cause::Missing),
        (&["move", "nothing", "new/place"], Cause::Missing),
        (&["mkdir", "folder"], Cause::Exists),
        (&["mkdir", "folder/file"], Cause::Invalid),
        (&["write", "folder"], Cause::Invalid),
        (&["read", "/dev/zero", "0", "1"], Cause::Invalid),
        (&["watch", "folder/file"], Cause::Invalid),
    ] {
        assert_eq!(run(home.path(), args, b""), Err(cause), "{args:?}");
    }
    assert!(!home.path().join("new").exists());
    assert_eq!(run(home.path(), &["remove", "nothing"], b""), Ok(Vec::new()));
}
