//! Daemons that are set up the way the package does it: by a file, a token's file and certificates.

use std::fs;

use rustix::process::Signal;

use crate::harness::{Cluster, User, eventually, make_certificate, mayfly};

#[test]
fn a_scheduler_joins_by_files_and_takes_up_a_renewed_certificate() {
    let mut cluster = Cluster::start(1, "");
    let folder = cluster.path("");
    let certify = |name: &str| {
        let options = "-keyout key -out chain -addext subjectAltName=IP:127.0.0.1";
        make_certificate(&folder, &format!("{options} -subj /CN={name}"));
        fs::copy(folder.join("chain"), folder.join(name)).unwrap();
    };
    certify("first");
    let file = folder.join("s2.toml");
    fs::write(&file, "join-file = 'token'\ntls-cert = 'chain'\ntls-key = 'key'\n").unwrap();
    let config = format!("--config {}", file.display());

    let node = cluster.scheduler("s2", &config);
    node.start();
    node.fails_with("needs a token to join");
    assert!(!folder.join("s2").exists(), "it has founded a fleet of its own");

    fs::write(folder.join("token"), cluster.mayfly("node token --scheduler").ok()).unwrap();
    let check = mayfly(&format!("scheduler --check {config}"));
    let printed = check.env("MAYFLY_SCHEDULER_DIR", folder.join("s2")).ok();
    assert!(printed.contains("s2.toml, line 2\n") && printed.contains("# MAYFLY_SCHEDULER_DIR\n"));
    assert!(!folder.join("s2").exists(), "a check has started it");
    cluster.bring_up("s2");
    eventually("it votes", || cluster.through(&["s1"]).list("node list")[1]["state"] == "follower");
    cluster.node("s2").stop(Signal::TERM);
    fs::remove_file(folder.join("token")).unwrap();
    cluster.bring_up("s2");

    let plain = cluster.through(&["s2"]);
    let user = User { urls: plain.urls.replace("http:", "https:"), ..plain };
    let serves = |name: &str| {
        user.mayfly("node list").env("MAYFLY_CA", folder.join(name)).finish().status == Some(0)
    };
    assert!(serves("first"));
    certify("second");
    assert!(!serves("second"));
    cluster.node("s2").signal(Signal::HUP);
    eventually("it serves the renewed certificate", || serves("second"));

    fs::write(folder.join("key"), "half written").unwrap();
    cluster.node("s2").signal(Signal::HUP);
    eventually("it refuses the key", || {
        cluster.node("s2").log().contains("keeping the certificate")
    });
    assert!(serves("second"));
}
