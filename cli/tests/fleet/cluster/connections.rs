//! Callers that connect to a gateway, and then stall.

use std::net::TcpStream;
use std::thread::sleep;
use std::time::Duration;

use crate::harness::{Fleet, Wire};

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
    let stalled = ["", "PRI * HTTP/2", "GET / HT"].map(connect);
    sleep(Duration::from_secs(30));
    ask();
    stalled.into_iter().for_each(Wire::expect_cut);
    ask();
}
