//! A layer's bytes: decompressed, counted, and with each failure laid at the right door.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use flate2::bufread::MultiGzDecoder;

use crate::budget::{Allowance, MAX_WINDOW_LOG};
use crate::{Compression, Error, Result, require};

const BUFFER: usize = 128 << 10;

pub struct Source<'a> {
    plain: Box<dyn Read + 'a>,
    allowance: &'a mut Allowance,
}

impl<'a> Source<'a> {
    pub fn new(
        compression: Compression,
        stored: &'a mut dyn Read,
        allowance: &'a mut Allowance,
    ) -> Result<Self> {
        let mut stored = BufReader::with_capacity(BUFFER, Stored(stored));
        let is_empty = stored.fill_buf().map_err(blame)?.is_empty();
        let plain: Box<dyn Read> = match compression {
            _ if is_empty => Box::new(io::empty()),
            Compression::None => Box::new(stored),
            Compression::Gzip => {
                Box::new(BufReader::with_capacity(BUFFER, MultiGzDecoder::new(stored)))
            }
            Compression::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(stored)?;
                decoder.window_log_max(MAX_WINDOW_LOG)?;
                Box::new(BufReader::with_capacity(BUFFER, decoder))
            }
        };
        Ok(Self { plain, allowance })
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> Result<()> {
        require(self.read_or_end(buffer)?, cut_short)
    }

    /// False if the layer ends just here.
    pub fn read_or_end(&mut self, buffer: &mut [u8]) -> Result<bool> {
        let count = self.fill(buffer)?;
        require(count == 0 || count == buffer.len(), cut_short)?;
        Ok(count == buffer.len())
    }

    /// A compressed stream's checksum comes at its very end.
    pub fn drain(&mut self) -> Result<()> {
        let mut buffer = vec![0; BUFFER];
        while self.fill(&mut buffer)? == BUFFER {}
        Ok(())
    }

    fn fill(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            match self.plain.read(&mut buffer[filled..]).map_err(blame)? {
                0 => break,
                count => filled += count,
            }
        }
        self.allowance.spend(filled as u64)?;
        Ok(filled)
    }
}

fn cut_short() -> String {
    "the layer is cut short".into()
}

/// Marks its reader's errors, so that they can be told from a decoder's own.
struct Stored<'a>(&'a mut dyn Read);

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Unreadable(io::Error);

impl Read for Stored<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                outcome => return outcome.map_err(|error| io::Error::other(Unreadable(error))),
            }
        }
    }
}

fn blame(error: io::Error) -> Error {
    match error.downcast() {
        Ok(Unreadable(error)) => Error::Io(error),
        Err(error) => Error::Refused(format!("the layer can't be decompressed: {error}")),
    }
}
