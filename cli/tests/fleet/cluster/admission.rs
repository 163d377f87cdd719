//! What the API promises about repeated requests for templates and copies, which no command shows.

use std::time::Duration;

use futures_util::future::try_join_all;
use mayfly_client::{Client, Config};
use mayfly_proto::public::{
    CreateBatchRequest, CreateSandboxRequest, ForkRequest, PutTemplateRequest, Sandbox,
};
use mayfly_proto::types::{Bundle, ImageConfig, Spec, Template};
use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, User, column, row};

fn client(user: &User) -> Client {
    Client::new(&Config::new(user.urls.clone(), user.key.clone())).unwrap()
}

fn template(name: &str, user: &str, layers: Vec<Bundle>) -> PutTemplateRequest {
    let config = Some(ImageConfig { user: user.into(), ..ImageConfig::default() });
    let template = Some(Template { layers, config, ..Template::default() });
    PutTemplateRequest { name: name.into(), template, ..PutTemplateRequest::default() }
}

#[tokio::test]
async fn admission_pins_a_template_and_a_batch_may_have_thousands() {
    let cluster = Cluster::with_slots(1);
    cluster.mayfly("node cordon w1").ok();
    let client = client(&cluster);
    let layer = |blob| vec![Bundle { blobs: vec![blob], bytes: 99, ..Bundle::default() }];
    for (request, cause) in [
        (template("base", "", vec![]), "built into every worker"),
        (template("t", "", layer("0".repeat(64))), "there is no blob"),
    ] {
        assert!(client.put_template(request).await.unwrap_err().to_string().contains(cause));
    }
    let blob = client.put_blob("data".into()).await.unwrap();
    let first = client.put_template(template("t", "", layer(blob))).await.unwrap();
    assert_eq!(first.bytes, 4);

    let spec = Spec { template: "t".into(), template_digest: "forged".into(), ..Spec::default() };
    let (idempotency_key, spec) = ("key".into(), Some(spec));
    let request = CreateSandboxRequest { idempotency_key, spec, ..Default::default() };
    let create = async || {
        let waiting = client.create_sandbox_with(request.clone());
        assert!(tokio::time::timeout(Duration::from_secs(1), waiting).await.is_err());
    };
    create().await;
    client.put_template(template("t", "other", vec![])).await.unwrap();
    create().await;
    client.delete_template(&"t".parse().unwrap()).await.unwrap();
    create().await;
    let sandboxes = client.list_sandboxes().await.unwrap().into_iter();
    let pinned = Vec::from_iter(sandboxes.map(|one| one.spec.unwrap().template_digest));
    assert_eq!(pinned, [first.digest]);

    let names = Vec::from_iter((0..3000).map(|number| format!("t{number}")));
    for some in names.chunks(100) {
        let puts = some.iter().map(|name| client.put_template(template(name, name, vec![])));
        try_join_all(puts).await.unwrap();
    }
    let shapes = names.into_iter().map(|template| Spec { template, ..Spec::default() }).collect();
    let batch = CreateBatchRequest { shapes, tasks: 3000, ..CreateBatchRequest::default() };
    client.create_batch(batch).await.unwrap();
}

#[tokio::test]
async fn a_repeated_fork_or_snapshot_makes_no_more_and_a_backup_keeps_what_is_saved() {
    let mut cluster = Cluster::with_slots(3);
    let lab = cluster.tenant("lab", "--vms 3");
    let (api, sandbox) = (client(&lab), lab.sandbox("--memory 256M --disk 64M"));
    sandbox.exec("", "echo kept >note").ok();
    sandbox.call("fork", "--count 3").refused("quota");
    let (id, idempotency_key) = (sandbox.id.clone(), "key".into());
    let request = ForkRequest { id, idempotency_key, count: 2, ..ForkRequest::default() };
    let ids = |copies: Vec<Sandbox>| Vec::from_iter(copies.into_iter().map(|copy| copy.id));
    let copies = ids(api.fork_sandbox(request.clone()).await.unwrap());
    assert_eq!(ids(api.fork_sandbox(request.clone()).await.unwrap()), copies);
    let refusal = api.fork_sandbox(ForkRequest { count: 1, ..request }).await.unwrap_err();
    assert!(refusal.to_string().contains("different request"), "{refusal}");
    assert_eq!(lab.list("sandbox list").len(), 3);

    sandbox.call("pause", "").ok();
    cluster.node("w1").stop(Signal::KILL);
    lab.mayfly(&format!("sandbox pause {}", copies[0])).refused("unreachable");
    let id = sandbox.id.parse().unwrap();
    let snapshot = api.snapshot_sandbox(&id, Some("key")).await.unwrap();
    assert_eq!(api.snapshot_sandbox(&id, Some("key")).await.unwrap(), snapshot);

    cluster.mayfly("scheduler backup backup").in_folder(cluster.path("")).ok();
    cluster.node("s1").stop(Signal::KILL);
    cluster.restore("s1");
    cluster.bring_up("w1");
    let lab = cluster.through(&["new"]).with_key(lab.key);
    for words in [format!("kill {}", copies[0]), format!("resume {id}")] {
        lab.mayfly(&format!("sandbox {words}")).ok();
    }
    let late = lab.sandbox(&format!("--from {}", snapshot.id));
    for id in [&sandbox.id, &late.id] {
        assert_eq!(lab.mayfly(&format!("sandbox exec {id} cat note")).ok(), "kept\n");
    }
    let events = lab.list("audit");
    row(&events, json!({"action": "fork", "id": copies[1], "detail": sandbox.id}));
    let actions = column(&events, "action");
    assert!(
        ["pause", "snapshot", "resume"].iter().all(|one| actions.iter().any(|seen| seen == one))
    );
    // Its scheduler is gone, and the new one's worker takes its VMs with it.
    std::mem::forget(sandbox);
}
