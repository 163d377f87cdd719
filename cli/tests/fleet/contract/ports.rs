//! Servers on a guest's loopback, reached through the gateway.

use std::fs;

use serde_json::json;

use crate::harness::{Fleet, Wire, curl, eventually, noise};

#[test]
fn a_port_is_private_until_it_is_made_public() {
    let fleet = Fleet::shared();
    let sandbox = fleet.sandbox("");
    let ((origin, token), key) = (sandbox.serve(8000), fleet.admin().key);
    let refusal = curl(&origin.replace(&sandbox.id, "nonesuch")).expect(401).body;
    for words in [
        origin.clone(),
        format!("{origin} -H Mayfly-Token:{token}0"),
        format!("{origin}/?mayfly_token={key}"),
        format!("{origin} -b mayfly_token={token} -H Origin:http://other.localhost"),
        format!("{} -H Mayfly-Token:{token}", origin.replace("8000-", "8001-")),
        format!("{} -H Mayfly-Token:{key}", origin.replace(&sandbox.id, "nonesuch")),
    ] {
        assert_eq!(curl(&words).expect(401).body, refusal, "{words}");
    }

    let own = "-u app:pass -H X-Forwarded-For:192.0.2.1 -H Connection:x-hop -H X-Hop:1";
    let seen = [
        format!("{origin}/p?a=1 {own} -b app=1 -H Mayfly-Token:{token}"),
        format!("{origin}/p?mayfly_token={token}&a=1 {own} -b app=1"),
        format!("{origin}/p?a=1 {own} -b mayfly_token={token};app=1"),
        format!("{origin}/p?a=1 {own} -b app=1 -H Mayfly-Token:{key}"),
    ]
    .map(|words| curl(&words).seen());
    let host = &origin["http://".len()..];
    for seen in &seen {
        let fields = ["path", "cookie", "authorization", "x-hop", "mayfly-token"];
        assert_eq!(
            json!(fields.map(|name| &seen[name])),
            json!(["/p?a=1", "app=1", "Basic YXBwOnBhc3M=", null, null])
        );
        let fields = ["host", "x-forwarded-host", "x-forwarded-proto", "x-forwarded-for"];
        assert_eq!(fields.map(|name| &seen[name]), [host, host, "http", "127.0.0.1"]);
    }
    assert!(seen.iter().all(|later| later["connection_from"] == seen[0]["connection_from"]));
    let head = curl(&format!("{origin}/?mayfly_token={token}")).head;
    let cookies = Vec::from_iter(head.lines().filter_map(|line| line.strip_prefix("set-cookie: ")));
    assert_eq!(
        cookies,
        ["app=1", &format!("mayfly_token={token}; path=/; httponly; samesite=lax")]
    );
    assert!(!head.contains("x-hop"), "{head}");
    let browser = curl(&format!("{origin}/p?mayfly_token={token} -H Sec-Fetch-Dest:document"));
    let head = browser.expect(303).head;
    assert!(head.contains(&format!("location: {origin}/p\r")) && head.contains(&token), "{head}");

    sandbox.call("update", "--public 8000,8001").ok();
    assert_eq!(sandbox.call("url", "8000").word(), format!("{origin}/"));
    curl(&origin).expect(200);
    assert!(curl(&origin.replace("8000-", "8001-")).expect(502).body.contains("nothing listens"));
    curl(&origin.replace("8000-", "8002-")).expect(401);
    let visitor = Wire::websocket(&origin, "");
    sandbox.call("update", "--private").ok();
    curl(&origin).expect(401);
    visitor.expect_cut();
}

#[test]
fn bodies_websockets_and_plain_tcp_go_both_ways_until_a_pause() {
    let fleet = Fleet::shared();
    let (sandbox, folder) = (fleet.sandbox(""), tempfile::tempdir().unwrap());
    let (origin, token) = sandbox.serve(8000);
    let (url, file) = (format!("{origin}/?mayfly_token={token}"), folder.path().join("body"));
    let text = String::from_iter(noise(3 << 20).iter().map(|byte| char::from(b'a' + byte % 26)));
    fs::write(&file, &text).unwrap();
    let echoes = |words: &str| {
        curl(&format!("{words} -H Expect: --data-binary @{}", file.display())).expect(200).body
            == text
    };
    assert!(echoes(&url) && echoes(&format!("{url} --http2-prior-knowledge")));
    let mut wire = Wire::request(
        &origin,
        &format!("PUT / HTTP/1.1\nTransfer-Encoding: chunked\nMayfly-Token: {token}"),
    );
    for word in ["first", "later"] {
        wire.send(format!("5\r\n{word}\r\n"));
        wire.read_through(word);
    }

    let mut forward = sandbox.call("port-forward", "0:8000 0:8001").spawn();
    eventually("it listens", || forward.stdout().lines().count() == 2);
    let local = Vec::from_iter(forward.stdout().lines().map(|address| format!("http://{address}")));
    assert!(local[0].starts_with("http://127.0.0.1:") && echoes(&local[0]));
    Wire::request(&local[1], "GET / HTTP/1.1").expect_cut();

    let sockets = [Wire::websocket(&origin, &token), Wire::websocket(&local[0], "")];
    sandbox.call("pause", "").ok();
    sockets.into_iter().for_each(Wire::expect_cut);
    assert!(curl(&url).expect(502).body.contains("is paused"));
    sandbox.call("resume", "").ok();
    curl(&url).expect(200);
    curl(&local[0]).expect(200);
    sandbox.kill().ok();
    assert!(curl(&url).expect(502).body.contains("has ended"));
    Wire::request(&local[0], "GET / HTTP/1.1").expect_cut();
    forward.finish().expect(1).mentions("nothing listens on port 8001").mentions("has ended");
}
