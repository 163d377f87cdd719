//! Events on stdout, in bounded memory however long the log is.

use std::collections::VecDeque;
use std::io;

use anyhow::Result;
use mayfly_proto::public::AuditRecord;

use super::event::Event;
use super::totals::Totals;
use crate::listing::{self, Listing};
use crate::terminal;

const TABLE_ROWS: usize = 1000;
const BUFFER_BYTES: usize = 64 << 10;

pub struct Output {
    form: Form,
    events: usize,
    unwritten: Vec<u8>,
}

enum Form {
    /// With the latest events.
    Table(VecDeque<Event>),
    Array,
    Lines,
    Totals(Totals, Listing),
}

impl Output {
    pub fn new(json: bool, jsonl: bool, totals: bool) -> Self {
        let form = match (json, jsonl) {
            _ if totals => Form::Totals(Totals::default(), Listing { json }),
            (true, _) => Form::Array,
            (_, true) => Form::Lines,
            _ => Form::Table(VecDeque::new()),
        };
        Self { form, events: 0, unwritten: Vec::new() }
    }

    pub fn add(&mut self, record: &AuditRecord) -> Result<()> {
        if let Form::Totals(totals, _) = &mut self.form {
            totals.add(record);
            return Ok(());
        }
        for event in Event::all_in(record) {
            match &mut self.form {
                Form::Table(rows) => {
                    if rows.len() == TABLE_ROWS {
                        rows.pop_front();
                    }
                    rows.push_back(event);
                }
                Form::Array => {
                    self.unwritten.extend(if self.events == 0 { b"[\n" } else { b",\n" });
                    serde_json::to_writer(&mut self.unwritten, &event)?;
                }
                Form::Lines | Form::Totals(..) => {
                    serde_json::to_writer(&mut self.unwritten, &event)?;
                    self.unwritten.push(b'\n');
                }
            }
            self.events += 1;
            if self.unwritten.len() >= BUFFER_BYTES {
                terminal::write(io::stdout(), &self.unwritten)?;
                self.unwritten.clear();
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        let Self { form, events, unwritten } = self;
        terminal::write(io::stdout(), &unwritten)?;
        match form {
            Form::Table(mut rows) => {
                listing::print_table(rows.make_contiguous())?;
                if events > TABLE_ROWS {
                    terminal::complain(format_args!(
                        "these are the last {TABLE_ROWS} of {events} events; filter them, or print all with --jsonl"
                    ));
                }
                Ok(())
            }
            Form::Array => terminal::print_line(if events == 0 { "[]" } else { "\n]" }),
            Form::Lines => Ok(()),
            Form::Totals(totals, listing) => totals.print(&listing),
        }
    }
}
