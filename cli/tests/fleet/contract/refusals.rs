//! Requests that can't be served are refused, with the reason.

use tokio::net::TcpSocket;

use crate::harness::{Fleet, mayfly};

/// Holds a port on which nothing listens.
fn dead_url() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    (socket, url)
}

#[test]
fn a_task_that_can_never_fit_is_refused() {
    let fleet = Fleet::shared();
    fleet.run("--memory 1024G", "true").finish().expect(125).says("memory");
    fleet.mayfly("sandbox create --memory 1024G").finish().expect(1).says("memory");
    fleet.run("--cpus 1000", "true").finish().expect(125).says("CPUs");
}

#[test]
fn an_unknown_template_is_refused() {
    Fleet::shared().run("--template nonesuch", "true").finish().expect(125).says("nonesuch");
}

#[test]
fn an_unknown_sandbox_is_refused() {
    let fleet = Fleet::shared();
    fleet.mayfly("sandbox exec nonesuch -- true").finish().expect(125).says("nonesuch");
}

#[test]
fn a_missing_or_wrong_key_is_refused() {
    let fleet = Fleet::shared();
    mayfly("run -- true")
        .env("MAYFLY_URL", fleet.url())
        .finish()
        .expect(125)
        .says("MAYFLY_API_KEY");
    fleet.run("", "true").env("MAYFLY_API_KEY", "wrong").finish().expect(125).says("key");
    for call in ["node list", "sandbox list", "sandbox create", "sandbox kill any"] {
        fleet.mayfly(call).env("MAYFLY_API_KEY", "wrong").finish().expect(1).says("key");
    }
}

#[test]
fn a_dead_replica_is_passed_over() {
    let (fleet, (_socket, dead)) = (Fleet::shared(), dead_url());
    let urls = format!("{dead},{}", fleet.url());
    assert_eq!(fleet.run("", "echo hi").env("MAYFLY_URL", urls).ok(), "hi\n");
}

#[test]
fn without_a_fleet_a_dead_url_is_named() {
    let (_socket, dead) = dead_url();
    let call = mayfly("run -- true").env("MAYFLY_URL", &dead).env("MAYFLY_API_KEY", "key");
    call.finish().expect(125).says(&format!("can't connect to {dead}"));
}

#[test]
fn without_a_fleet_the_way_to_start_one_is_given() {
    mayfly("sandbox list").finish().expect(1).says("mayfly dev");
    mayfly("sandbox exec any -- true").finish().expect(125).says("mayfly dev");
}

#[test]
fn without_a_fleet_ambiguous_options_are_still_explained() {
    for (option, advice) in
        [("--memory 512", "512M"), ("--timeout 30", "30s"), ("--disk 0G", "zero")]
    {
        let stderr = mayfly(&format!("run {option} -- true")).finish().expect(125).stderr;
        assert!(stderr.contains(advice), "{stderr}");
    }
}
