//! Sizes and durations as people write them. Zero is refused, as the wire takes it for "the default".

use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use mayfly_proto::limits::MIB;

/// `512M`, `512MiB`, `1.5G`, or a bare count of bytes. Every unit is a power of 1024.
pub fn bytes(text: &str) -> Result<u64> {
    let size = parse_size::Config::new().with_binary().parse_size(text).ok();
    let size =
        size.with_context(|| format!("{text:?} is not a size; write one like 512M or 2G"))?;
    ensure!(size > 0, "a size must be more than zero");
    Ok(size)
}

/// A size in whole MiB, rounded up. It needs a unit, since 512 could mean bytes or MiB.
pub fn mebibytes(text: &str) -> Result<u64> {
    let size = bytes(text)?;
    ensure!(!is_bare_number(text), "{text} needs a unit, such as {text}M or {text}G");
    Ok(size.div_ceil(MIB))
}

/// `30s`, `500ms` or `1m30s`.
pub fn duration(text: &str) -> Result<Duration> {
    let parsed = humantime::parse_duration(text).ok();
    let too_short = parsed.is_some_and(|duration| duration < Duration::from_millis(1));
    ensure!(!too_short, "a duration must be 1ms or more");
    ensure!(!is_bare_number(text), "{text} needs a unit, such as {text}s or {text}m");
    parsed.with_context(|| format!("{text:?} is not a duration; write one like 30s or 1m30s"))
}

pub fn show_mebibytes(size: u64) -> String {
    match size {
        1024.. if size.is_multiple_of(1024) => format!("{}G", size / 1024),
        _ => format!("{size}M"),
    }
}

pub fn show_time(unix_ms: u64) -> String {
    // RFC 3339 has no years past 9999.
    const LAST_UNIX_MS: u64 = 253_402_300_799_000;
    let time = UNIX_EPOCH + Duration::from_millis(unix_ms.min(LAST_UNIX_MS));
    humantime::format_rfc3339_seconds(time).to_string()
}

/// To the second, rounded up.
pub fn show_duration(ms: u64) -> String {
    humantime::format_duration(Duration::from_secs(ms.div_ceil(1000))).to_string()
}

fn is_bare_number(text: &str) -> bool {
    text.trim_end().ends_with(|last: char| last.is_ascii_digit() || last == '.')
        && !text.contains(char::is_alphabetic)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal<T: std::fmt::Debug>(parsed: Result<T>) -> String {
        parsed.unwrap_err().to_string()
    }

    #[test]
    fn sizes_are_binary_however_they_are_spelled() {
        for (text, size) in [("512M", 512), ("512MiB", 512), ("512mb", 512), ("1.5G", 1536)] {
            assert_eq!(mebibytes(text).unwrap(), size, "{text}");
        }
        assert_eq!(mebibytes("1K").unwrap(), 1);
        assert_eq!((bytes("100").unwrap(), bytes("4K").unwrap()), (100, 4096));
    }

    #[test]
    fn durations_may_mix_units() {
        assert_eq!(duration("1m30s").unwrap(), Duration::from_secs(90));
        assert_eq!(duration("1.5s").unwrap(), Duration::from_millis(1500));
    }

    #[test]
    fn what_is_ambiguous_is_refused() {
        assert!(refusal(mebibytes("512")).contains("512M"));
        assert!(refusal(mebibytes("0M")).contains("more than zero"));
        assert!(refusal(duration("30")).contains("30s"));
        assert!(refusal(duration("0s")).contains("1ms or more"));
        assert!(refusal(duration("10us")).contains("1ms or more"));
        for text in ["", "-1G", "lots", "99999999999999T"] {
            assert!(refusal(bytes(text)).contains("not a size"), "{text}");
        }
    }
}
