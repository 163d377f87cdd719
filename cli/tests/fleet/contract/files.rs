//! `--copy` and `--output`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use tempfile::tempdir;

use crate::harness::{Fleet, noise};

#[test]
fn a_folder_makes_the_round_trip_whole() {
    let (fleet, here, data) = (Fleet::shared(), tempdir().unwrap(), noise(2 << 20));
    let path = |name: &str| here.path().join(name);
    let long_name = format!("é {}", "n".repeat(150));
    fs::create_dir_all(path("project/empty")).unwrap();
    fs::write(path("project").join(&long_name), &data).unwrap();
    fs::write(path("project/tool"), "#!/bin/sh\necho made >made").unwrap();
    fs::set_permissions(path("project/tool"), Permissions::from_mode(0o755)).unwrap();
    symlink("tool", path("project/link")).unwrap();

    let task = fleet.run("--copy project --cwd project --output project:back/copy", "./link");
    assert_eq!(task.in_folder(&here).finish().expect(0).stderr, "");
    assert!(fs::read(path("back/copy").join(&long_name)).unwrap() == data);
    assert_eq!(fs::read_to_string(path("back/copy/made")).unwrap(), "made\n");
    assert_eq!(fs::read_link(path("back/copy/link")).unwrap(), Path::new("tool"));
    assert_ne!(fs::metadata(path("back/copy/tool")).unwrap().permissions().mode() & 0o100, 0);
    assert!(path("back/copy/empty").is_dir());
}

#[test]
fn a_file_lands_where_it_is_sent_and_stdin_flows_beside_it() {
    let (fleet, here) = (Fleet::shared(), tempdir().unwrap());
    fs::write(here.path().join("a"), "x").unwrap();
    let copies = "--copy a --copy a:deep/er/b --copy a:into/ --copy a:/tmp/c --copy .:/task/all";
    let task = fleet.run(copies, "cat /task/a deep/er/b into/a /tmp/c all/a -");
    let mut task = task.in_folder(&here).with_stdin().spawn();
    task.send("!");
    task.close_stdin();
    assert_eq!(task.finish().expect(0).text(), "xxxxx!");
}

#[test]
fn a_bad_local_path_is_refused_before_anything_runs() {
    let (fleet, here) = (Fleet::shared(), tempdir().unwrap());
    fs::write(here.path().join("file"), "").unwrap();
    let sandbox = fleet.sandbox("");
    for (option, culprit) in [("--copy absent", "absent"), ("--output a:file/a", "file/a")] {
        sandbox.exec(option, "touch ran").in_folder(&here).finish().expect(125).says(culprit);
    }
    assert_eq!(sandbox.exec("", "ls").ok(), "");
}

#[test]
fn a_copy_has_only_the_rights_of_the_command() {
    let (fleet, here) = (Fleet::shared(), tempdir().unwrap());
    fs::write(here.path().join("a"), "").unwrap();
    let end = fleet.run("--copy a:/usr/bin/a", "echo ran").in_folder(&here).finish();
    assert_eq!(end.expect(126).says("can't copy the files in").text(), "");
}

#[test]
fn outputs_come_back_from_a_command_that_failed() {
    let (fleet, here) = (Fleet::shared(), tempdir().unwrap());
    fs::write(here.path().join("log"), "old").unwrap();
    let task = fleet
        .run("--output log --output /tmp/b:/dev/stdout", "echo new >log; echo b >/tmp/b; exit 2");
    assert_eq!(task.in_folder(&here).finish().expect(2).text(), "b\n");
    assert_eq!(fs::read_to_string(here.path().join("log")).unwrap(), "new\n");
}

#[test]
fn a_missing_output_is_a_warning_and_destroys_nothing() {
    let (fleet, here) = (Fleet::shared(), tempdir().unwrap());
    fs::write(here.path().join("report"), "old").unwrap();
    let task = fleet.run("--output report --output other", "touch other");
    task.in_folder(&here).finish().expect(0).says("report is missing");
    assert_eq!(fs::read_to_string(here.path().join("report")).unwrap(), "old");
    assert!(here.path().join("other").exists());
}

#[test]
fn an_output_brings_no_way_out_no_setuid_and_no_terminal_codes() {
    let (fleet, here) = (Fleet::shared(), tempdir().unwrap());
    let script = r"mkdir out; cd out; touch tool; chmod 6755 tool; mkfifo pipe
        ln -s / $'\e[2J\nroot'; ln -s .. $'\e[2J\nup'";
    let end = fleet.run("--output out", script).in_folder(&here).finish().expect(0).says("outside");
    assert!(!end.stderr.contains('\x1b'));
    assert_eq!(fs::read_dir(here.path().join("out")).unwrap().count(), 1);
    assert_eq!(
        fs::metadata(here.path().join("out/tool")).unwrap().permissions().mode() & 0o7000,
        0
    );
}
