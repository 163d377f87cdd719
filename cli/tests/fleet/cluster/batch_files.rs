//! Batch files as people write and save them.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::harness::{Cluster, by_id, scripts};

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

/// Its worker is cordoned, so tasks are admitted and never start.
fn idle() -> Cluster {
    let cluster = Cluster::with_slots(1);
    cluster.mayfly("node cordon w1").ok();
    cluster
}

#[test]
fn the_same_tasks_are_the_same_batch_however_the_file_is_saved() {
    let (cluster, a, b) =
        (idle(), r#"{"id":"a","command":["echo","é"]}"#, r#"{"id":2,"command":["true"]}"#);
    let id = cluster.submit("", format!("{a}\n{b}\n"));
    for variant in [
        format!("\u{feff}{a}\r\n\r\n \t\n{b}").into_bytes(),
        format!("{{ \"command\": [\"echo\", \"\\u00e9\"], \"stdin\": null, \"id\": \"a\" }}\n{b}")
            .into_bytes(),
        format!("{a}\n{{\"command\":[\"true\"],\"cpus\":1.0}}").into_bytes(),
        [gzip(&format!("{a}\n")), gzip(b)].concat(),
    ] {
        std::fs::write(cluster.path("tasks"), &variant).unwrap();
        assert_eq!(cluster.mayfly("batch submit tasks").in_folder(cluster.path("")).word(), id);
        assert_eq!(cluster.submit("", variant), id);
    }
    assert_ne!(cluster.submit("--timeout 5s", format!("{a}\n{b}\n")), id);
}

#[test]
fn ids_come_back_as_they_were_written() {
    let (cluster, ids) =
        (idle(), ["7", "\"7\"", "-1.50", "123456789012345678901234567890", "\"é\\n\""]);
    let file: String =
        ids.iter().map(|id| format!("{{\"id\": {id}, \"command\": [\"true\"]}}\n")).collect();
    let batch = cluster.submit("", file + "\n\n" + &scripts(1, ""));
    cluster.mayfly(&format!("batch cancel {batch}")).ok();
    let printed =
        cluster.mayfly(&format!("batch results {batch} --follow")).finish().expect(1).text();
    let back = printed.lines().map(|line| &line[6..line.find(",\"outcome\"").unwrap()]);
    assert_eq!(Vec::from_iter(back), [&ids[..], &["8"]].concat());
}

#[test]
fn a_bad_line_is_named_with_its_cause_and_nothing_runs() {
    let cluster = idle();
    let refuses =
        |file: &[u8], words: &str| cluster.mayfly("batch run -").given(file).refused(words);
    for (keys, cause) in [
        (r#""timout": "1s""#, "timout: unknown field"),
        (r#""cpus": 1.5"#, "cpus: 1.5 is not a whole number"),
        (r#""env": {"A": 1}"#, "env.A: invalid type"),
        (r#""id": 1"#, "line 1 has the same id, 1"),
        (r#""id": true"#, "id: it must be a string or a number"),
        (r#""cwd": "a", "cwd": "b""#, "duplicate field `cwd`"),
        (r#""files": {"a": "", "a": ""}"#, "files: invalid entry: found duplicate key"),
        (r#""files": {"a": "", "./a/b": ""}"#, "the files /task/a and"),
        (r#""files": {"../a": ""}"#, "\"../a\" can't name a file"),
        (r#""stdin_base64": "?""#, "stdin_base64: it is not base64"),
        (r#""timeout": 10"#, "timeout: 10 needs a unit"),
        (r#""memory": "1M""#, "memory in MiB must be from 128"),
        (r#""max_output": "1G""#, "the output limit in bytes must be"),
        (r#""output": ["a:b"]"#, "a batch's outputs come back inside"),
        (r#""copy": ["/no/such/file"]"#, "can't copy /no/such/file"),
        (r#""template": "nope""#, "there is no template"),
        (r#""profile": "root""#, "the root profile needs a grant"),
        ("", "bad JSON at column"),
    ] {
        let file = format!("{}\n{{\"command\": [\"true\"], {keys}}}", scripts(1, ""));
        refuses(file.as_bytes(), &format!("line 3: {cause}"));
    }
    refuses(br#"{"command": "echo hi"}"#, "line 1: command: it must be a list");
    refuses(b"{\"command\": [\"\xe9\"]}", "line 1: byte 15 is not UTF-8");
    refuses(br#"[{"command": ["true"]}]"#, "is a JSON array");
    refuses(b"\xff\xfe{\0}\0", "UTF-16");
    refuses(b"\n", "has no tasks");
    refuses(gzip(&scripts(9, "")).split_last().unwrap().1, "can't read stdin");
    refuses(&vec![b' '; 65 << 20], "line 1 is longer than the limit of 64 MiB");
    let many = cluster.mayfly("batch run -").given("{}\n".repeat(500)).finish().expect(1);
    assert_eq!(many.mentions("line 10: ").mentions("500 bad lines").stderr.lines().count(), 11);
    assert!(cluster.list("batch status").is_empty());
}

#[test]
fn a_large_file_sent_by_two_clients_at_once_has_one_result_for_each_line() {
    let (cluster, file) = (idle(), scripts(30_000, &"x".repeat(300)));
    let mut clients = [(); 2].map(|()| cluster.mayfly("batch submit -").given(&file).spawn());
    let [id, same] = clients.each_mut().map(|client| client.finish().expect(0).text());
    assert_eq!(id, same);
    cluster.mayfly(&format!("batch cancel {id}")).ok();
    let all = cluster.mayfly(&format!("batch results {id} --follow")).finish().expect(1).text();
    assert_eq!(by_id(&all).len(), 30_000);
    let rest = cluster.mayfly(&format!("batch results {id} --after 23456")).ok();
    assert!(all.ends_with(&rest) && rest.lines().count() == 30_000 - 23_456);
}
