//! Sizes, durations and times as people write them. Zero is refused, as the wire takes it for "the default".

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use mayfly_proto::limits::MIB;
use mayfly_proto::{saturate, unix_ms};

/// `512M`, `512MiB`, `1.5G`, or a bare count of bytes. Every unit is a power of 1024.
pub fn bytes(text: &str) -> Result<u64> {
    let binary = parse_size::Config::new().with_binary();
    let size = short(text).and_then(|text| binary.parse_size(text).ok());
    let size =
        size.with_context(|| format!("{text:?} is not a size; write one like 512M or 2G"))?;
    ensure!(size > 0, "a size must be more than zero");
    Ok(size)
}

/// `10M` or `10M/s`.
pub fn bytes_a_second(text: &str) -> Result<u64> {
    let in_bits = ["bit", "bit/s", "bps"].iter().any(|unit| text.ends_with(unit));
    ensure!(!in_bits, "a bandwidth is in bytes a second; write one like 10M");
    bytes(text.strip_suffix("/s").unwrap_or(text))
}

/// A size in whole MiB, rounded up. It needs a unit, since 512 could mean bytes or MiB.
pub fn mebibytes(text: &str) -> Result<u64> {
    let size = bytes(text)?;
    ensure!(!is_bare_number(text), "{text} needs a unit, such as {text}M or {text}G");
    Ok(size.div_ceil(MIB))
}

/// `30s`, `500ms` or `1m30s`.
pub fn duration(text: &str) -> Result<Duration> {
    let parsed = any_duration(text);
    let too_short = parsed.is_some_and(|duration| duration < Duration::from_millis(1));
    ensure!(!too_short, "a duration must be 1ms or more");
    ensure!(!is_bare_number(text), "{text} needs a unit, such as {text}s or {text}m");
    parsed.with_context(|| format!("{text:?} is not a duration; write one like 30s or 1m30s"))
}

/// For a wait that may be left out.
pub fn duration_or_zero(text: &str) -> Result<Duration> {
    match any_duration(text) {
        Some(Duration::ZERO) => Ok(Duration::ZERO),
        _ => duration(text),
    }
}

/// The start of a time that is given as `2h` ago, `2030-01-31` or `2030-01-31T09:00:00Z`.
pub fn since(text: &str) -> Result<u64> {
    let text = text.trim();
    if let Ok(ago) = duration(text.strip_suffix(" ago").unwrap_or(text)) {
        return Ok(unix_ms().saturating_sub(saturate(ago.as_millis())));
    }
    // Eight digits would pass for a date, and might be meant as seconds.
    let time = Some(text).filter(|text| text.contains('-')).and_then(|text| {
        let in_utc = || Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
        text.parse::<Timestamp>().ok().or_else(in_utc)
    });
    let time = time.with_context(|| {
        format!("{text:?} is not a time; write how long ago, like 2h, or 2030-01-31 or 2030-01-31T09:00:00Z")
    })?;
    Ok(time.as_millisecond().try_into().unwrap_or_default())
}

/// The same, but a date stands for its end.
pub fn until(text: &str) -> Result<u64> {
    let is_date = text.contains('-') && !text.contains([':', 'T', 't']);
    Ok((since(text)? + if is_date { 86_399_999 } else { 0 }).max(1))
}

pub fn show_mebibytes(size: u64) -> String {
    match size {
        1024.. if size.is_multiple_of(1024) => format!("{}G", size / 1024),
        _ => format!("{size}M"),
    }
}

/// With one decimal, such as `1.5M`.
pub fn show_bytes(size: u64) -> String {
    let units = [("G", 1 << 30), ("M", MIB), ("K", 1 << 10)];
    match units.into_iter().find(|&(_, unit)| size >= unit) {
        Some((name, unit)) => format!("{:.1}{name}", size as f64 / unit as f64),
        None => size.to_string(),
    }
}

pub fn show_time(unix_ms: u64) -> String {
    humantime::format_rfc3339_seconds(showable(unix_ms)).to_string()
}

/// For a time that the wire leaves at zero when there is none.
pub fn show_time_if_set(unix_ms: u64) -> Option<String> {
    (unix_ms > 0).then(|| show_time(unix_ms))
}

pub fn show_exact_time(unix_ms: u64) -> String {
    humantime::format_rfc3339_millis(showable(unix_ms)).to_string()
}

fn showable(unix_ms: u64) -> SystemTime {
    // RFC 3339 has no years past 9999.
    const LAST_UNIX_MS: u64 = 253_402_300_799_000;
    UNIX_EPOCH + Duration::from_millis(unix_ms.min(LAST_UNIX_MS))
}

/// To the second, rounded up.
pub fn show_duration(ms: u64) -> String {
    humantime::format_duration(Duration::from_secs(ms.div_ceil(1000))).to_string()
}

fn any_duration(text: &str) -> Option<Duration> {
    humantime::parse_duration(short(text)?).ok()
}

/// Both libraries can overflow, and panic, on an amount at the very end of a `u64`.
fn short(text: &str) -> Option<&str> {
    (text.bytes().filter(u8::is_ascii_digit).count() <= u64::MAX.ilog10() as usize).then_some(text)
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
    fn a_time_is_a_duration_ago_a_date_or_a_moment() {
        for text in ["2030-01-31T09:00:00Z", "2030-01-31T10:30:00+01:30", "2030-01-31 09:00"] {
            assert_eq!(show_exact_time(until(text).unwrap()), "2030-01-31T09:00:00.000Z", "{text}");
        }
        assert_eq!(show_exact_time(since("2030-01-31").unwrap()), "2030-01-31T00:00:00.000Z");
        assert_eq!(show_exact_time(until("2030-01-31").unwrap()), "2030-01-31T23:59:59.999Z");
        assert!(since("2h").unwrap().abs_diff(unix_ms() - 7_200_000) < 60_000);
        for text in ["", "20300131", "01/02/2030", "2030-02-30", "-2h"] {
            assert!(refusal(since(text)).contains("not a time"), "{text}");
        }
    }

    #[test]
    fn what_is_ambiguous_is_refused() {
        assert!(refusal(mebibytes("512")).contains("512M"));
        assert!(refusal(mebibytes("0M")).contains("more than zero"));
        assert!(refusal(bytes_a_second("10Mbps")).contains("bytes a second"));
        assert!(refusal(duration("30")).contains("30s"));
        assert!(refusal(duration("0s")).contains("1ms or more"));
        let endless = "18446744073709551615s 1000ms";
        assert!(refusal(duration_or_zero(endless)).contains("not a duration"));
        assert!(refusal(duration("10us")).contains("1ms or more"));
        for text in ["", "-1G", "lots", "99999999999999T", "184467440737095516155"] {
            assert!(refusal(bytes(text)).contains("not a size"), "{text}");
        }
    }

    #[test]
    fn a_mangled_amount_is_never_taken_for_the_default() {
        mayfly_fuzz::fuzz(3000, &["512MiB", "1.5G", "10M/s", "4096"], |text| {
            let text = String::from_utf8_lossy(text);
            let sizes = [bytes(&text), bytes_a_second(&text), mebibytes(&text)];
            assert!(sizes.into_iter().flatten().all(|size| size > 0));
        });
        let times = ["1m30s", "2h ago", "2030-01-31", "2030-01-31T10:30:00+01:30"];
        mayfly_fuzz::fuzz(3000, &times, |text| {
            let text = String::from_utf8_lossy(text);
            assert_ne!(duration(&text).ok().map(|time| time.as_millis()), Some(0));
            if let Ok(end) = until(&text) {
                assert!(end > 0 && show_time(end).ends_with('Z'));
            }
        });
    }
}
