//! Headers that belong to one connection, and those that tell a guest about the caller's.

use std::net::IpAddr;

use hyper::header::{
    CONNECTION, CONTENT_LENGTH, FORWARDED, HOST, HeaderMap, HeaderValue, TRANSFER_ENCODING, UPGRADE,
};

const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// Returns the protocol of an upgrade, if the message names one.
pub fn strip(headers: &mut HeaderMap) -> Option<HeaderValue> {
    let lists = headers.get_all(CONNECTION).iter().filter_map(|list| list.to_str().ok());
    let named = lists.flat_map(|list| list.split(',')).map(|name| name.trim().to_ascii_lowercase());
    let named = Vec::from_iter(named);
    let upgrade = headers.remove(UPGRADE).filter(|_| named.iter().any(|name| name == "upgrade"));
    // The body was read by its chunks, so a length beside them is not its length.
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
    upgrade
}

pub fn upgrade_to(headers: &mut HeaderMap, protocol: HeaderValue) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, protocol);
}

/// What a caller claims of this is not passed on.
pub fn forward(headers: &mut HeaderMap, scheme: &'static str, host: &str, peer: IpAddr) {
    let claimed = headers.keys().filter(|name| name.as_str().starts_with("x-forwarded-"));
    for name in Vec::from_iter(claimed.cloned().chain([FORWARDED])) {
        headers.remove(name);
    }
    let value = |text: &str| HeaderValue::from_str(text).expect("it is plain text");
    headers.insert(HOST, value(host));
    headers.insert("x-forwarded-host", value(host));
    headers.insert("x-forwarded-proto", value(scheme));
    headers.insert("x-forwarded-for", value(&peer.to_canonical().to_string()));
}
