//! A web server in a sandbox, and clients for it. They reach only this machine's loopback.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use serde_json::Value;

use super::{Sandbox, tool};

impl Sandbox {
    /// Starts `web.py`, and returns where the gateway serves it and a token for that.
    pub fn serve(&self, port: u16) -> (String, String) {
        let script = format!(r#"exec python3 -c "$SERVER" {port}"#);
        let server = self.exec("--detach --env SERVER", &script);
        self.wait_for_log(&server.env("SERVER", include_str!("web.py")).word(), "listening");
        let url = self.call("url", &port.to_string()).word();
        let (origin, token) = url.split_once("/?mayfly_token=").expect("a private port");
        (origin.into(), token.into())
    }
}

pub struct Page {
    /// In lowercase.
    pub head: String,
    pub body: String,
}

impl Page {
    #[track_caller]
    pub fn expect(self, status: u16) -> Self {
        assert_eq!(self.head.split(' ').nth(1), Some(&*status.to_string()), "{}", self.body);
        self
    }

    /// What the server was sent.
    #[track_caller]
    pub fn seen(self) -> Value {
        serde_json::from_str(&self.expect(200).body).unwrap()
    }
}

/// `words` are space-separated.
#[track_caller]
pub fn curl(words: &str) -> Page {
    let options = "-q --silent --show-error --include --noproxy * --max-time 300";
    let text = tool(Command::new("curl").args(options.split(' ')).args(words.split_whitespace()));
    let (head, body) = text.split_once("\r\n\r\n").expect("a head");
    Page { head: head.to_lowercase(), body: body.into() }
}

/// A connection whose every byte the test writes.
pub struct Wire(pub TcpStream);

impl Wire {
    /// `head` is a request's first line and any headers, and `origin` is `http://NAME:PORT`.
    pub fn request(origin: &str, head: &str) -> Self {
        let host = origin.strip_prefix("http://").unwrap();
        let port: u16 = host.rsplit_once(':').unwrap().1.parse().unwrap();
        let mut wire = Self(TcpStream::connect(("127.0.0.1", port)).unwrap());
        wire.0.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
        wire.send(format!("{head}\nHost: {host}\n\n").replace('\n', "\r\n"));
        wire
    }

    pub fn send(&mut self, data: impl AsRef<[u8]>) {
        self.0.write_all(data.as_ref()).unwrap();
    }

    #[track_caller]
    pub fn read_through(&mut self, end: &str) -> String {
        let (mut text, mut byte) = (String::new(), [0]);
        while !text.ends_with(end) {
            self.0.read_exact(&mut byte).unwrap_or_else(|error| panic!("{error}, after {text:?}"));
            text.push(byte[0].into());
        }
        text
    }

    /// With the key and the answer of the example in RFC 6455.
    #[track_caller]
    pub fn websocket(origin: &str, token: &str) -> Self {
        let head = format!(
            "GET / HTTP/1.1\nConnection: keep-alive, Upgrade\nUpgrade: websocket\nMayfly-Token: {token}\n\
             Sec-WebSocket-Version: 13\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ=="
        );
        let mut wire = Self::request(origin, &head);
        let head = wire.read_through("\r\n\r\n");
        assert!(head.contains(" 101 ") && head.contains("s3pPLMBiTxaQ9kYGzzhZRbK+xOo="), "{head}");
        wire.send(b"\x81\x82\0\0\0\0hi");
        assert_eq!(wire.read_through("HI"), "\u{81}\x02HI");
        wire
    }

    #[track_caller]
    pub fn expect_cut(mut self) {
        let read = self.0.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(read, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{read:?}");
    }
}
