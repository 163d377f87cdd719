//! What works on a live sandbox: background commands, terminals, files and figures.

use std::fs;
use std::io::Read;
use std::os::unix::fs::{PermissionsExt, symlink};

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Fleet, Terminal, column, eventually, noise, row};

#[test]
fn a_background_command_is_listed_read_by_offset_and_signalled() {
    let fleet = Fleet::shared();
    let sandbox = fleet.sandbox("");
    let script =
        "trap 'echo caught; exit 3' USR1; echo warning >&2; echo 0123456789; sleep 600 & wait";
    let id = sandbox.exec("--detach", script).word();
    sandbox.wait_for_log(&id, "9\n");
    sandbox.exec("", "echo taken").ok();
    let logs = sandbox.call("logs", "--offset 7 --stderr-offset 4").finish().expect(0);
    assert_eq!((&*logs.text(), &*logs.stderr), ("789\n", "ing\n"));
    assert_eq!(sandbox.call("logs", "--offset 99").ok(), "");
    let commands = sandbox.commands();
    row(&commands, json!({"id": id, "state": "running", "stdout_bytes": 11}));
    sandbox.call("logs", &column(&commands, "id")[1]).refused("went to its caller");

    let mut follower = sandbox.call("logs", &format!("{id} --follow")).spawn();
    follower.wait_for("9\n");
    sandbox.call("signal", "nonesuch TERM").refused("no command");
    sandbox.call("signal", &format!("{id} SIGUSR1")).ok();
    assert_eq!(follower.finish().expect(0).text(), "0123456789\ncaught\n");
    assert_eq!(sandbox.call("logs", &id).ok(), "0123456789\ncaught\n");
    row(&sandbox.commands(), json!({"id": id, "state": "exited", "exit_code": 3}));
    sandbox.exec("--user root", "true").finish().expect(126);
}

#[test]
fn a_stalled_reader_blocks_nobody_and_a_dropped_one_goes_on_from_its_offset() {
    let fleet = Fleet::shared();
    let sandbox = fleet.sandbox("");
    let (reader, mut stdout) = sandbox.exec("", "seq 1000000").spawn_unread();
    let mut read = vec![0; 100_003];
    stdout.read_exact(&mut read).unwrap();
    eventually("the command ends", || sandbox.commands()[0]["state"] == "exited");
    assert_eq!(sandbox.exec("", "echo free").ok(), "free\n");
    drop(reader);
    sandbox.call("pause", "").ok();
    sandbox.call("resume", "").ok();
    read.extend(sandbox.call("logs", "--follow --offset 100003").finish().expect(0).stdout);
    let numbers = String::from_iter((1..=1_000_000).map(|number| format!("{number}\n")));
    assert!(read == numbers.as_bytes(), "the output has changed");
}

#[test]
fn a_shell_follows_the_terminal_and_gives_it_back() {
    let fleet = Fleet::shared();
    let (sandbox, terminal) = (fleet.sandbox(""), Terminal::open(30, 100));
    let mut shell = terminal.control(sandbox.call("shell", "")).spawn();
    shell.wait_for("$ ");
    assert!(terminal.is_raw());
    terminal.press("echo ${BASH:+bash}-$(stty size); sh -c 'while sleep .2; do stty size; done'\r");
    shell.wait_for("bash-30 100\r\n30 100");
    terminal.resize(40, 120);
    shell.wait_for("40 120");
    terminal.press("\x03");
    eventually("the prompt is back", || shell.stdout().ends_with("$ "));
    terminal.press("exit 5\r");
    shell.finish().expect(5);
    assert!(!terminal.is_raw());

    for (signal, status) in [(Signal::TERM, 130), (Signal::QUIT, 131)] {
        let mut command = terminal.control(sandbox.exec("-t", "tty; sleep 600")).spawn();
        command.wait_for("/dev/pts/");
        command.signal(signal);
        command.finish().expect(status);
        assert!(!terminal.is_raw());
    }
    terminal.control(fleet.mayfly("sandbox shell nonesuch")).finish().expect(125);
    assert!(!terminal.is_raw());
    assert!(sandbox.call("shell", "").given("echo $((6 * 7))\n").ok().contains("42"));
}

#[test]
fn files_and_folders_are_copied_both_ways_and_named_as_cp_would() {
    let fleet = Fleet::shared();
    let (sandbox, home) = (fleet.sandbox(""), tempfile::tempdir().unwrap());
    let (path, data) = (|name: &str| home.path().join(name), noise(5 << 20));
    fs::create_dir_all(path("tree/inner")).and_then(|()| fs::create_dir(path("back"))).unwrap();
    fs::write(path("tree/inner/big"), &data).and_then(|()| fs::write(path("note"), "hi")).unwrap();
    fs::set_permissions(path("note"), fs::Permissions::from_mode(0o700)).unwrap();
    symlink("inner/big", path("tree/link")).unwrap();
    let cp = |words: &str| {
        fleet.mayfly(&format!("sandbox cp {}", words.replace("ID", &sandbox.id))).in_folder(&home)
    };
    for words in
        ["tree ID:new", "note ID:new", "note ID:new/renamed", "tree/inner/. ID:/tmp", "back ID:new"]
    {
        cp(words).ok();
    }
    assert_eq!(
        sandbox.exec("", "echo new/* /tmp/big*; test -x new/note").ok(),
        "new/back new/inner new/link new/note new/renamed /tmp/big\n"
    );
    for words in ["ID:new back", "ID:new/inner fresh", "ID:new/note back", "ID:new/note back/other"]
    {
        cp(words).ok();
    }
    for name in ["back/new/link", "fresh/big"] {
        assert!(fs::read(path(name)).unwrap() == data, "{name} has changed");
    }
    assert_eq!(["back/note", "back/other"].map(|name| fs::read(path(name)).unwrap()), [b"hi"; 2]);

    cp("ID:nonesuch .").refused("missing");
    cp("nonesuch ID:").refused("can't copy");
    cp("note ID:/etc/").refused("/etc/note");
    cp("note back").refused("ID:PATH");
    sandbox.exec("", "mkdir trap; ln -s /etc trap/out").ok();
    cp("ID:trap .").refused("outside");
    assert!(!path("trap/out").is_symlink());
}

#[test]
fn changes_are_watched_and_use_is_measured() {
    let fleet = Fleet::shared();
    let sandbox = fleet.sandbox("");
    let metrics = || sandbox.call("metrics", "--json").finish().expect(0).json();
    let before = metrics();
    sandbox.exec("", "mkdir -p deep/down").ok();
    let mut watch = sandbox.call("watch", "deep --recursive").spawn();
    watch.wait_for("ready");
    sandbox.exec("", "head -c 8M /dev/zero >deep/down/a; sync; mv deep/down/a b; touch deep/c; rm deep/c; mkdir deep/last").ok();
    watch.wait_for("last");
    watch.signal(Signal::INT);
    let events = watch.finish().expect(130).text();
    let events = Vec::from_iter(events.lines().map(|line| serde_json::from_str(line).unwrap()));
    for (event, path) in [("create", "down/a"), ("write", "down/a"), ("remove", "c")] {
        row(&events, json!({"event": event, "path": format!("/task/deep/{path}")}));
    }

    let after = metrics();
    let growth = |field: &str| after[field].as_i64().unwrap() - before[field].as_i64().unwrap();
    assert!(growth("disk_used_bytes") >= 8 << 20 && growth("cpu_busy_ms") > 0, "{before} {after}");
    assert!((400 << 20..=512 << 20).contains(&after["memory_bytes"].as_u64().unwrap()), "{after}");
}

#[test]
fn tags_find_a_sandbox_and_a_renewed_lifetime_holds() {
    let fleet = Fleet::shared();
    let sandbox = fleet.sandbox("--tag job=tags --tag old=1 --lifetime 1h");
    let find = |tags: &str| column(&fleet.admin().list(&format!("sandbox list {tags}")), "id");
    assert_eq!(find("--tag job=tags --tag old=1"), [&*sandbox.id]);
    assert!(find("--tag job=tags --tag old=2").is_empty());
    let first_end = sandbox.listed()["ends"].to_string();
    sandbox.call("update", "--lifetime 8s").ok();
    sandbox.call("update", "--lifetime 2h --tag old= --tag new=2").ok();
    std::thread::sleep(std::time::Duration::from_secs(9));
    sandbox.exec("", "true").ok();
    assert_eq!(sandbox.listed()["tags"], json!({"job": "tags", "new": "2"}));
    let renewed_end = sandbox.listed()["ends"].to_string();
    assert!(renewed_end > first_end);
    sandbox.call("update", "--lifetime 1s").ok();
    eventually("it has ended", || sandbox.listed().is_null());
}
