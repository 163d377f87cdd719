//! Saved sandboxes and ports, across workers, tenants and faults.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, User, Wire, curl, eventually, make_certificate, row};

#[test]
fn a_paused_sandbox_outlives_its_worker_and_its_template() {
    let mut cluster = Cluster::with_slots(2);
    cluster.grant("default", "root");
    fs::create_dir(cluster.path("context")).unwrap();
    fs::write(cluster.path("context/Dockerfile"), "FROM scratch\nCOPY Dockerfile /marker\n")
        .unwrap();
    let build = "template build tiny --dockerfile Dockerfile --context .";
    cluster.mayfly(build).in_folder(cluster.path("context")).ok();
    let (plain, tiny) = (cluster.sandbox(""), cluster.sandbox("--template tiny"));
    plain.exec("", "echo kept >note; sleep 600 & echo $! >pid").ok();
    for sandbox in [&plain, &tiny] {
        sandbox.call("pause", "").ok();
    }
    cluster.mayfly("template delete tiny").ok();
    cluster.node("w1").stop(Signal::KILL);
    cluster.mayfly("node remove w1").ok();
    cluster.add_worker("w2", 2, "");

    for sandbox in [&plain, &tiny] {
        sandbox.call("resume", "").ok();
        assert_eq!(sandbox.listed()["worker"], "w2");
    }
    assert_eq!(plain.exec("", "kill -0 $(<pid) && cat note").ok(), "kept\n");
    cluster.mayfly(&format!("sandbox cp {}:/marker .", tiny.id)).in_folder(cluster.path("")).ok();
    assert!(fs::read_to_string(cluster.path("marker")).unwrap().starts_with("FROM"));
}

#[test]
fn a_resume_waits_for_quota() {
    let cluster = Cluster::with_slots(3);
    let lab = cluster.tenant("lab", "--vms 1");
    let first = lab.sandbox("");
    first.call("pause", "").ok();
    let second = lab.sandbox("");
    let mut resume = first.call("resume", "").spawn();
    eventually("it waits", || first.listed()["state"] == "queued");
    // Once later work has come and gone, it has had its chance.
    cluster.mayfly("run true").ok();
    assert_eq!(first.listed()["state"], "queued");
    second.kill().ok();
    resume.finish().expect(0);
    first.exec("", "true").ok();
}

#[test]
fn copies_that_must_wait_or_go_elsewhere_come_from_the_store() {
    let mut cluster = Cluster::with_slots(3);
    let lab = cluster.tenant("lab", "--vms 2");
    let original = lab.sandbox("");
    original.exec("", "echo kept >note").ok();
    let mut task = lab.mayfly("run -- cat").with_stdin().spawn();
    task.send(b"up");
    task.wait_for("up");
    let mut fork = original.call("fork", "").spawn();
    let waits = || lab.list("sandbox list").iter().any(|one| one["state"] == "queued");
    eventually("the copy waits for quota", waits);
    cluster.add_worker("w2", 1, "");
    cluster.mayfly("node cordon w1").ok();
    task.close_stdin();
    let copy = fork.finish().expect(0).text().trim_end().to_owned();
    row(&lab.list("sandbox list"), json!({"id": copy, "worker": "w2"}));
    assert_eq!(lab.mayfly(&format!("sandbox exec {copy} -- cat note")).ok(), "kept\n");
}

#[test]
fn calls_fail_promptly_while_the_worker_is_unreachable() {
    let mut cluster = Cluster::with_slots(1);
    let sandbox = cluster.sandbox("");
    let url = sandbox.call("url", "80").word();
    cluster.node("w1").signal(Signal::STOP);
    let began = Instant::now();
    let calls = [("exec", "true"), ("ps", ""), ("metrics", ""), ("snapshot", "")];
    let calls = calls.map(|(verb, options)| sandbox.call(verb, options).spawn());
    let page = curl(&url);
    let ends = calls.map(|mut call| call.finish());
    let took = began.elapsed();
    cluster.node("w1").signal(Signal::CONT);
    assert!(page.expect(502).body.contains("unreachable"));
    ends.into_iter().for_each(|end| assert_ne!(end.says("unreachable").status, Some(0)));
    assert!(took < Duration::from_secs(15), "it took {took:?}");
    sandbox.exec("", "true").ok();
}

#[test]
fn evidence_waits_for_a_worker_that_restarts_or_is_slow_and_not_for_one_that_is_lost() {
    let mut cluster = Cluster::start(1, "--worker-grace 20s");
    cluster.add_worker("w1", 1, "");
    let sandbox = cluster.sandbox("");
    let digest = sandbox.call("quarantine", "").word();
    let name = format!("evidence/default/{}.tar", sandbox.id);
    let (kept, saved) = (cluster.path("w1").join(&name), cluster.path("saved.tar"));

    cluster.node("w1").stop(Signal::KILL);
    sandbox.call("evidence", "--delete").refused(&name);
    cluster.bring_up("w1");
    cluster.await_state("w1", "ready");

    cluster.node("w1").stop(Signal::KILL);
    let mut saving = sandbox.call("evidence", "--save").args(saved.to_str()).spawn();
    sleep(Duration::from_millis(500));
    cluster.node("w1").start();
    saving.finish().expect(0);
    assert_eq!(blake3::hash(&fs::read(&saved).unwrap()).to_string(), digest);

    cluster.node("w1").signal(Signal::STOP);
    let mut deleting = sandbox.call("evidence", "--delete").spawn();
    // Longer than a call that needs a VM would wait.
    sleep(Duration::from_secs(7));
    cluster.node("w1").signal(Signal::CONT);
    deleting.finish().expect(0);
    assert!(!kept.exists() && cluster.list("sandbox list").is_empty());
}

#[test]
fn a_snapshot_outlives_its_sandbox_and_no_other_tenant_sees_either() {
    let cluster = Cluster::with_slots(2);
    let (ours, theirs) = (cluster.tenant("ours", ""), cluster.tenant("theirs", ""));
    let sandbox = theirs.sandbox("");
    let (origin, token) = sandbox.serve(8000);
    let snapshot = sandbox.call("snapshot", "").word();
    for words in [
        "sandbox pause ID",
        "sandbox resume ID",
        "sandbox snapshot ID",
        "sandbox fork ID",
        "sandbox update ID --public 8000",
        "sandbox ps ID",
        "sandbox logs ID",
        "sandbox signal ID any KILL",
        "sandbox metrics ID",
        "sandbox url ID 8000",
        "sandbox port-forward ID 0:8000",
        "sandbox cp ID:any .",
        "sandbox create --from ID",
    ] {
        let answer = |id| {
            let call = ours.mayfly(&words.replace("ID", id)).in_folder(cluster.path(""));
            let end = call.finish().mentions("there is no");
            (end.status, end.text(), end.stderr.replace(id, "ID"))
        };
        assert_eq!(
            answer(if words.contains("--from") { &snapshot } else { &sandbox.id }),
            answer("never-was")
        );
    }
    assert!(ours.list("snapshot list").is_empty());
    ours.mayfly(&format!("snapshot delete {snapshot}")).finish();
    let reader = cluster.mayfly("tenant key create theirs --scope read").word();
    for key in [&ours.key, &reader] {
        curl(&format!("{origin} -H Mayfly-Token:{key}")).expect(401);
    }

    sandbox.kill().ok();
    row(&theirs.list("snapshot list"), json!({"id": snapshot, "sandbox": sandbox.id}));
    let copy = theirs.sandbox(&format!("--from {snapshot}"));
    theirs.mayfly(&format!("snapshot delete {snapshot}")).ok();
    theirs.mayfly(&format!("sandbox create --from {snapshot}")).refused("there is no");
    curl(&copy.call("url", "8000").word()).expect(200);
    curl(&format!("{} -H Mayfly-Token:{token}", origin.replace(&sandbox.id, &copy.id))).expect(401);
}

#[test]
fn a_revoked_key_takes_its_tokens_and_connections_with_it() {
    let cluster = Cluster::with_slots(1);
    let lab = cluster.tenant("lab", "");
    let sandbox = lab.sandbox("");
    let (origin, token) = sandbox.serve(8000);
    let mut forward = sandbox.call("port-forward", "0:8000").spawn();
    forward.wait_for("\n");
    let local = format!("http://{}", forward.stdout().trim_end());
    let sockets = [Wire::websocket(&origin, &token), Wire::websocket(&local, "")];
    let key = cluster.key_id("lab");
    cluster.mayfly(&format!("tenant key revoke {key}")).ok();
    curl(&format!("{origin}/?mayfly_token={token}")).expect(401);
    sockets.into_iter().for_each(Wire::expect_cut);
}

#[test]
fn one_tls_port_serves_the_api_and_both_versions_of_http() {
    let mut cluster = Cluster::with_slots(1);
    let sandbox = cluster.sandbox("");
    sandbox.serve(8000);
    let names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1,DNS:*.vms.localhost";
    make_certificate(cluster.path(""), &format!("{names} -keyout key -out cert"));
    let [cert, key] = ["cert", "key"].map(|name| cluster.path(name).display().to_string());
    let node = cluster.node("s1");
    node.stop(Signal::TERM);
    node.words += &format!(" --tls-cert {cert} --tls-key {key} --domain VMs.localhost");
    cluster.bring_up("s1");

    let user = User {
        urls: User::clone(&cluster).urls.replace("http:", "https:"),
        key: cluster.key.clone(),
    };
    let url =
        user.mayfly(&format!("sandbox url {} 8000", sandbox.id)).env("MAYFLY_CA", &cert).word();
    assert!(url.starts_with(&format!("https://8000-{}.vms.localhost:", sandbox.id)), "{url}");
    for (option, version) in [("--http2", "http/2 "), ("--http1.1", "http/1.1 ")] {
        let page = curl(&format!("{url} --cacert {cert} {option}"));
        assert!(page.head.starts_with(version) && page.head.contains("; secure"), "{}", page.head);
        assert_eq!(page.seen()["x-forwarded-proto"], "https");
    }
    // Its owner speaks no TLS, and would keep trying to kill it.
    std::mem::forget(sandbox);
}
