//! Batch files and their results.

use std::collections::BTreeMap;

use serde_json::Value;

pub fn lines(tasks: impl IntoIterator<Item = Value>) -> String {
    tasks.into_iter().map(|task| format!("{task}\n")).collect()
}

/// A file of tasks that all run one script. Their ids are their lines' numbers.
pub fn scripts(count: usize, script: &str) -> String {
    lines([serde_json::json!({"command": ["sh", "-c", script]})]).repeat(count)
}

/// No id may have two results.
#[track_caller]
pub fn by_id(printed: &str) -> BTreeMap<String, Value> {
    let mut results = BTreeMap::new();
    for line in printed.lines() {
        let result: Value = serde_json::from_str(line).expect("each line is JSON");
        let id = result["id"].as_str().map_or_else(|| result["id"].to_string(), Into::into);
        assert_eq!(results.insert(id, result), None, "a task has two results");
    }
    results
}
