//! A command's arguments, environment and standard streams.

use std::io::Read;
use std::time::Duration;

use crate::harness::{Fleet, noise};

#[test]
fn stdout_and_stderr_stay_apart() {
    let end = Fleet::shared().run("", "printf out; printf err >&2").finish().expect(0);
    assert_eq!((end.text(), end.stderr), ("out".into(), "err".into()));
}

#[test]
fn arguments_arrive_untouched_by_any_shell() {
    let printed = Fleet::shared().mayfly("run -- printf %s| $HOME * --json é").ok();
    assert_eq!(printed, "$HOME|*|--json|é|");
}

#[test]
fn raw_bytes_go_in_and_come_out_unchanged() {
    let (fleet, data) = (Fleet::shared(), noise(3 << 20));
    let mut cat = fleet.run("", "cat").with_stdin().spawn();
    cat.send(&data);
    cat.close_stdin();
    assert!(cat.finish().expect(0).stdout == data);
}

#[test]
fn multi_byte_text_survives_chunk_borders() {
    let script =
        r#"printf '\xe6\x97'; sleep 0.3; printf '\xa5'; python3 -c "print('é日🦋' * 50000)""#;
    let (fleet, expected) = (Fleet::shared(), format!("日{}\n", "é日🦋".repeat(50_000)));
    assert!(fleet.run("", script).ok() == expected);
    assert!(fleet.run("--json", script).finish().expect(0).json()["stdout"] == expected);
}

#[test]
fn a_dialogue_needs_no_newline_and_no_end_of_input() {
    let fleet = Fleet::shared();
    let mut dialogue =
        fleet.run("", "printf 'name? '; read n; printf \"hi $n\"").with_stdin().spawn();
    dialogue.wait_for("name? ");
    dialogue.send("ada\n");
    assert_eq!(dialogue.finish().expect(0).text(), "name? hi ada");
}

#[test]
fn stdin_is_empty_when_it_is_null_or_declined() {
    let fleet = Fleet::shared();
    assert_eq!(fleet.run("", "wc -c").ok(), "0\n");
    assert_eq!(fleet.run("-n", "wc -c").with_stdin().ok(), "0\n");
}

#[test]
fn a_child_that_holds_stdout_does_not_hold_up_the_result() {
    let fleet = Fleet::shared();
    assert_eq!(fleet.run("", "sleep 600 & echo hi").ok(), "hi\n");
    assert_eq!(fleet.sandbox("").exec("", "sleep 600 & echo hi").ok(), "hi\n");
}

#[test]
fn a_slow_reader_loses_nothing() {
    let fleet = Fleet::shared();
    let (mut task, mut stdout) = fleet.run("", "seq 500000").spawn_unread();
    let mut printed = vec![0];
    stdout.read_exact(&mut printed).unwrap();
    std::thread::sleep(Duration::from_secs(2));
    stdout.read_to_end(&mut printed).unwrap();
    task.finish().expect(0);
    assert!(printed == (1..=500_000).map(|n| format!("{n}\n")).collect::<String>().as_bytes());
}

#[test]
fn only_the_variables_that_are_asked_for_are_passed() {
    let fleet = Fleet::shared();
    let task =
        fleet.run("--env A=b=c --env LOCAL", "echo $A $LOCAL ${OTHER-none} ${MAYFLY_API_KEY-none}");
    assert_eq!(task.env("LOCAL", "here").env("OTHER", "secret").ok(), "b=c here none none\n");
}

#[test]
fn the_command_starts_in_the_task_folder_unless_told_otherwise() {
    let fleet = Fleet::shared();
    assert_eq!(fleet.run("", "pwd").ok(), "/task\n");
    assert_eq!(fleet.run("--cwd /tmp", "pwd").ok(), "/tmp\n");
    fleet.run("--cwd nowhere", "pwd").finish().expect(126).says("/task/nowhere");
}
