//! The operator's proxy, through which a worker may have to dial.

use std::io::{self, ErrorKind};
use std::str::FromStr;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MAX_ANSWER_BYTES: usize = 16 << 10;

/// An HTTP proxy that takes CONNECT.
#[derive(Clone)]
pub struct Proxy {
    pub(super) host: String,
    port: u16,
    /// A header's line, or nothing.
    credentials: String,
}

impl FromStr for Proxy {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let url = reqwest::Url::parse(text)
            .ok()
            .filter(|url| url.scheme() == "http" && url.path() == "/");
        let url =
            url.context("write a proxy as http://HOST:PORT or http://USER:PASSWORD@HOST:PORT")?;
        let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let encoded = BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&pair)));
        Ok(Self {
            host: url.host_str().unwrap_or_default().trim_matches(['[', ']']).into(),
            port: url.port().unwrap_or(80),
            credentials: if pair == ":" {
                String::new()
            } else {
                format!("Proxy-Authorization: Basic {encoded}\r\n")
            },
        })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum DialFailure {
    /// No guest can bring this about.
    #[error("the worker's upstream proxy is down: {0}")]
    ProxyDown(io::Error),
    #[error("the upstream proxy answered {0}")]
    ProxyRefused(String),
    #[error(transparent)]
    Other(#[from] io::Error),
}

impl Proxy {
    /// `target` is `HOST:PORT`.
    pub(super) async fn connect(&self, target: &str) -> Result<TcpStream, DialFailure> {
        let Self { host, port, credentials } = self;
        let blame = |error: io::Error| match error.kind() {
            ErrorKind::ConnectionRefused
            | ErrorKind::HostUnreachable
            | ErrorKind::NetworkUnreachable => DialFailure::ProxyDown(error),
            _ => error.into(),
        };
        let mut stream = TcpStream::connect((host.as_str(), *port)).await.map_err(blame)?;
        let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{credentials}\r\n");
        stream.write_all(request.as_bytes()).await?;
        // Byte by byte, since the server's own first words may follow at once.
        let mut answer = Vec::new();
        while !answer.ends_with(b"\r\n\r\n") && answer.len() < MAX_ANSWER_BYTES {
            answer.push(stream.read_u8().await?);
        }
        match String::from_utf8_lossy(&answer).split_whitespace().nth(1).unwrap_or_default() {
            status if status.starts_with('2') => Ok(stream),
            status => Err(DialFailure::ProxyRefused(format!("{status:.3}"))),
        }
    }
}
