//! Any gateway serves any id, and new work goes to one region that its caller and its tenant allow.
//!
//! Each of the three regions has room for two VMs.

mod faults;

use std::fs;
use std::path::Path;
use std::process::Command;

use futures_util::future::try_join_all;
use mayfly_client::{Client, Config};
use mayfly_proto::id::region_of;
use mayfly_proto::public::NewTask;
use mayfly_proto::types;
use serde_json::{Value, json};

use crate::harness::{
    Regions, Relay, Sandbox, User, Wire, by_id, column, curl, eventually, installed, lines, noise,
    scripts, tool,
};

const ALL: [&str; 3] = ["home", "eu", "ap"];

#[test]
fn work_is_reached_from_every_region_and_runs_once_in_one_that_it_may_use() {
    Regions::run(&ALL, |regions| {
        for region in ALL {
            regions.add_worker(region, 2, &format!("--label in={region}"));
        }
        regions.at("home").grant("default", "root");
        ALL.iter().for_each(|region| await_free(regions, region, 2));
        ids_are_served_through_other_regions(regions);
        blobs_follow_their_work(regions);
        e2b_takes_a_region_from_metadata(regions);
        work_spills_when_a_region_is_full(regions);
        a_burst_is_spread_and_a_blob_is_found_by_its_digest(regions);
        residency_holds_at_every_gateway(regions);
        faults::a_lost_reply_starts_nothing_elsewhere(regions);
        faults::both_sides_of_a_partition_serve_on(regions);
        faults::a_gateway_with_no_leader_sends_work_on(regions);
    });
}

/// Until every region has heard of it.
#[track_caller]
fn await_free(regions: &Regions, region: &str, cpus: u32) {
    for from in ALL {
        eventually(&format!("{from} sees {cpus} free CPUs in {region}"), || {
            let seen = regions.seen(from, region);
            seen["state"] == "ready" && seen["load"]["free_cpus"] == cpus
        });
    }
}

#[track_caller]
fn region_of_run(user: &User, options: &str) -> String {
    let result = user.mayfly(&format!("run --json {options} true")).finish().expect(0).json();
    column([&result], "region").remove(0)
}

fn python(user: &User, region: &str, argument: &str) -> Command {
    let mut client = Command::new(installed("python/bin/python"));
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../python/tests/fleet/placed.py");
    client.arg(script).arg(argument).env("MAYFLY_REGION", region);
    client.env("MAYFLY_URL", &user.urls).env("MAYFLY_API_KEY", &user.key);
    client
}

fn ids_are_served_through_other_regions(regions: &Regions) {
    let (home, relay) = (regions.at("home"), Relay::to(&regions.at("ap").urls));
    let ap = User { urls: relay.url.clone(), ..home.clone() };
    let made = home.sandbox("--region eu");
    assert!(made.id.ends_with("-eu"), "{}", made.id);
    assert_eq!(home.list("sandbox list"), [] as [Value; 0]);
    assert_eq!(column(&ap.list("sandbox list --region eu"), "region"), ["eu"]);
    assert_eq!(column(&ap.list("node --region eu list"), "name"), ["eu-s1", "eu-w1"]);
    home.mayfly("run --region mars true").refused("there is no region \"mars\"");

    // The id counts for more than the region that is named.
    let sandbox = Sandbox::of(&ap, &made.id);
    let echo = sandbox.exec("", "cat").env("MAYFLY_REGION", "home").given(noise(3 << 20));
    assert!(echo.finish().expect(0).stdout == noise(3 << 20));
    let stranger = ap.with_key(home.mayfly("tenant create stranger").word());
    eventually("ap has the stranger's key", || {
        stranger.mayfly("sandbox list").finish().status == Some(0)
    });
    stranger.mayfly(&format!("sandbox kill {}", made.id)).refused("there is no sandbox");

    let (origin, token) = sandbox.serve(8000);
    curl(&origin).expect(401);
    let forged = "-H Mayfly-Arrival:forged -H X-Forwarded-For:192.0.2.1";
    let path = "/mayfly.regions.v1.Neighbour/Greet?a=1";
    let seen = curl(&format!("{origin}{path} -H Mayfly-Token:{token} {forged}")).seen();
    let fields = ["path", "host", "x-forwarded-proto", "x-forwarded-for", "mayfly-arrival"];
    assert_eq!(
        json!(fields.map(|name| &seen[name])),
        json!([path, origin["http://".len()..], "http", "127.0.0.1", null])
    );
    let mut websocket = Wire::websocket(&origin, &token);
    let mut tunnel = sandbox.call("port-forward", "18000:8000").spawn();
    tunnel.wait_for("18000");
    assert_eq!(curl("http://127.0.0.1:18000/p").seen()["path"], "/p");
    websocket.send(b"\x81\x82\0\0\0\0ok");
    websocket.read_through("OK");

    let snapshot = sandbox.call("snapshot", "").word();
    sandbox.kill().ok();
    websocket.expect_cut();
    let elsewhere = format!("sandbox create --from {snapshot} --region ap");
    home.mayfly(&elsewhere).refused("the snapshot is in eu");
    let copy = ap.sandbox(&format!("--from {snapshot}"));
    assert!(copy.id.ends_with("-eu"), "{}", copy.id);

    // The home's ids have no suffix.
    let bare = home.sandbox("");
    assert_eq!(Sandbox::of(&ap, &bare.id).exec("", "echo $((6 * 7))").ok(), "42\n");
}

fn blobs_follow_their_work(regions: &Regions) {
    let text = "0123456789".repeat(5000);
    let file = lines([json!({"command": ["cat"], "stdin": text})]);
    let batch = regions.at("home").submit("--region ap", file);
    let result = &by_id(&regions.at("eu").results(&batch))["1"];
    assert!(result["stdout"] == text && result["region"] == "ap", "{}", result["region"]);
    // The run has a key of its own, and so goes to the home.
    assert_eq!(tool(&mut python(&regions.at("ap"), "", "map")), "home ap\n");
}

fn e2b_takes_a_region_from_metadata(regions: &Regions) {
    let call = |region, path: &str, words: &str| {
        let User { urls, key } = regions.at(region);
        curl(&format!("{urls}{path} -H X-API-Key:{key} {words}"))
    };
    let create = |wish| {
        let body = json!({"templateID": "base", "metadata": {"mayfly_region": wish}});
        call("home", "/sandboxes", &format!("-d {body}"))
    };
    assert!(create("mars").expect(400).body.contains("there is no region"));
    let made: Value = serde_json::from_str(&create("eu").expect(201).body).unwrap();
    let [id, token] = ["sandboxID", "envdAccessToken"].map(|field| made[field].as_str().unwrap());
    assert!(id.ends_with("-eu"), "{id}");
    let guest = format!("-H E2b-Sandbox-Id:{id} -H X-Access-Token:{token}");
    call("ap", "/files?path=/tmp/note", &format!("{guest} -F file=carried;filename=note"))
        .expect(200);
    assert_eq!(call("home", "/files?path=/tmp/note", &guest).expect(200).body, "carried");
    call("ap", &format!("/sandboxes/{id}"), "-X DELETE").expect(204);
    call("eu", &format!("/sandboxes/{id}"), "").expect(404);
}

fn work_spills_when_a_region_is_full(regions: &Regions) {
    let home = regions.at("home");
    ALL.iter().for_each(|region| await_free(regions, region, 2));
    assert_eq!(region_of_run(&home, "--spill"), "home");
    assert_eq!(region_of_run(&home, "--spill --label in=ap"), "ap");
    assert_eq!(region_of_run(&home, "--region eu,ap"), "eu");

    await_free(regions, "ap", 2);
    let _full = [
        home.sandbox(""),
        home.sandbox(""),
        home.sandbox("--region eu"),
        home.sandbox("--region eu"),
    ];
    ["home", "eu"].iter().for_each(|region| await_free(regions, region, 0));
    assert_eq!(region_of_run(&home, "--spill"), "ap");
    await_free(regions, "ap", 2);
    assert_eq!(tool(&mut python(&home, "eu,*", "spilt")), "ap spilt\n");

    // With no room anywhere it waits in the first, where a repeat through any gateway finds it.
    let file = scripts(1, "echo queued");
    let batch = home.submit("--region eu,home", &file);
    assert!(batch.ends_with("-eu") && home.status(&batch)["done"] == 0, "{batch}");
    let from_afar = regions.at("ap").mayfly("batch submit --spill -").given(&file);
    assert_eq!(from_afar.env("MAYFLY_CACHE", regions.path("another")).word(), batch);
    home.mayfly(&format!("batch cancel {batch}")).ok();

    // So does a repeat of a key, though there is room where it is sent.
    let keyed = ALL.map(|region| regions.at(region).submit("--spill --idempotency-key k", &file));
    assert!(keyed.iter().all(|id| *id == keyed[0]), "{keyed:?}");
    home.mayfly(&format!("batch cancel {}", keyed[0])).ok();
}

#[tokio::main(flavor = "current_thread")]
async fn a_burst_is_spread_and_a_blob_is_found_by_its_digest(regions: &Regions) {
    ALL.iter().for_each(|region| await_free(regions, region, 2));
    let User { urls, key } = regions.at("home");
    let client =
        Client::new(&Config { wish: "*".parse().unwrap(), ..Config::new(urls, key) }).unwrap();
    let command = types::Command { argv: vec!["sleep".into(), "600".into()], ..Default::default() };
    let task = NewTask { command: Some(command), ..NewTask::default() };
    let burst = (0..5).map(|_| client.submit_task(task.clone(), Default::default()));
    let ids = try_join_all(burst).await.unwrap();
    assert!(ids.iter().any(|id| region_of(id).is_some()), "{ids:?}");
    assert!(ids.iter().any(|id| region_of(id).is_none()), "{ids:?}");
    for id in ids {
        client.kill_sandbox(&id.parse().unwrap()).await.unwrap();
    }

    let digest = client.in_region("eu").unwrap().put_blob("far".into()).await.unwrap();
    assert_eq!(client.get_blob(&digest).await.unwrap(), "far");
    let absent = client.in_region("home").unwrap().get_blob(&digest).await.unwrap_err();
    for error in [absent, client.get_blob(&"0".repeat(64)).await.unwrap_err()] {
        assert!(error.to_string().contains("there is no blob"), "{error}");
    }
}

fn residency_holds_at_every_gateway(regions: &Regions) {
    let (admin, ap) = (regions.at("home"), regions.at("ap"));
    let key = admin.tenant("resident", "--residency eu").key;
    for region in ALL {
        eventually(&format!("{region} has the tenant and its grant"), || {
            let tenant = regions.at(region).with_key(key.clone()).mayfly("tenant list --json");
            tenant.finish().text().contains("emulated")
        });
    }
    let resident = ap.with_key(key);
    assert_eq!(region_of_run(&resident, ""), "eu");
    assert_eq!(region_of_run(&resident, "--region ap,eu"), "eu");
    resident.mayfly("run --region ap true").refused("residency");
    resident.mayfly("run --spill --label in=ap true").refused("no worker has the labels");

    let text = format!("only in eu{}", " ".repeat(20_000));
    let batch = resident.submit("", lines([json!({"command": ["cat"], "stdin": text})]));
    assert!(by_id(&resident.results(&batch))["1"]["stdout"] == text);
    assert_eq!(column(&resident.list("batch status"), "id"), [batch]);
    let holds = |region| {
        let archive = fs::read_dir(regions.path(&format!("{region}-s1/archive"))).unwrap();
        let mut files = archive.filter_map(|file| fs::read(file.unwrap().path()).ok());
        files.any(|file| file.windows(10).any(|window| window == b"only in eu"))
    };
    assert_eq!(ALL.map(holds), [false, true, false]);
}
