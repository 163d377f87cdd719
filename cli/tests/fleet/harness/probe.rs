//! Checks that are made from inside a VM.
//!
//! A table has a line `CHECK => ANSWER` for each. The checks are the functions of `probe.py`.

use serde_json::Value;

use super::{Call, Process, eventually};

fn rows(table: &str) -> Vec<&str> {
    table.lines().map(str::trim).filter(|row| !row.is_empty()).collect()
}

fn questions(table: &str) -> String {
    let question = |row: &str| format!("{}\n", row.split_once(" => ").expect("an answer").0);
    rows(table).into_iter().map(question).collect()
}

#[track_caller]
fn compare(answers: &[&str], table: &str, stderr: &str) {
    assert!(
        answers == rows(table),
        "wanted:\n{}\ngot:\n{}\n{stderr}",
        rows(table).join("\n"),
        answers.join("\n")
    );
}

/// These are for a call of `run` or `sandbox exec` that has no command yet.
impl Call {
    fn probing(mut self) -> Self {
        self.0.args(["--", "python3", "-ISc", include_str!("probe.py")]);
        self
    }

    /// Returns the result.
    #[track_caller]
    pub fn check(mut self, table: &str) -> Value {
        self.0.arg("--json");
        let end = self.probing().given(questions(table)).finish();
        assert!(!end.stdout.is_empty(), "{}", end.stderr);
        let result = end.json();
        compare(&rows(result["stdout"].as_str().unwrap()), table, &result["stderr"].to_string());
        end.expect(0).json()
    }

    /// For checks that have something else happen between them.
    pub fn probe(self) -> Probe {
        Probe { process: self.probing().with_stdin().spawn(), answered: 0 }
    }
}

pub struct Probe {
    process: Process,
    answered: usize,
}

impl Probe {
    #[track_caller]
    pub fn check(&mut self, table: &str) {
        self.begin(table);
        self.conclude(table);
    }

    pub fn begin(&mut self, table: &str) {
        self.process.send(questions(table));
    }

    #[track_caller]
    pub fn conclude(&mut self, table: &str) {
        let due = self.answered + rows(table).len();
        eventually(table, || {
            self.process.stdout().matches('\n').count() >= due || self.process.has_ended()
        });
        let stderr =
            if self.process.has_ended() { self.process.finish().stderr } else { String::new() };
        compare(&rows(&self.process.stdout())[self.answered..], table, &stderr);
        self.answered = due;
    }
}
