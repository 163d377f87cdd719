//! Headers that a sandbox's settings add to the requests that reach it.

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{HOST, HeaderMap, HeaderName};
use mayfly_scheduler::format::Single;

use super::Address;
use crate::e2b::INTERPRETER_PORT;
use crate::settings::{masked_host, variables};

/// The code interpreter was started before its sandbox had variables, so it gets them with each cell.
const ENV_HEADER: HeaderName = HeaderName::from_static("mayfly-env");

/// Extending a request's headers with a map replaces what the caller sent under the same names.
pub fn headers(single: &Single, to: &Address, target: &str) -> HeaderMap {
    let Some(settings) = &single.settings else { return HeaderMap::new() };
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

#[cfg(test)]
mod tests {
    use mayfly_proto::public::Settings;

    use super::*;

    #[test]
    fn only_a_cell_gets_the_variables_and_nothing_is_sent_twice() {
        let (env, host_mask) = ([("A".into(), "b".into())].into(), "in:${PORT}".into());
        let settings = Some(Settings { env, host_mask, ..Settings::default() });
        let single = Single { settings, spec: Some(Default::default()), ..Single::default() };
        let sent = |port, target| {
            let mut sent = HeaderMap::from_iter([HOST, ENV_HEADER].map(|name| (name, 0.into())));
            let to = Address { id: "s1".parse().unwrap(), port, host: String::new() };
            sent.extend(headers(&single, &to, target));
            Vec::from_iter(sent.values().map(|value| value.to_str().unwrap().to_owned()))
        };
        let object = BASE64_STANDARD.encode(r#"{"A":"b"}"#);
        assert_eq!(sent(INTERPRETER_PORT, "/execute"), ["in:49999", &object]);
        assert_eq!(sent(INTERPRETER_PORT, "/contexts"), ["in:49999", "0"]);
        assert_eq!(sent(80, "/execute"), ["in:80", "0"]);
    }
}
