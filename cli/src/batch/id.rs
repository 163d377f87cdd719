//! A task's id is a string on the wire. A number travels as its digits behind a mark.

use anyhow::{Result, bail, ensure};
use mayfly_proto::limits::MAX_TASK_ID_BYTES;
use serde_json::value::RawValue;

use crate::report::Id;

/// No real id starts with this, so strings reach other clients unchanged.
const NUMBER: char = '\u{1}';

pub fn encode(id: Option<&RawValue>, line: u64) -> Result<String> {
    let id = match id.map(RawValue::get) {
        None => format!("{NUMBER}{line}"),
        Some(json) if is_number(json) => format!("{NUMBER}{json}"),
        Some(json) => {
            let Ok(text) = serde_json::from_str::<String>(json) else {
                bail!("id: it must be a string or a number")
            };
            ensure!(!text.starts_with(NUMBER), "id: it can't start with U+0001");
            text
        }
    };
    ensure!(id.len() <= MAX_TASK_ID_BYTES, "id: it has more than {MAX_TASK_ID_BYTES} bytes");
    Ok(id)
}

pub fn decode(id: &str) -> Id<'_> {
    let digits = id.strip_prefix(NUMBER).filter(|json| is_number(json));
    digits.and_then(|json| serde_json::from_str(json).ok()).map_or(Id::Text(id), Id::Number)
}

fn is_number(json: &str) -> bool {
    json.starts_with(|first: char| first == '-' || first.is_ascii_digit())
}
