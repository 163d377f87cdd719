//! Headers that a sandbox's settings add to the requests that reach it.

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{HOST, HeaderName, HeaderValue};
use mayfly_scheduler::format::Single;

use super::Address;
use crate::e2b::INTERPRETER_PORT;
use crate::settings::{masked_host, variables};

/// The code interpreter was started before its sandbox had variables, so it gets them with each cell.
const ENV_HEADER: HeaderName = HeaderName::from_static("mayfly-env");

/// Each replaces what the caller sent under its name.
pub fn headers(single: &Single, to: &Address, target: &str) -> Vec<(HeaderName, HeaderValue)> {
    let Some(settings) = &single.settings else { return Vec::new() };
    let host =
        (!settings.host_mask.is_empty()).then(|| (HOST, masked_host(&settings.host_mask, to.port)));
    let is_cell = to.port == INTERPRETER_PORT && target == "/execute";
    let env = is_cell.then(|| {
        let object = serde_json::to_vec(&variables(to.id.as_str(), single)).expect("it is text");
        (ENV_HEADER, BASE64_STANDARD.encode(object))
    });
    let header = |(name, value): (_, String)| (name, value.try_into().expect("it is plain text"));
    host.into_iter().chain(env).map(header).collect()
}
