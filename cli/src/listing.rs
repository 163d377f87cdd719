//! Lists, as a table or as a JSON array.

use std::io::{self, Write};

use anyhow::Result;
use serde::Serialize;
use tabwriter::TabWriter;

use crate::terminal;

pub trait Row: Serialize {
    const HEADINGS: &[&str];

    /// One cell for each heading. An empty one shows as a dash.
    fn cells(&self) -> Vec<String>;
}

#[derive(clap::Args)]
pub struct Listing {
    /// Print a JSON array
    #[arg(long)]
    pub json: bool,
}

impl Listing {
    pub fn print(&self, rows: &[impl Row]) -> Result<()> {
        if self.json {
            terminal::print_line(serde_json::to_string_pretty(rows)?)
        } else {
            print_table(rows)
        }
    }
}

pub fn print_table(rows: &[impl Row]) -> Result<()> {
    terminal::write(io::stdout(), &table(rows)?)
}

/// As much of a list as fits in a cell.
pub fn brief(items: &[String]) -> String {
    match items.split_at_checked(3) {
        Some((first, rest @ [_, _, ..])) => format!("{} and {} more", first.join(","), rest.len()),
        _ => items.join(","),
    }
}

fn table<R: Row>(rows: &[R]) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    let mut table = TabWriter::new(&mut text);
    writeln!(table, "{}", R::HEADINGS.join("\t"))?;
    let show = |cell: &String| if cell.is_empty() { "-".into() } else { terminal::escape(cell) };
    for row in rows {
        writeln!(table, "{}", row.cells().iter().map(show).collect::<Vec<_>>().join("\t"))?;
    }
    table.flush()?;
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Row for [&'static str; 2] {
        const HEADINGS: &[&str] = &["A", "B"];

        fn cells(&self) -> Vec<String> {
            self.map(Into::into).into()
        }
    }

    #[test]
    fn a_cell_can_add_neither_a_column_nor_a_row() {
        assert_eq!(table(&[["x\ty\n", ""]]).unwrap(), b"A       B\nx\\ty\\n  -\n");
    }
}
