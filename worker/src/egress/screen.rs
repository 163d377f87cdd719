//! Keeps a connection that is allowed by name from being used for another name at the same address.
//!
//! Only what the guest sends is read. What comes back is relayed all the while.

use std::io;

use mayfly_proto::types::Tripwire;
use tokio::net::TcpStream;

use super::flow::{Direction, Flow};
use super::opening::{Head, Opening, classify, request_head};
use super::relay::{pass, read_more, write_all};

/// Where one address serves many names, so that a protocol that can't be screened is not let through.
const WEB_PORTS: [u16; 2] = [80, 443];

/// For the mediator.
pub struct Handover {
    /// Read from the guest, and not yet acted on.
    pub unread: Vec<u8>,
    /// The server name, if the worker is to end the guest's TLS.
    pub tls: Option<String>,
    pub is_upstream_fresh: bool,
}

/// Returns nothing once the rest can be relayed unread.
pub async fn screen(
    flow: &Flow,
    guest: &TcpStream,
    upstream: &TcpStream,
) -> io::Result<Option<Handover>> {
    let is_strict = WEB_PORTS.contains(&flow.port) && !flow.by_address;
    let (mut unread, mut sent) = (Vec::new(), 0);
    let opening = loop {
        if !read_more(flow, guest, &mut unread).await? {
            return Ok(None);
        }
        match classify(&unread) {
            Opening::Undecided if is_strict => {}
            // Another protocol may be waiting for an answer to this much.
            Opening::Undecided => {
                write_all(upstream, &unread[std::mem::replace(&mut sent, unread.len())..]).await?
            }
            opening => break opening,
        }
    };
    match opening {
        Opening::Http => return screen_requests(flow, guest, upstream, unread, sent).await,
        Opening::Tls(asked) => match flow.carries(asked.as_deref().unwrap_or_default()) {
            Some(name) if flow.has_secrets_for(&name) => {
                return Ok(Some(Handover {
                    unread,
                    tls: Some(name),
                    is_upstream_fresh: sent == 0,
                }));
            }
            Some(_) => {}
            None => {
                let asked = asked.as_deref().unwrap_or("no name");
                return Err(
                    flow.deny(Tripwire::Disguise, &format!("its TLS handshake asks for {asked}"))
                );
            }
        },
        _ if is_strict && !unread.starts_with(b"SSH-") => {
            return Err(flow.deny(
                Tripwire::Disguise,
                "on this port, a name is open only to TLS, HTTP and SSH",
            ));
        }
        _ => {}
    }
    write_all(upstream, &unread[sent..]).await.map(|()| None)
}

/// Passes on plain requests, byte for byte, until one needs the mediator.
async fn screen_requests(
    flow: &Flow,
    guest: &TcpStream,
    upstream: &TcpStream,
    mut unread: Vec<u8>,
    mut sent: usize,
) -> io::Result<Option<Handover>> {
    let mut is_upstream_fresh = sent == 0;
    loop {
        match request_head(&unread) {
            Head::Partial => {
                if !read_more(flow, guest, &mut unread).await? {
                    return Ok(None);
                }
            }
            Head::Plain { host, bytes }
                if flow.carries(host).is_some_and(|name| !flow.has_secrets_for(&name)) =>
            {
                let at_hand = unread.len().min(bytes.try_into().unwrap_or(usize::MAX));
                let is_passed = write_all(upstream, &unread[sent..at_hand]).await.is_ok()
                    && pass(flow, Direction::Out, guest, upstream, bytes - at_hand as u64).await?;
                if !is_passed {
                    // The guest has ended its half, or the server has gone, so nothing more can pass.
                    return Ok(None);
                }
                unread.drain(..at_hand);
                (sent, is_upstream_fresh) = (0, false);
            }
            _ => return Ok(Some(Handover { unread, tls: None, is_upstream_fresh })),
        }
    }
}
