//! A build's progress, as a bounded number of plain lines.

use std::collections::VecDeque;

use mayfly_builder::Progress;
use mayfly_proto::unix_ms;
use serde::{Deserialize, Serialize};

const MAX_LINE_BYTES: usize = 2 << 10;
/// Of what steps print. The builder's own notes are few, and always kept.
const MAX_OUTPUT_BYTES: usize = 1 << 20;
/// What a line costs beside its text.
const LINE_OVERHEAD: usize = 48;
const TAIL_LINES: usize = 10;

#[derive(Clone, Deserialize, Serialize)]
pub struct Line {
    pub unix_ms: u64,
    pub text: String,
}

#[derive(Default)]
pub struct Log {
    /// Not yet in the fleet.
    pub unsaved: Vec<Line>,
    /// The last that the current step has printed, past the limit too.
    pub tail: VecDeque<String>,
    partial: Vec<u8>,
    output_bytes: usize,
}

/// Nothing in it can steer a terminal.
pub fn plain(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_LINE_BYTES)].replace(char::is_control, " ")
}

impl Log {
    pub fn add(&mut self, progress: Progress) {
        match progress {
            Progress::Note(note) => {
                self.end_line();
                self.tail.clear();
                self.push(plain(&note));
            }
            Progress::Output(data) => {
                let is_end = |byte: &u8| matches!(byte, b'\n' | b'\r');
                for piece in data.split_inclusive(is_end) {
                    let room = MAX_LINE_BYTES - self.partial.len();
                    self.partial.extend(piece.iter().filter(|byte| !is_end(byte)).take(room));
                    if piece.last().is_some_and(is_end) {
                        self.end_line();
                    }
                }
            }
        }
    }

    pub fn end_line(&mut self) {
        if self.partial.is_empty() {
            return;
        }
        let text = plain(&String::from_utf8_lossy(&std::mem::take(&mut self.partial)));
        if self.output_bytes <= MAX_OUTPUT_BYTES {
            self.output_bytes += text.len() + LINE_OVERHEAD;
            self.push(text.clone());
            if self.output_bytes > MAX_OUTPUT_BYTES {
                self.push(format!(
                    "the log has {MAX_OUTPUT_BYTES} bytes of output, and takes no more"
                ));
            }
        }
        if self.tail.len() == TAIL_LINES {
            self.tail.pop_front();
        }
        self.tail.push_back(text);
    }

    fn push(&mut self, text: String) {
        self.unsaved.push(Line { unix_ms: unix_ms(), text });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_becomes_plain_lines_and_a_flood_keeps_only_its_end() {
        let mut log = Log::default();
        for data in ["one\r\ntw", "o\x1b[2J\n", &"x".repeat(3 * MAX_LINE_BYTES)] {
            log.add(Progress::Output(data.to_owned().into()));
        }
        log.add(Progress::Note("next".into()));
        let texts = Vec::from_iter(log.unsaved.iter().map(|line| &*line.text));
        assert_eq!(texts, ["one", "two [2J", &"x".repeat(MAX_LINE_BYTES), "next"]);

        log.add(Progress::Output(("y\n".repeat(100_000) + "why\n").into()));
        assert!(log.unsaved.len() < MAX_OUTPUT_BYTES / LINE_OVERHEAD);
        assert!(log.unsaved.last().unwrap().text.contains("takes no more"));
        assert_eq!((log.tail.len(), &**log.tail.back().unwrap()), (TAIL_LINES, "why"));
    }

    #[test]
    fn mangled_output_becomes_the_same_plain_lines_however_it_is_cut() {
        let lines = |input: &[u8], piece_bytes| {
            let mut log = Log::default();
            input
                .chunks(piece_bytes)
                .for_each(|piece| log.add(Progress::Output(piece.to_vec().into())));
            log.end_line();
            Vec::from_iter(log.unsaved.into_iter().map(|line| line.text))
        };
        mayfly_fuzz::fuzz(2000, &["one\r\ntwo\x1b[2J\u{9b}é\nthree"], |input| {
            let whole = lines(input, usize::MAX);
            assert!(!whole.concat().contains(char::is_control), "{whole:?}");
            assert_eq!(lines(input, 3), whole);
        });
    }
}
