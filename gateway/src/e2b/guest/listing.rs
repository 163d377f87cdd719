//! An answer with one array of the guest's. It is kept as text, which is far smaller than a tree.

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use mayfly_proto::limits::require;
use serde::Serialize;
use tonic::Status;

/// About 100,000 entries.
const MAX_LISTING_BYTES: usize = 32 << 20;

pub struct Listing {
    text: Vec<u8>,
    closing: &'static str,
    count: usize,
}

impl Listing {
    /// The array is the one field of an object.
    pub fn of(field: &str) -> Self {
        Self { text: format!(r#"{{"{field}":["#).into(), closing: "]}", count: 0 }
    }

    pub fn bare() -> Self {
        Self { text: "[".into(), closing: "]", count: 0 }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn has_room(&self) -> bool {
        self.text.len() <= MAX_LISTING_BYTES
    }

    /// For a caller that has asked `has_room`.
    pub fn add(&mut self, item: &impl Serialize) {
        self.text.extend((self.count > 0).then_some(b','));
        serde_json::to_writer(&mut self.text, item).expect("a vector grows");
        self.count += 1;
    }

    pub fn push(&mut self, item: &impl Serialize) -> Result<(), Status> {
        self.add(item);
        Ok(require(self.has_room(), || {
            format!("a listing has at most {MAX_LISTING_BYTES} bytes; ask for less depth")
        })?)
    }
}

impl IntoResponse for Listing {
    fn into_response(mut self) -> Response {
        self.text.extend(self.closing.bytes());
        ([(CONTENT_TYPE, "application/json")], self.text).into_response()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_listing_is_json_in_either_form() {
        for (mut listing, items, expected) in [
            (Listing::of("a"), &[][..], r#"{"a":[]}"#),
            (Listing::of("a"), &["[", "b"][..], r#"{"a":["[","b"]}"#),
            (Listing::bare(), &["b", "c"][..], r#"["b","c"]"#),
        ] {
            items.iter().for_each(|item| listing.push(item).unwrap());
            let body = axum::body::to_bytes(listing.into_response().into_body(), usize::MAX);
            assert_eq!(body.await.unwrap(), expected);
        }
    }
}
