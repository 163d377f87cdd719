//! An event as a row of a table.

use serde_json::Value;

use super::event::Event;
use crate::listing::{Row, brief};

/// The keys of the columns before the last.
const COLUMNS: [&str; 4] = ["time", "kind", "tenant", "id"];
/// They speak for themselves.
const UNNAMED: [&str; 6] = ["action", "denied", "target", "argv", "outcome", "detail"];
/// Left to --json.
const HIDDEN: [&str; 11] = [
    "kernel",
    "host_kernel",
    "isolation",
    "digest",
    "template",
    "bandwidth",
    "max_egress",
    "max_connections",
    "max_lookups",
    "worker",
    "key",
];
const MAX_VALUE_CHARS: usize = 100;

impl Row for Event {
    const HEADINGS: &[&str] = &["TIME", "KIND", "TENANT", "ID", "WHAT"];

    fn cells(&self) -> Vec<String> {
        let get =
            |key: &str| self.0.iter().find(|(known, _)| *known == key).map(|(_, value)| value);
        let text = |key| get(key).map(|value| show(key, value));
        let kind = text("kind").unwrap_or_default();
        let is_random_id = |key| kind == "command" && key == "target";
        let mut what =
            Vec::from_iter(UNNAMED.into_iter().filter(|&key| !is_random_id(key)).filter_map(text));
        for (key, value) in &self.0 {
            let is_elsewhere =
                [&COLUMNS[..], &UNNAMED, &HIDDEN].iter().any(|keys| keys.contains(key));
            if !is_elsewhere && !is_usual(key, value) {
                let name = if value.is_boolean() { String::new() } else { format!("{key}=") };
                what.push(name + &show(key, value));
            }
        }
        // Who and where are the same in all of a task's events, so they are said where they are news.
        if matches!(&*kind, "queued" | "started" | "policy" | "command" | "admin") {
            what.extend(
                ["worker", "key"]
                    .into_iter()
                    .filter_map(|key| Some(format!("{key}={}", text(key)?))),
            );
        }
        let columns = COLUMNS.into_iter().map(|key| text(key).unwrap_or_default());
        columns.chain([what.join("  ")]).collect()
    }
}

fn is_usual(key: &str, value: &Value) -> bool {
    match key {
        "attempt" | "count" => value == 1,
        "reaction" => value == "record",
        "profile" => value == "strict",
        _ => value.as_array().is_some_and(Vec::is_empty),
    }
}

fn show(key: &str, value: &Value) -> String {
    let text = match value {
        Value::Bool(false) if key == "denied" => "allowed".into(),
        Value::Bool(holds) => format!("{}{key}", if *holds { "" } else { "not " }),
        Value::String(text) if key == "detail" => format!("({text})"),
        Value::String(text) if key == "argv" && text.contains(' ') => format!("{text:?}"),
        Value::String(text) => text.clone(),
        Value::Array(items) => {
            let items = Vec::from_iter(items.iter().map(|item| show(key, item)));
            if key == "argv" { items.join(" ") } else { brief(&items) }
        }
        other => other.to_string(),
    };
    match text.char_indices().nth(MAX_VALUE_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}
