//! Callers that connect to a gateway, and then stall.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use crate::harness::{Fleet, Wire};

/// The preface, and a frame of no settings.
const HTTP2_GREETING: &str = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

/// Keeps an HTTP/2 connection alive without a request, and says how long that lasted.
fn answer_pings_until_cut(mut wire: Wire) -> Duration {
    const PING: u8 = 6;
    const ACK: u8 = 1;
    let (start, mut head) = (Instant::now(), [0; 9]);
    while start.elapsed().as_secs() < 90 && wire.0.read_exact(&mut head).is_ok() {
        let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
        wire.0.read_exact(&mut payload).unwrap();
        if head[3] == PING {
            head[4] = ACK;
            // The cut may come between a ping and its answer.
            drop(wire.0.write_all(&[&head[..], &payload].concat()));
        }
    }
    start.elapsed()
}

#[test]
#[ignore = "it waits out the limit of a minute"]
fn a_connection_that_never_makes_a_request_is_closed_and_one_in_use_is_not() {
    let fleet = Fleet::start();
    let address = &fleet.url()["http://".len()..];
    let connect = |first: &str| {
        let mut wire = Wire(TcpStream::connect(address).unwrap());
        wire.0.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
        wire.send(first);
        wire
    };
    let mut in_use = connect("");
    let mut ask = || {
        in_use.send(format!("GET /readyz HTTP/1.1\r\nHost: {address}\r\n\r\n"));
        in_use.read_through("ready\n");
    };
    ask();
    let stalled = ["", "GET / HT"].map(connect);
    let http2 = connect(HTTP2_GREETING);
    let http2 = spawn(|| answer_pings_until_cut(http2));
    sleep(Duration::from_secs(30));
    ask();
    stalled.into_iter().for_each(Wire::expect_cut);
    let lasted = http2.join().unwrap();
    assert!((50..90).contains(&lasted.as_secs()), "{lasted:?}");
    ask();
}
