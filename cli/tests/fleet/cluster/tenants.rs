//! Keys, grants, usage, and what one tenant can learn of another.

use serde_json::json;

use crate::harness::{Cluster, eventually, scripts};

#[test]
fn a_key_does_only_what_its_scope_allows() {
    let cluster = Cluster::with_slots(1);
    let run = cluster.tenant("lab", "");
    let key = |scope| {
        cluster.with_key(cluster.mayfly(&format!("tenant key create lab --scope {scope}")).word())
    };
    let (read, admin) = (key("read"), key("admin"));
    let id = run.submit("", scripts(1, "true"));
    read.results(&id);
    for words in ["run true", "sandbox create", "batch submit -", &format!("batch cancel {id}")] {
        read.mayfly(words).given(scripts(1, "true")).refused("the `run` scope");
    }
    for words in [
        "node list",
        "node token",
        "node cordon w1",
        "scheduler backup file",
        "tenant update lab --vms none",
        "tenant key create lab --scope admin",
        "tenant grant lab root --reason mine --expires 1h",
    ] {
        run.mayfly(words).in_folder(cluster.path("")).refused("the `admin` scope");
        admin.mayfly(words).in_folder(cluster.path("")).ok();
    }
    cluster.mayfly("tenant create lab").refused("already a tenant lab");
    cluster.mayfly("tenant update typo --vms 1").refused("there is no tenant typo");
}

#[test]
fn a_key_that_is_revoked_or_has_expired_is_refused_on_every_replica() {
    let cluster = Cluster::start(3, "");
    let lab = cluster.tenant("lab", "");
    let revoke = |tenant| cluster.mayfly(&format!("tenant key revoke {}", cluster.key_id(tenant)));
    lab.list("batch status");
    revoke("lab").ok();
    for name in ["s1", "s2", "s3"] {
        cluster
            .through(&[name])
            .with_key(lab.key.clone())
            .mayfly("batch status")
            .refused("revoked");
    }
    assert_eq!(cluster.list("tenant key list lab")[0]["state"], "revoked");
    revoke("default").refused("the last admin key");

    let brief = cluster.with_key(cluster.mayfly("tenant key create lab --expires 2s").word());
    brief.list("batch status");
    eventually("it expires", || {
        brief.mayfly("batch status").finish().stderr.contains("has expired")
    });

    cluster.mayfly("scheduler backup file").in_folder(cluster.path("")).ok();
    assert!(
        !String::from_utf8_lossy(&std::fs::read(cluster.path("file")).unwrap()).contains(&lab.key)
    );
}

#[test]
fn a_grant_holds_until_it_expires_or_is_taken_away() {
    let cluster = Cluster::with_slots(1);
    cluster.mayfly("node cordon w1").ok();
    let lab = cluster.with_key(cluster.mayfly("tenant create lab").word());
    let submit =
        |options| lab.mayfly(&format!("batch submit {options} -")).given(scripts(1, "true"));
    submit("").refused("no `emulated` grant");
    cluster.grant("lab", "emulated");
    submit("").ok();

    submit("--profile root").refused("needs a grant");
    cluster.mayfly("tenant grant lab root --reason apt --expires 2s").ok();
    submit("--profile root").ok();
    let grant = lab.list("tenant list")[0]["grants"][1].clone();
    assert_eq!(
        [&grant["reason"], &grant["granted_by"]],
        [&json!("apt"), &cluster.list("tenant key list default")[0]["id"]]
    );
    eventually("it expires", || submit("--profile root").finish().stderr.contains("needs a grant"));
    cluster.mayfly("tenant ungrant lab emulated").ok();
    submit("").refused("no `emulated` grant");
}

#[test]
fn no_call_reveals_another_tenants_objects() {
    let cluster = Cluster::with_slots(2);
    let (ours, theirs) = (cluster.tenant("ours", ""), cluster.tenant("theirs", ""));
    let sandbox = theirs.mayfly("sandbox create").word();
    let batch = theirs.submit("--idempotency-key k", scripts(1, "sleep 600"));
    for (words, id) in [
        ("batch status ID", &*batch),
        ("batch results ID", &batch),
        ("batch cancel ID", &batch),
        ("sandbox exec ID true", &sandbox),
        ("sandbox kill ID", &sandbox),
        ("tenant usage ID", "theirs"),
        ("tenant key list ID", "theirs"),
    ] {
        let answer = |id| {
            let end = ours.mayfly(&words.replace("ID", id)).finish().mentions("there is no");
            (end.status, end.text(), end.stderr.replace(id, "ID"))
        };
        assert_eq!(answer(id), answer("never-was"));
    }
    assert!(ours.list("batch status").is_empty() && ours.list("sandbox list").is_empty());
    for words in ["tenant list", "tenant usage", "tenant key list"] {
        assert!(
            !ours.mayfly(words).ok().contains("theirs")
                && cluster.mayfly(words).ok().contains("theirs")
        );
    }
    assert_ne!(ours.submit("--idempotency-key k", scripts(1, "sleep 600")), batch);
    assert_eq!(theirs.status(&batch)["state"], "running");
}

#[test]
fn usage_is_what_a_tenant_held_for_as_long_as_it_held_it() {
    let cluster = Cluster::with_slots(1);
    let (lab, began) = (cluster.tenant("lab", ""), std::time::Instant::now());
    lab.mayfly("run sleep 1").ok();
    let usage = lab.list("tenant usage").remove(0);
    let [cpu, memory] =
        ["cpu_seconds", "memory_gib_seconds"].map(|name| usage[name].as_f64().unwrap());
    assert!(
        (1.0..began.elapsed().as_secs_f64()).contains(&cpu) && (memory - cpu / 2.0).abs() < 0.01,
        "{usage}"
    );
    assert_eq!(cluster.list("tenant usage default")[0]["cpu_seconds"], 0.0);
}

#[test]
fn a_revoked_key_loses_the_shell_that_it_has_open() {
    let cluster = Cluster::with_slots(1);
    let lab = cluster.tenant("lab", "");
    let id = lab.mayfly("sandbox create").word();
    let mut shell = lab.mayfly(&format!("sandbox exec {id} -- sh")).with_stdin().spawn();
    shell.send("echo up\n");
    shell.wait_for("up");
    let key = cluster.key_id("lab");
    let other = cluster.with_key(cluster.mayfly("tenant key create lab").word());
    cluster.mayfly(&format!("tenant key revoke {key}")).ok();
    shell.send("touch late\n");
    shell.finish().expect(125).says("revoked");
    other.mayfly(&format!("sandbox exec {id} -- test -e late")).finish().expect(1);
}

#[test]
fn work_that_has_lost_its_grant_says_so_and_is_given_up() {
    let mut cluster = Cluster::start(1, "--retention 3s");
    cluster.add_worker("w1", 1, "");
    let lab = cluster.tenant("lab", "");
    cluster.mayfly("node cordon w1").ok();
    let id = lab.submit("", scripts(1, "true"));
    cluster.mayfly("tenant ungrant lab emulated").ok();
    assert_eq!(lab.status(&id)["state"], "stuck");
    let results = lab.mayfly(&format!("batch results {id} --follow")).finish().expect(1).text();
    assert!(results.contains("no `emulated` grant"), "{results}");
}
