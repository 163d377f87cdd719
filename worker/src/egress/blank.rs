//! Takes secrets out of what a server sends back. Each byte becomes `*`, so lengths stay right.

use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD, Engine};
use memchr::memmem::Finder;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

const ESCAPED_IN_URLS: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// A shorter run of base64 would turn up by chance.
const SHORTEST_BASE64: usize = 8;

/// The value as it is, and as the usual encodings write it. All are printable ASCII.
pub fn spellings(value: &[u8]) -> Vec<Vec<u8>> {
    let text = String::from_utf8_lossy(value);
    let json = text.replace('\\', "\\\\").replace('"', "\\\"");
    let url = percent_encode(value, ESCAPED_IN_URLS).to_string();
    let html = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let json_for_html =
        json.replace('&', "\\u0026").replace('<', "\\u003c").replace('>', "\\u003e");
    let mut all = vec![
        json.replace('/', "\\/"),
        url.replace("%2F", "/"),
        url.replace("%20", "+"),
        json,
        json_for_html,
        url,
        html,
        text.into(),
    ];
    for (offset, engine) in (0..3)
        .flat_map(|offset| [(offset, BASE64_STANDARD_NO_PAD), (offset, BASE64_URL_SAFE_NO_PAD)])
    {
        // The digits that depend on the value alone, wherever it starts in a group of three bytes.
        let encoded = engine.encode([&[0; 2][..offset], value].concat());
        let own = &encoded[(offset * 8_usize).div_ceil(6)..(offset + value.len()) * 8 / 6];
        all.extend((own.len() >= SHORTEST_BASE64).then(|| own.into()));
    }
    all.into_iter().map(String::into_bytes).collect()
}

pub struct Blanker {
    finders: Vec<Finder<'static>>,
    /// The end of the stream so far, as it came, and as it will go on.
    held: (Vec<u8>, Vec<u8>),
}

impl Blanker {
    pub fn new<'a>(spellings: impl Iterator<Item = &'a Vec<u8>>) -> Self {
        Self {
            finders: spellings.map(|spelling| Finder::new(spelling).into_owned()).collect(),
            held: Default::default(),
        }
    }

    fn blank_into(&self, text: &[u8], blanked: &mut [u8]) {
        for finder in &self.finders {
            let mut from = 0;
            while let Some(found) = finder.find(&text[from..]) {
                blanked[from + found..][..finder.needle().len()].fill(b'*');
                from += found + 1;
            }
        }
    }

    pub fn blank(&self, text: &[u8]) -> Vec<u8> {
        let mut blanked = text.to_vec();
        self.blank_into(text, &mut blanked);
        blanked
    }

    /// Gives back as much of the stream as is safe. What is held back depends on no byte of a secret,
    /// or a guest could guess one byte by byte, and it ends at each line, so that events still stream.
    pub fn push(&mut self, more: &[u8]) -> Vec<u8> {
        let (mut text, mut blanked) = std::mem::take(&mut self.held);
        text.extend(more);
        blanked.extend(more);
        self.blank_into(&text, &mut blanked);
        let longest = self.finders.iter().map(|finder| finder.needle().len()).max().unwrap_or(0);
        let unsure =
            text.iter().rev().take(longest).take_while(|byte| (b' '..=b'~').contains(byte)).count();
        self.held = (text[text.len() - unsure..].to_vec(), blanked.split_off(text.len() - unsure));
        blanked
    }

    pub fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held).1
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::BASE64_STANDARD;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const VALUE: &str = "sk/12\"34+<abcd>";

    fn blanker() -> Blanker {
        Blanker::new(spellings(VALUE.as_bytes()).iter())
    }

    #[test]
    fn the_usual_encodings_are_blanked() {
        for echo in
            [VALUE, r#"sk/12\"34+<abcd>"#, r#"sk\/12\"34+<abcd>"#, "sk%2F12%2234%2B%3Cabcd%3E"]
        {
            assert_eq!(
                blanker().blank(format!("({echo})").as_bytes()),
                format!("({})", "*".repeat(echo.len())).as_bytes()
            );
        }
        for before in ["", "a", "ab"] {
            let blanked =
                blanker().blank(BASE64_STANDARD.encode(format!("{before}{VALUE}!")).as_bytes());
            assert!(
                blanked.iter().filter(|&&byte| byte == b'*').count() >= VALUE.len() * 8 / 6 - 1
            );
        }
    }

    #[test]
    fn what_is_held_back_says_nothing_of_the_secret() {
        assert_eq!(blanker().push(b"one\nsk/1"), b"one\n");
        assert_eq!(blanker().push(b"one\nzzzz"), b"one\n");
        assert_eq!(blanker().push(b"data: sk/1\n\n"), b"data: sk/1\n\n");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..ProptestConfig::default() })]

        #[test]
        fn a_stream_is_blanked_alike_however_it_is_cut(parts in prop::collection::vec(prop::sample::select(vec![VALUE, "sk/", "\n", "x", "é"]), 0..12), size in 1usize..40) {
            let (text, mut stream) = (parts.concat(), blanker());
            let mut blanked: Vec<_> = text.as_bytes().chunks(size).flat_map(|chunk| stream.push(chunk)).collect();
            blanked.extend(stream.finish());
            prop_assert_eq!(String::from_utf8(blanked).unwrap(), text.replace(VALUE, &"*".repeat(VALUE.len())));
        }
    }
}
