//! The records of a PAX header: `LENGTH KEY=VALUE\n`, where a value may hold any byte.

use std::str::FromStr;

use super::header::invalid;
use crate::Result;

#[derive(Default)]
pub struct Pax<'a>(pub Vec<(&'a [u8], &'a [u8])>);

impl<'a> Pax<'a> {
    pub fn parse(mut bytes: &'a [u8]) -> Result<Self> {
        let mut records = Vec::new();
        while !bytes.is_empty() {
            records.push(take_record(&mut bytes).ok_or_else(|| invalid("PAX header"))?);
        }
        Ok(Self(records))
    }

    /// The last record counts, and an empty one leaves the header's own field in force.
    pub fn get(&self, key: &str) -> Option<&'a [u8]> {
        let record = self.0.iter().rfind(|record| record.0 == key.as_bytes());
        record.map(|record| record.1).filter(|value| !value.is_empty())
    }

    pub fn number<T: FromStr>(&self, key: &str) -> Option<Result<T>> {
        self.get(key).map(|value| decimal(value).ok_or_else(|| invalid(key)))
    }

    /// In seconds, and nanoseconds after them.
    pub fn mtime(&self) -> Option<Result<(i64, u32)>> {
        self.get("mtime").map(|value| time(value).ok_or_else(|| invalid("mtime")))
    }

    pub fn xattrs(&self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        self.0.iter().filter_map(|&(key, value)| Some((key.strip_prefix(b"SCHILY.xattr.")?, value)))
    }
}

fn take_record<'a>(bytes: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let length = decimal(split(bytes, b' ')?.0)?;
    let record = bytes.split_off(..length)?.strip_suffix(b"\n")?;
    split(split(record, b' ')?.1, b'=')
}

fn split(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = bytes.iter().position(|&byte| byte == separator)?;
    Some((&bytes[..at], &bytes[at + 1..]))
}

pub fn decimal<T: FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn time(value: &[u8]) -> Option<(i64, u32)> {
    let (whole, fraction) = split(value, b'.').unwrap_or((value, &[]));
    let seconds: i64 = decimal(whole)?;
    let mut digits = fraction.iter().chain(&[b'0'; 9]).take(9);
    let nanos =
        digits.try_fold(0, |sum, &digit| Some(sum * 10 + char::from(digit).to_digit(10)?))?;
    if whole.starts_with(b"-") && nanos > 0 {
        return Some((seconds.checked_sub(1)?, 1_000_000_000 - nanos));
    }
    Some((seconds, nanos))
}
