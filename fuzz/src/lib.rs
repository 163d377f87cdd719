//! Mangles good input, for the tests of Mayfly's parsers. Every run tries the same cases, and
//! `MAYFLY_FUZZ_ROUNDS` multiplies their number.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

const MOST_EDITS: usize = 6;
const LONGEST_PIECE: usize = 24;
/// What lengths, offsets, delimiters and text tend to go wrong on.
const EDGES: &[&[u8]] = &[
    b"\0",
    b"\0\0\0\0\0\0\0\0",
    b"\x7f",
    b"\x80",
    b"\xff\xff\xff\xff\xff\xff\xff\xff",
    b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
    b"18446744073709551615",
    b"-1",
    b"\r\n",
    b"\n",
    b"\\",
    b"\"",
    b"../",
    b"/",
    "é\u{202e}😀".as_bytes(),
];

/// `check` gets each sample, and then `cases` manglings of them. It must not panic.
pub fn fuzz(cases: u64, samples: &[impl AsRef<[u8]>], check: impl Fn(&[u8])) {
    let rounds = std::env::var("MAYFLY_FUZZ_ROUNDS").map_or(Ok(1), |text| text.parse::<u64>());
    let samples = Vec::from_iter(samples.iter().map(AsRef::as_ref));
    samples.iter().for_each(|sample| check(sample));
    for case in 0..cases * rounds.expect("MAYFLY_FUZZ_ROUNDS must be a number") {
        let input = mangle(&samples, &mut StdRng::seed_from_u64(case));
        let passed = catch_unwind(AssertUnwindSafe(|| check(&input))).is_ok();
        assert!(passed, "case {case} has failed: b\"{}\"", input.escape_ascii());
    }
}

fn mangle(samples: &[&[u8]], dice: &mut StdRng) -> Vec<u8> {
    let pick = |from: &[&[u8]], dice: &mut StdRng| from.choose(dice).expect("no sample").to_vec();
    let span = |length: usize, dice: &mut StdRng| {
        let start = dice.random_range(0..=length);
        start..length.min(start + dice.random_range(0..=LONGEST_PIECE))
    };
    let mut input = pick(samples, dice);
    for _ in 0..dice.random_range(1..=MOST_EDITS) {
        let piece = match dice.random_range(0..4) {
            0 => pick(EDGES, dice),
            1 => {
                let other = pick(samples, dice);
                other[span(other.len(), dice)].into()
            }
            _ => vec![dice.random()],
        };
        let place = span(input.len(), dice);
        // Binary formats mostly survive only an edit that moves nothing.
        let overwritten = place.start..input.len().min(place.start + piece.len());
        match dice.random_range(0..16) {
            0 => input.truncate(place.start),
            1..=2 => drop(input.drain(place)),
            3..=6 => drop(input.splice(place.start..place.start, piece)),
            _ => drop(input.splice(overwritten, piece)),
        }
    }
    input
}
