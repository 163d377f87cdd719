//! What regions share, through partitions and a restore of the home.

use std::fs;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{
    Layer, Regions, User, column, eventually, files_holding, noise, row, saved_image, tool,
};

const ALL: [&str; 3] = ["us", "eu", "ap"];
const VALUE: &str = "a-value-for-every-region";
const NO_HOME: &str = "only the home region, us, can make this change";

fn is_known(user: &User) -> bool {
    user.mayfly("tenant list").finish().status == Some(0)
}

fn id_of(key: &str) -> String {
    blake3::hash(key.as_bytes()).to_hex()[..12].into()
}

/// The live grants of `lab`, and then its secrets.
fn holdings(user: &User) -> Vec<String> {
    let tenants = user.list("tenant list");
    let lab = row(&tenants, json!({"name": "lab"}));
    let grants = lab["grants"].as_array().unwrap().iter().filter(|grant| grant["live"] == true);
    let secrets = lab["secrets"].as_array().unwrap().iter().map(|name| name.as_str().unwrap());
    let mut held = column(grants, "privilege");
    held.sort();
    held.into_iter().chain(secrets.map(Into::into)).collect()
}

#[track_caller]
fn await_everywhere(regions: &Regions, what: &str, holds: impl Fn(&User) -> bool) {
    for name in ALL {
        eventually(&format!("{what} in {name}"), || holds(&regions.at(name)));
    }
}

#[track_caller]
fn await_holdings(regions: &Regions, held: &[&str]) {
    await_everywhere(regions, &format!("lab holds {held:?}"), |admin| holdings(admin) == held);
}

fn isolate_home(regions: &Regions) {
    regions.isolate("us");
    for other in ["eu", "ap"] {
        regions.await_seen(other, "us", "unreachable");
        regions.await_seen("us", other, "unreachable");
    }
}

/// Returns the key of a new tenant, `lab`.
fn writes_hold_everywhere_on_return(regions: &Regions) -> String {
    let [us, eu, ap] = ALL.map(|name| regions.at(name));
    let key = eu.tenant("lab", "--vms 5 --weight 3").key;
    assert!(ALL.iter().all(|name| is_known(&regions.at(name).with_key(key.clone()))));
    us.grant("lab", "root");
    ap.with_key(key.clone()).set_secret("token --host api.test", VALUE);
    eu.mayfly("tenant update lab --vms 9 --weight 4").ok();
    us.mayfly("tenant update lab --vms 2 --cpus 6").ok();
    for (user, vms) in [(&us, 2), (&eu, 9), (&ap, 2)] {
        eventually(&format!("the quota is {vms} VMs and 6 CPUs"), || {
            let tenants = user.list("tenant list");
            let lab = row(&tenants, json!({"name": "lab"}));
            lab["weight"] == 4 && lab["quota"]["vms"] == vms && lab["quota"]["cpus"] == 6
        });
    }
    await_holdings(regions, &["emulated", "root", "token"]);
    for user in [&eu, &ap] {
        assert_eq!(user.mayfly("secret jwks").ok(), us.mayfly("secret jwks").ok());
    }
    assert!(us.mayfly("secret jwks").ok().contains("Ed25519"));
    let sealing = |name: &str| fs::read(regions.path(name).join("secrets.key")).unwrap();
    assert_eq!(sealing("ap-s1"), sealing("us-s1"));
    let exposed = files_holding(VALUE, &[], &[&regions.path("")]);
    assert!(exposed.is_empty(), "the value is in {exposed:?}");
    key
}

fn a_package_reaches_every_region(regions: &Regions) {
    let files = Layer::default().file("firecracker-v9.0.0-x86_64", 0o755, noise(3 << 20)).file(
        "jailer-v9.0.0-x86_64",
        0o755,
        "",
    );
    fs::write(regions.path("release"), files.finish()).unwrap();
    tool(Command::new("gzip").arg(regions.path("release")));
    let add = |name| {
        let call = regions.at(name).mayfly("kernel add --firecracker release.gz");
        call.in_folder(regions.path("")).ok()
    };
    add("eu");
    let await_stored = |versions: &[&str]| {
        await_everywhere(regions, &format!("{versions:?} are stored"), |admin| {
            column(&admin.list("kernel list"), "version") == versions
        });
    };
    await_stored(&["v9.0.0"]);
    regions.at("ap").mayfly("kernel remove v9.0.0").ok();
    await_stored(&[]);
    add("us");
    await_stored(&["v9.0.0"]);
}

fn revocations_need_no_home_and_win(regions: &Regions, key: &str) {
    let [us, eu, ap] = ALL.map(|name| regions.at(name));
    isolate_home(regions);
    eu.mayfly("tenant key create lab").refused(NO_HOME);
    eu.mayfly("secret set other --host api.test").given(VALUE).refused(NO_HOME);
    eu.with_key(key.into()).mayfly("secret delete token").ok();
    eu.mayfly(&format!("tenant key revoke {}", id_of(key))).ok();
    eu.mayfly("tenant ungrant lab root").ok();
    eu.mayfly("kernel revoke v9.0.0 --reason CVE-0000-1").ok();
    eventually("ap hears from eu", || ap.mayfly("kernel list --json").ok().contains("CVE-0000-1"));
    ap.with_key(key.into()).mayfly("tenant list").refused("has been revoked");
    assert_eq!(holdings(&ap), ["emulated"]);
    let copied = json!({"action": "revoke-key", "target": id_of(key), "copied_from": "eu"});
    row(&ap.list("audit"), copied);

    us.grant("lab", "root");
    us.with_key(key.into()).set_secret("token --host api.test", "later");
    let later = us.mayfly("tenant key create lab").word();
    regions.heal();
    await_everywhere(regions, "the revocations and the new key hold", |admin| {
        is_known(&admin.with_key(later.clone()))
            && !is_known(&admin.with_key(key.into()))
            && holdings(admin) == ["emulated"]
            && admin.mayfly("kernel list --json").ok().contains("CVE-0000-1")
    });

    regions.await_linked(&ALL);
    ap.grant("lab", "root");
    await_holdings(regions, &["emulated", "root"]);
}

fn a_new_leader_goes_on_copying(regions: &mut Regions) {
    let nodes = regions.at("eu").list("node list");
    let leader = row(&nodes, json!({"state": "leader"}))["name"].as_str().unwrap();
    regions.node(leader).stop(Signal::KILL);
    let eu = regions.at("eu").with_key(regions.at("us").mayfly("tenant key create lab").word());
    eventually("eu has the key", || is_known(&eu));
}

fn a_restored_home_catches_up(regions: &mut Regions) {
    let us = regions.at("us");
    let doomed = us.mayfly("tenant key create lab").word();
    us.mayfly("scheduler backup backup").in_folder(regions.path("")).ok();
    us.mayfly(&format!("tenant key revoke {}", id_of(&doomed))).ok();
    let newer = us.mayfly("tenant key create lab").word();
    us.with_key(newer.clone()).set_secret("kept --host api.test", VALUE);
    await_holdings(regions, &["emulated", "root", "kept"]);
    let sealing = fs::read(regions.path("us-s1/secrets.key")).unwrap();

    let (_, address) = regions.node("us-s1").addresses().unwrap();
    regions.node("us-s1").stop(Signal::KILL);
    fs::remove_dir_all(regions.path("us-s1")).unwrap();
    let restore =
        format!("scheduler restore backup --dir us-s1 --name us-s1 --advertise {address}");
    us.mayfly(&restore).in_folder(regions.path("")).ok();
    regions.bring_up("us-s1");
    regions.await_linked(&ALL);
    let newest = us.mayfly("tenant key create lab").word();
    await_everywhere(regions, "nothing is lost or revived", |admin| {
        let works = [&doomed, &newer, &newest].map(|key| is_known(&admin.with_key(key.clone())));
        works == [false, true, true] && holdings(admin) == ["emulated", "root", "kept"]
    });
    assert_eq!(fs::read(regions.path("us-s1/secrets.key")).unwrap(), sealing);
}

#[test]
fn writes_reach_every_region_and_revocations_win() {
    Regions::run(&ALL, |regions| {
        (0..2).for_each(|_| drop(regions.add_scheduler("eu")));
        let key = writes_hold_everywhere_on_return(regions);
        a_package_reaches_every_region(regions);
        revocations_need_no_home_and_win(regions, &key);
        a_new_leader_goes_on_copying(regions);
        a_restored_home_catches_up(regions);
    });
}

#[test]
fn a_template_from_one_region_runs_in_another_that_is_cut_off() {
    Regions::run(&ALL, |regions| {
        for name in ["eu", "ap"] {
            regions.add_worker(name, 1, "");
        }
        let [us, eu, ap] = ALL.map(|name| regions.at(name));
        let key = us.tenant("lab", "").key;
        let call = |user: &User, words: &str| {
            user.with_key(key.clone()).mayfly(words).in_folder(regions.path(""))
        };
        let layer = Layer::default().copy("/bin/busybox").file("note", 0o644, "copied").finish();
        fs::write(regions.path("image.tar"), saved_image(json!({}), &[&layer])).unwrap();
        call(&eu, "template build tiny --image image.tar").ok();
        let digests =
            |user: &User| column(&user.with_key(key.clone()).list("template list"), "digest");
        let built = digests(&eu);
        assert_eq!(built.len(), 1);
        await_everywhere(regions, "the template is there", |admin| digests(admin) == built);

        us.mayfly("tenant update lab --residency eu,mars").refused("there is no region \"mars\"");
        eu.mayfly("tenant update lab --residency eu").ok();
        let await_residency = |rule: serde_json::Value| {
            await_everywhere(regions, &format!("the residency is {rule}"), |admin| {
                row(&admin.list("tenant list"), json!({"name": "lab"}))["residency"] == rule
            });
        };
        await_residency(json!(["eu"]));
        call(&ap, "run --region ap true").refused("residency");
        us.mayfly("tenant update lab --residency any").ok();
        await_residency(json!([]));

        regions.isolate("ap");
        regions.await_seen("ap", "us", "unreachable");
        regions.await_seen("us", "ap", "unreachable");
        call(&ap, "template delete tiny").refused(NO_HOME);
        call(&eu, "template delete tiny").ok();
        for from in ["--template tiny", "--image image.tar"] {
            assert_eq!(call(&ap, &format!("run {from} -- /bin/busybox cat /note")).ok(), "copied");
        }

        let script = "while :; do echo tick; /bin/busybox sleep 1; done";
        let mut run = call(&ap, "run --template tiny -- /bin/busybox sh -c").args([script]).spawn();
        run.wait_for("tick");
        let spare = us.mayfly("tenant key create lab").word();
        eu.mayfly(&format!("tenant key revoke {}", id_of(&key))).ok();
        regions.heal();
        run.finish().mentions("has been revoked");
        eventually("the deletion reaches ap", || {
            let listed = ap.with_key(spare.clone()).mayfly("template list").finish();
            listed.status == Some(0) && !listed.text().contains("tiny")
        });
    });
}
