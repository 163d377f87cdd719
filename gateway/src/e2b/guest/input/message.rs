//! A message whose input may be of any size.
//!
//! The input is the message's last string. In a long message, what comes before it is parsed with the
//! string left empty, and the string is then decoded as it arrives.

use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::{Engine, alphabet};
use bytes::Bytes;
use mayfly_proto::process::MAX_FEED_BYTES;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tonic::Status;

use crate::e2b::guest::body::Source;
use crate::e2b::guest::connect::parse;

/// The base64 of one piece.
const TEXT_BYTES: usize = MAX_FEED_BYTES / 3 * 4;
/// More than what follows the input, however it is indented.
const TAIL_BYTES: usize = 256;
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Input {
    Stdin(String),
    Pty(String),
}

pub fn decode(text: &[u8]) -> Result<Bytes, Status> {
    let data = BASE64.decode(text);
    data.map(Bytes::from)
        .map_err(|flaw| Status::invalid_argument(format!("the input is not base64: {flaw}")))
}

fn misshapen() -> Status {
    Status::invalid_argument("in a long message, the input must come last, and be whole")
}

/// What has yet to be decoded of a message.
pub struct Rest<'a> {
    source: &'a mut Source,
    /// Of the message, in `source`. Without it, the message ends where that does.
    left: Option<usize>,
    text: Vec<u8>,
    closing: &'static str,
}

/// `closing` is what follows the input in the message.
pub async fn open<'a, T: DeserializeOwned>(
    source: &'a mut Source,
    length: Option<usize>,
    closing: &'static str,
) -> Result<(T, Rest<'a>), Status> {
    let mut rest = Rest { source, left: length, text: Vec::new(), closing };
    if !rest.fill().await? {
        return Ok((parse(&std::mem::take(&mut rest.text))?, rest));
    }
    let quote =
        rest.text[..TEXT_BYTES].iter().rposition(|&byte| byte == b'"').ok_or_else(misshapen)?;
    let outline = Vec::from_iter(rest.text.drain(..=quote).chain([b'"']).chain(closing.bytes()));
    Ok((parse(&outline).map_err(|_| misshapen())?, rest))
}

impl Rest<'_> {
    pub fn is_over(&self) -> bool {
        self.text.is_empty()
    }

    /// Says whether it holds a whole piece, with more behind that than a tail.
    async fn fill(&mut self) -> Result<bool, Status> {
        let wanted = TEXT_BYTES + TAIL_BYTES - self.text.len();
        let read = self.source.read(wanted.min(self.left.unwrap_or(usize::MAX))).await?;
        self.left = self.left.map(|left| left - read.len());
        self.text.extend_from_slice(&read);
        Ok(read.len() == wanted)
    }

    pub async fn next_data(&mut self) -> Result<Bytes, Status> {
        if self.fill().await? {
            return decode(self.text.drain(..TEXT_BYTES).as_slice());
        }
        let text = std::mem::take(&mut self.text);
        let quote = text.iter().rposition(|&byte| byte == b'"').ok_or_else(misshapen)?;
        let tail = text[quote + 1..].iter().filter(|byte| !byte.is_ascii_whitespace());
        if tail.eq(self.closing.as_bytes()) { decode(&text[..quote]) } else { Err(misshapen()) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    async fn input_of(text: Vec<u8>, length: Option<usize>) -> Result<Vec<u8>, Status> {
        let mut source = Source::new(text.into());
        let (outline, mut rest) = open::<Value>(&mut source, length, "}}").await?;
        assert_eq!(outline["a"]["pid"], 7);
        let mut data = decode(outline["input"]["stdin"].as_str().unwrap().as_bytes())?.to_vec();
        while !rest.is_over() {
            data.extend(rest.next_data().await?);
        }
        Ok(data)
    }

    #[tokio::test]
    async fn input_is_whole_wherever_its_end_falls() {
        let around =
            |pieces| (pieces * MAX_FEED_BYTES - 80..pieces * MAX_FEED_BYTES + 220).step_by(13);
        for size in [0, 1].into_iter().chain(around(1)).chain(around(2)) {
            let data = Vec::from_iter((0..=250).cycle().take(size));
            let message = json!({"a": {"pid": 7}, "input": {"stdin": BASE64.encode(&data)}});
            let text = serde_json::to_vec_pretty(&message).unwrap();
            assert!(input_of(text.clone(), None).await.unwrap() == data, "{size}");
            let followed = [&text[..], b"\"the next message\""].concat();
            assert!(input_of(followed, Some(text.len())).await.unwrap() == data, "{size}");
            assert!(input_of(text[..text.len() - 1].into(), None).await.is_err(), "{size}");
        }
    }
}
