//! What a client's first bytes say of the name that it wants.

use httparse::Status;

pub const MAX_HEAD_BYTES: usize = 64 << 10;

#[derive(Debug, PartialEq)]
pub enum Opening {
    /// No server acts on as little as this.
    Undecided,
    /// With its server name, if it has one and is well-formed.
    Tls(Option<String>),
    Http,
    Other,
}

/// Whatever a lenient server might take for TLS or HTTP counts as that.
pub fn classify(bytes: &[u8]) -> Opening {
    let is_long = bytes.len() >= MAX_HEAD_BYTES;
    match bytes {
        [0x14..=0x17] => return Opening::Undecided,
        [0x14..=0x17, 3, ..] => {
            let unfinished = if is_long { Opening::Tls(None) } else { Opening::Undecided };
            return handshake(bytes).unwrap_or(unfinished);
        }
        _ => {}
    }
    let text = bytes.trim_ascii_start();
    let (line, is_whole) =
        memchr::memchr(b'\n', text).map_or((text, false), |end| (&text[..end], true));
    let (method, rest) =
        line.split_at(line.iter().take_while(|byte| byte.is_ascii_graphic()).count());
    if rest.first().is_some_and(|byte| !byte.is_ascii_whitespace()) {
        return Opening::Other;
    }
    let target = rest.trim_ascii_start().to_ascii_lowercase();
    let is_http = match (is_whole, is_long) {
        (false, false) => return Opening::Undecided,
        (true, _) => {
            target.starts_with(b"http") || memchr::memmem::find(&target, b"http/").is_some()
        }
        (false, true) => {
            method.is_empty()
                || !rest.is_empty()
                    && (target.is_empty()
                        || target.starts_with(b"/")
                        || target.starts_with(b"http"))
        }
    };
    if is_http { Opening::Http } else { Opening::Other }
}

/// `None` if more of it is to come.
fn handshake(mut bytes: &[u8]) -> Option<Opening> {
    let mut acceptor = rustls::server::Acceptor::default();
    // rustls takes no more than one record until it has been asked what that holds.
    while !bytes.is_empty() {
        match acceptor.read_tls(&mut bytes).map(|_| acceptor.accept()) {
            Ok(Ok(None)) => {}
            Ok(Ok(Some(hello))) => {
                return Some(Opening::Tls(hello.client_hello().server_name().map(Into::into)));
            }
            _ => return Some(Opening::Tls(None)),
        }
    }
    None
}

#[derive(Debug, PartialEq)]
pub enum Head<'a> {
    Partial,
    /// Every server finds the same host in it, and the same end.
    Plain {
        host: &'a str,
        bytes: u64,
    },
    Unusual,
}

/// `bytes` counts the head and the body.
pub fn request_head(bytes: &[u8]) -> Head<'_> {
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut request = httparse::Request::new(&mut headers);
    let length = match request.parse(bytes) {
        Ok(Status::Complete(length)) => length,
        Ok(Status::Partial) if bytes.len() < MAX_HEAD_BYTES => return Head::Partial,
        _ => return Head::Unusual,
    };
    let values = |name: &str| {
        let named = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
        Vec::from_iter(named.map(|header| str::from_utf8(header.value).unwrap_or_default()))
    };
    let body = match values("content-length")[..] {
        [] => Some(0),
        [digits] if digits.bytes().all(|byte| byte.is_ascii_digit()) => digits.parse::<u64>().ok(),
        _ => None,
    };
    let is_plain = request.path.is_some_and(|path| path.starts_with('/'))
        && request.method.is_some_and(|method| !method.eq_ignore_ascii_case("CONNECT"))
        && values("transfer-encoding").is_empty()
        && values("upgrade").is_empty()
        && memchr::memchr_iter(b'\n', &bytes[..length])
            .all(|place| bytes[..place].ends_with(b"\r"));
    match (&values("host")[..], body.and_then(|body| body.checked_add(length as u64))) {
        ([host], Some(bytes)) if is_plain => Head::Plain { host: without_port(host), bytes },
        _ => Head::Unusual,
    }
}

pub fn without_port(host: &str) -> &str {
    host.rsplit_once(':')
        .filter(|(_, port)| port.bytes().all(|byte| byte.is_ascii_digit()))
        .map_or(host, |(name, _)| name)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    fn hello(name: &'static str) -> Vec<u8> {
        hello_offering(name, Vec::new())
    }

    fn hello_offering(name: &'static str, protocols: Vec<Vec<u8>>) -> Vec<u8> {
        let mut config = rustls::ClientConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        )
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(rustls::RootCertStore::empty())
        .with_no_client_auth();
        config.alpn_protocols = protocols;
        let (mut client, mut bytes) = (
            rustls::ClientConnection::new(Arc::new(config), name.try_into().unwrap()).unwrap(),
            Vec::new(),
        );
        client.write_tls(&mut bytes).unwrap();
        bytes
    }

    #[test]
    fn a_handshake_gives_its_name_however_it_is_split() {
        let whole = hello("a.example");
        assert!((0..whole.len()).all(|end| classify(&whole[..end]) == Opening::Undecided));
        let record =
            |part: &[u8]| [&[0x16, 3, 1, 0, u8::try_from(part.len()).unwrap()], part].concat();
        let in_pieces: Vec<_> = whole[5..].chunks(7).flat_map(record).collect();
        for bytes in [&whole, &in_pieces] {
            assert_eq!(classify(bytes), Opening::Tls(Some("a.example".into())));
        }
        assert_eq!(classify(&hello("203.0.113.1")), Opening::Tls(None));
        assert_eq!(classify(&[0x16, 3, 1, 0, 4, 9, 0, 0, 0]), Opening::Tls(None));
    }

    #[test]
    fn a_handshake_that_is_longer_than_a_record_gives_its_name() {
        let whole = hello_offering("a.example", (0..150).map(|byte| vec![byte; 200]).collect());
        assert!(whole.len() > 30_000);
        assert_eq!(classify(&whole[..whole.len() - 1]), Opening::Undecided);
        assert_eq!(classify(&whole), Opening::Tls(Some("a.example".into())));
    }

    #[test]
    fn sloppy_http_is_still_http_and_other_protocols_are_not() {
        let endless = format!("GET /{}", "a".repeat(MAX_HEAD_BYTES));
        for text in [
            "GET / HTTP/1.1\r\n",
            "\r\n get  /\thttp/1.0\n",
            "GET http://b/\r\n",
            "PRI * HTTP/2.0\r\n",
            &endless,
        ] {
            assert_eq!(classify(text.as_bytes()), Opening::Http, "{text:.30}");
        }
        for text in [
            "SSH-2.0-x\r\n",
            "EHLO a\r\n",
            "*1\r\n",
            "SET k http:\r\n",
            "\0\0\0\x08",
            &"a".repeat(MAX_HEAD_BYTES),
        ] {
            assert_eq!(classify(text.as_bytes()), Opening::Other, "{text:.30}");
        }
    }

    #[test]
    fn only_a_request_that_has_one_reading_is_plain() {
        let plain = "POST /a HTTP/1.1\r\nHOST: a.example:81\r\nContent-Length: 5\r\n\r\n";
        assert_eq!(
            request_head(plain.as_bytes()),
            Head::Plain { host: "a.example", bytes: plain.len() as u64 + 5 }
        );
        assert_eq!(request_head(&plain.as_bytes()[..30]), Head::Partial);
        for (from, to) in [
            ("/a", "http://b.example/a"),
            ("POST /a", "CONNECT b.example:1"),
            ("HOST", "X"),
            ("HOST", "Host: b.example\r\nHost"),
            ("HOST", "Host : b.example\r\nHost"),
            ("HOST", "Transfer-Encoding: chunked\r\nHost"),
            ("HOST", "Upgrade: h2c\r\nHost"),
            ("HOST", "Content-Length: 0\r\nHost"),
            (": 5", ": +5"),
            ("81\r\n", "81\n"),
            ("81\r\n", "81\r\n .b.example\r\n"),
        ] {
            assert_eq!(request_head(plain.replace(from, to).as_bytes()), Head::Unusual, "{to}");
        }
    }

    #[test]
    fn mangled_openings_name_no_host_that_they_do_not_hold() {
        let requests = [
            "POST /a HTTP/1.1\r\nHost: a.example:81\r\nContent-Length: 5\r\n\r\nhello",
            "GET / HTTP/1.1\r\nHost: b.example\r\nTransfer-Encoding: chunked\r\nUpgrade: h2c\r\n\r\n",
        ];
        let samples = [requests[0].into(), requests[1].into(), hello("a.example")];
        mayfly_fuzz::fuzz(20_000, &samples, |input| {
            let (opening, text) = (classify(input), String::from_utf8_lossy(input).to_lowercase());
            if let Opening::Tls(Some(name)) = &opening {
                assert!(text.contains(&name.to_lowercase()));
            }
            if let Head::Plain { host, .. } = request_head(input) {
                assert_eq!(opening, Opening::Http);
                let head = text.trim_start().split("\r\n\r\n").next().unwrap();
                let lines =
                    |name: &str| Vec::from_iter(head.lines().filter(|line| line.starts_with(name)));
                assert!(
                    matches!(lines("host:")[..], [line] if line.contains(&host.to_lowercase()))
                );
                assert!(
                    lines("transfer-encoding:").is_empty() && lines("content-length:").len() < 2
                );
            }
        });
    }

    #[test]
    fn a_mangled_opening_is_judged_alike_wherever_it_is_cut() {
        let request = b"\r\nPOST /a HTTP/1.1\r\nHost: a.example\r\nContent-Length: 2\r\n\r\nhi";
        let samples = [request.to_vec(), b"SSH-2.0-x\r\nmore".to_vec(), hello("a.example")];
        mayfly_fuzz::fuzz(3000, &samples, |whole| {
            let (opening, head) = (classify(whole), request_head(whole));
            for start in (1..8).map(|eighths| &whole[..whole.len() * eighths / 8]) {
                let early = classify(start);
                assert!(early == Opening::Undecided || early == opening);
                let early = request_head(start);
                assert!(!matches!(early, Head::Plain { .. }) || early == head);
            }
        });
    }
}
