//! The audit log shows tampering, and the inventory shows who can run code.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Call, Cluster, as_root, files_holding, mayfly, row, scripts};

const TRUTH: &str = "the-true-reason";
const LIE: &str = "a-forged-reason";

fn with_history() -> Cluster {
    let cluster = Cluster::start(1, "");
    cluster.mayfly(&format!("tenant grant default root --reason {TRUTH} --expires 1h")).ok();
    cluster.tenant("later", "");
    cluster
}

fn forge(bytes: &mut [u8]) {
    let place = bytes.windows(TRUTH.len()).position(|window| window == TRUTH.as_bytes()).unwrap();
    bytes[place..][..LIE.len()].copy_from_slice(LIE.as_bytes());
}

/// A frame is its length, a CRC-32 of that and the payload, and the payload.
fn mend_checksums(mut file: &mut [u8]) {
    while let Some(&length) = file.first_chunk::<4>() {
        let (frame, rest) = file.split_at_mut(8 + u32::from_le_bytes(length) as usize);
        let mut crc = flate2::Crc::new();
        crc.update(&length);
        crc.update(&frame[8..]);
        frame[4..8].copy_from_slice(&crc.sum().to_le_bytes());
        file = rest;
    }
}

fn head(verify: Call) -> String {
    let printed = verify.ok();
    let is_head = |word: &&str| word.split_once(':').is_some_and(|(_, digest)| digest.len() == 64);
    printed.split_whitespace().find(is_head).expect("a head").into()
}

#[test]
fn a_record_that_is_rewritten_on_disk_is_noticed() {
    let mut cluster = with_history();
    cluster.mayfly("audit verify").ok();
    // Otherwise a replay of the log would write the truth again.
    cluster.node("s1").stop(Signal::TERM);
    cluster.bring_up("s1");
    let file = files_holding(TRUTH, &[], &[&cluster.path("s1/archive")]).remove(0);
    let mut bytes = fs::read(&file).unwrap();
    let whole = bytes.clone();
    mend_checksums(&mut bytes);
    assert!(bytes == whole, "this test has the format wrong");
    forge(&mut bytes);
    mend_checksums(&mut bytes);
    fs::write(file, bytes).unwrap();

    cluster.mayfly("audit verify").refused("altered");
    let query = cluster.mayfly("audit --json").finish().mentions("altered");
    assert!(query.status != Some(0) && !query.text().contains(LIE), "{}", query.text());
}

#[test]
fn an_export_is_checked_with_no_fleet_and_shows_any_change() {
    let cluster = with_history();
    let offline = |words: &str| mayfly(words).in_folder(cluster.path(""));
    let export =
        |name| cluster.mayfly(&format!("audit export {name}")).in_folder(cluster.path("")).ok();
    export("early");
    let early = head(offline("audit verify early"));
    cluster.tenant("last", "");
    export("whole");
    let late = head(offline(&format!("audit verify whole --head {early}")));
    cluster.mayfly(&format!("audit verify --head {late}")).ok();
    let exported = offline("audit --file whole --jsonl").ok();
    assert!(
        exported.contains(TRUTH) && cluster.mayfly("audit --jsonl").ok().starts_with(&exported)
    );
    // A log that has been rolled back is sound in itself.
    offline(&format!("audit verify early --head {late}")).refused("cut short");

    let mut bytes = fs::read(cluster.path("whole")).unwrap();
    fs::write(cluster.path("cut"), &bytes[..bytes.len() - 20]).unwrap();
    forge(&mut bytes);
    fs::write(cluster.path("forged"), bytes).unwrap();
    for name in ["cut", "forged"] {
        offline(&format!("audit verify {name}")).refused("altered");
        offline(&format!("audit --file {name}")).refused("altered");
    }
}

#[test]
fn the_inventory_shows_who_can_run_code_and_each_grant() {
    as_root(|| {
        let (internet, mut cluster) = Cluster::online(1, "");
        let site = internet.site();
        cluster.add_worker("w1", 1, &internet.options());
        cluster.mayfly("node cordon w1").ok();
        cluster.tenant("lab", "");
        let grant = "tenant grant lab egress --allow *.DOMAIN --reason packages --controls reviewed --expires 1h";
        cluster.mayfly(&site.fill(grant)).ok();
        let lab = cluster.with_key(cluster.mayfly("tenant key create lab --owner ada").word());
        cluster.mayfly("tenant key create lab --scope read --owner reader").ok();
        lab.set_secret(&site.fill("token --host api.DOMAIN"), "an-inventoried-value");
        lab.submit(
            &site.fill("--agent coder --allow api.DOMAIN --secret token"),
            scripts(1, "true"),
        );

        let rows = cluster.list("inventory");
        let key =
            row(&rows, json!({"kind": "key", "owner": "ada", "egress": [site.fill("*.DOMAIN")]}));
        let agent = json!({
            "tenant": "lab", "key": key["key"], "agent": "coder", "owner": "ada", "profile": "strict",
            "isolation": ["firecracker", "emulated"], "egress": [site.fill("api.DOMAIN")], "secrets": ["token"],
        });
        let grants = row(&rows, agent)["grants"].as_array().unwrap();
        let grant = row(
            grants,
            json!({"privilege": "egress", "reason": "packages", "controls": "reviewed"}),
        );
        assert!(grant["expires"].is_string() && rows.iter().all(|row| row["owner"] != "reader"));
        assert!(lab.list("inventory").iter().all(|row| row["tenant"] == "lab"));
    });
}
