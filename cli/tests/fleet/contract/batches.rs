//! What a worker does for a task that nobody attaches to: its inputs in, and its outputs back.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::harness::{Fleet, by_id, isolation, lines, noise};

#[test]
fn small_inputs_and_outputs_ride_with_the_task() {
    let file = lines([
        json!({"id": "text", "command": ["bash", "sub/main.sh"], "stdin": "é\n", "env": {"B": "line"},
               "files": {"sub/main.sh": "cat; echo $A $B >&2; exit 3"}}),
        json!({"id": "bytes", "command": ["cat", "-", "raw"], "stdin_base64": "/wA=", "files_base64": {"raw": "gA=="}}),
    ]);
    let fleet = Fleet::exclusive();
    let results = by_id(&fleet.mayfly("batch run -e A=flag -e B=flag -").given(file).ok());
    let text = &results["text"];
    assert_eq!([&text["stdout"], &text["stderr"]], ["é\n", "flag line\n"]);
    assert_eq!((&text["exit_code"], &text["isolation"]), (&3.into(), &isolation().into()));
    assert_eq!(results["bytes"]["stdout_base64"], "/wCA");
}

#[test]
fn large_inputs_and_outputs_go_through_the_blob_store() {
    let (folder, data) = (tempfile::tempdir().unwrap(), noise(700_000));
    fs::write(folder.path().join("copied"), &data).unwrap();
    let (text, encoded) = ("line\n".repeat(8000), BASE64_STANDARD.encode(&data));
    let file = lines([
        json!({"command": ["bash", "-c", "cat; cat big >&2; cmp copied - </task/same"],
        "stdin_base64": encoded, "files": {"big": text}, "files_base64": {"same": encoded}, "copy": ["copied"]}),
    ]);
    let fleet = Fleet::shared();
    let results = by_id(&fleet.mayfly("batch run -").in_folder(&folder).given(file).ok());
    assert_eq!(results["1"]["exit_code"], 0);
    assert!(results["1"]["stdout_base64"] == encoded && results["1"]["stderr"] == text);
}

#[test]
fn output_files_come_back_inside_the_result() {
    let script = r"mkdir -p out/in; echo hi >out/in/a; printf '\377' >/tmp/b; seq 9999 >out/long; ln -s /etc/passwd out/link";
    let file =
        lines([json!({"command": ["bash", "-c", script], "output": ["out", "/tmp/b", "absent"]})]);
    let (fleet, folder) = (Fleet::shared(), tempfile::tempdir().unwrap());
    let id = fleet.mayfly("batch submit -").given(file).word();
    let results =
        by_id(&fleet.mayfly(&format!("batch results {id} --follow")).in_folder(&folder).ok());
    let long: String = (1..=9999).map(|number| format!("{number}\n")).collect();
    assert_eq!(
        results["1"]["files"],
        json!({"out/in/a": "hi\n", "out/long": long, "/tmp/b": "\u{fffd}"})
    );
    assert_eq!(results["1"]["files_base64"], json!({"/tmp/b": "/w=="}));
    assert_eq!(results["1"]["missing_outputs"], json!(["absent"]));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}
