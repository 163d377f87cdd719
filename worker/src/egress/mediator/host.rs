//! Leaves a server only one way to read which host a request is for.

use hyper::header::{HOST, HeaderValue};
use hyper::http::uri::Authority;
use hyper::{Method, Request, Uri};

use crate::egress::opening::without_port;

/// Every host that a request names, in its target and in its headers.
pub struct Hosts(Vec<String>);

impl Hosts {
    pub fn of<B>(request: &Request<B>) -> Self {
        let in_target = request.uri().authority().map(Authority::as_str);
        let in_headers =
            request.headers().get_all(HOST).iter().map(|host| host.to_str().unwrap_or_default());
        Self(in_target.into_iter().chain(in_headers).map(String::from).collect())
    }

    /// The one host, less its port. A request that names none is for `implied`.
    pub fn settle<'a, B>(
        &'a self,
        request: &mut Request<B>,
        implied: &'a str,
        is_http2: bool,
    ) -> Option<&'a str> {
        let host = self.0.first().map_or(implied, String::as_str);
        let (name, header) = (without_port(host), HeaderValue::from_str(host).ok()?);
        let is_one = self.0.iter().all(|other| without_port(other).eq_ignore_ascii_case(name));
        if !is_one || request.method() == Method::CONNECT {
            return None;
        }
        if !is_http2 {
            request.headers_mut().insert(HOST, header);
            *request.uri_mut() =
                request.uri().path_and_query().cloned().map_or_else(Uri::default, Uri::from);
        }
        Some(name)
    }

    pub fn listed(&self) -> String {
        self.0.join(" and ")
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use mayfly_proto::egress::host_name;

    use super::*;

    /// A target, and then a `Host` header on each line.
    fn request(text: &[u8]) -> Option<Request<()>> {
        let mut lines = text.split(|byte| *byte == b'\n');
        let start = Request::get(lines.next()?);
        lines.fold(start, |request, host| request.header(HOST, host)).body(()).ok()
    }

    #[test]
    fn a_mangled_request_is_refused_or_names_only_the_host_that_is_judged() {
        let samples = [
            "/a?b\na.example:81",
            "http://a.example/a\nA.example:80\na.example",
            "http://a.example@b.example/\na.example",
            "http://b.example:1/\na.example",
            "/a",
        ];
        let passed = Cell::new(0);
        mayfly_fuzz::fuzz(10_000, &samples.map(Vec::from), |input| {
            for is_http2 in [false, true] {
                let Some(mut request) = request(input) else { return };
                let hosts = Hosts::of(&request);
                let settled = hosts.settle(&mut request, "a.example", is_http2);
                let Some(judged) = settled.and_then(host_name) else { continue };
                let Hosts(left) = Hosts::of(&request);
                assert!(is_http2 || (left.len() == 1 && request.uri().authority().is_none()));
                for host in left {
                    let read = host.parse::<Authority>().unwrap();
                    assert_eq!(host_name(read.host()).as_ref(), Some(&judged));
                }
                passed.set(passed.get() + 1);
            }
        });
        assert!(passed.get() > 100, "too few were passed on to show anything");
    }
}
