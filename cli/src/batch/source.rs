//! A batch file's lines, whatever it was saved with.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use flate2::read::MultiGzDecoder;
use mayfly_proto::limits::MIB;

const MAX_LINE_BYTES: u64 = 64 * MIB;
const BOM: &[u8] = "\u{feff}".as_bytes();

pub struct Source {
    reader: BufReader<Box<dyn Read>>,
    line: Vec<u8>,
    number: u64,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let file: Box<dyn Read> =
            if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let (start, mut reader) = peek(file)?;
        if start == b"\x1f\x8b" {
            reader = Box::new(MultiGzDecoder::new(reader));
        }
        let (start, reader) = peek(reader)?;
        if matches!(start[..], [0xff, 0xfe] | [0xfe, 0xff] | [0, _] | [_, 0]) {
            bail!("it looks like UTF-16 or UTF-32; save it as UTF-8");
        }
        Ok(Self { reader: BufReader::with_capacity(1 << 16, reader), line: Vec::new(), number: 0 })
    }

    /// The next line that is not blank, with its number.
    pub fn next(&mut self) -> Result<Option<(u64, &[u8])>> {
        loop {
            self.line.clear();
            self.number += 1;
            let size =
                self.reader.by_ref().take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut self.line)?;
            if size == 0 {
                return Ok(None);
            }
            ensure!(
                size as u64 <= MAX_LINE_BYTES,
                "line {} is longer than the limit of {} MiB; send large files with `copy`",
                self.number,
                MAX_LINE_BYTES / MIB
            );
            // Files that were joined have one at the start of each part.
            if self.line.starts_with(BOM) {
                self.line.drain(..BOM.len());
            }
            if !self.line.trim_ascii().is_empty() {
                return Ok(Some((self.number, self.line.trim_ascii_end())));
            }
        }
    }
}

/// The first two bytes, and a reader that still has them. A pipe may give them one at a time.
fn peek(mut reader: Box<dyn Read>) -> io::Result<(Vec<u8>, Box<dyn Read>)> {
    let mut start = Vec::new();
    reader.by_ref().take(2).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(reader))))
}
