//! Where a file's stored bytes belong. GNU tar has had four ways to say that it has holes.

use std::collections::VecDeque;
use std::ops::Range;

use super::header::{self, Field, Header, SPARSE_SIZE, invalid};
use super::pax::{Pax, decimal};
use crate::budget::MAX_REGIONS;
use crate::source::Source;
use crate::{Error, Result, require};

#[derive(Default)]
pub struct Map {
    pub size: u64,
    /// In order. The rest is zeros.
    pub regions: VecDeque<Range<u64>>,
}

impl Map {
    /// `stored` is the size that the entry takes in the archive.
    pub fn read(header: &Header, pax: &Pax, mut stored: u64, source: &mut Source) -> Result<Self> {
        let mut map = Self::default();
        let size = pax.number("GNU.sparse.realsize").or(pax.number("GNU.sparse.size"));
        if header.kind() == b'S' {
            map.size = header.number(SPARSE_SIZE)?;
            map.read_headers(header, source)?;
        } else if let Some(size) = size {
            map.size = size?;
            match pax.get("GNU.sparse.major") {
                Some(b"1") => map.read_lines(&mut stored, source)?,
                Some(b"0") | None => map.read_records(pax)?,
                Some(_) => return Err(damaged()),
            }
        } else {
            map.size = stored;
            map.push(0, stored)?;
        }
        let mapped: u64 = map.regions.iter().map(|region| region.end - region.start).sum();
        if mapped == stored { Ok(map) } else { Err(damaged()) }
    }

    fn read_headers(&mut self, first: &Header, source: &mut Source) -> Result<()> {
        let (mut block, mut pairs) = (Header(first.0), 386..482);
        loop {
            for at in pairs.clone().step_by(24).take_while(|&at| block.0[at] != 0) {
                let number = |at| block.number(Field(at..at + 12, "sparse map"));
                self.push(number(at)?, number(at + 12)?)?;
            }
            let has_more = block.0[pairs.end] != 0;
            if !has_more {
                return Ok(());
            }
            source.read(&mut block.0)?;
            pairs = 0..504;
        }
    }

    fn read_records(&mut self, pax: &Pax) -> Result<()> {
        let records = pax.0.iter().filter(|(key, _)| {
            matches!(*key, b"GNU.sparse.map" | b"GNU.sparse.offset" | b"GNU.sparse.numbytes")
        });
        let mut numbers = records.flat_map(|(_, value)| value.split(|&byte| byte == b','));
        while let Some(start) = numbers.next() {
            let pair = decimal(start).zip(numbers.next().and_then(decimal));
            let (start, length) = pair.ok_or_else(damaged)?;
            self.push(start, length)?;
        }
        Ok(())
    }

    /// The contents start with a count and then the pairs, a number to a line, in whole blocks.
    fn read_lines(&mut self, stored: &mut u64, source: &mut Source) -> Result<()> {
        let mut text = Vec::new();
        let mut number = || loop {
            if let Some(end) = text.iter().position(|&byte| byte == b'\n') {
                let number = decimal::<u64>(&text[..end]);
                text.drain(..=end);
                return number.ok_or_else(damaged);
            }
            let mut block = [0; header::BYTES];
            let left = stored.checked_sub(block.len() as u64).filter(|_| text.len() <= 20);
            *stored = left.ok_or_else(damaged)?;
            source.read(&mut block)?;
            text.extend(block);
        };
        (0..number()?).try_for_each(|_| self.push(number()?, number()?))
    }

    fn push(&mut self, start: u64, length: u64) -> Result<()> {
        require(self.regions.len() < MAX_REGIONS, || {
            format!("a sparse file has at most {MAX_REGIONS} regions")
        })?;
        let is_in_order = self.regions.back().is_none_or(|last| last.end <= start);
        let end = start.checked_add(length).filter(|&end| is_in_order && end <= self.size);
        self.regions.push_back(start..end.ok_or_else(damaged)?);
        Ok(())
    }
}

fn damaged() -> Error {
    invalid("sparse map")
}
