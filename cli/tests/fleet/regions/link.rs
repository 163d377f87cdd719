//! Founding, finding and removing regions, and whom their port lets in.

use std::fs;
use std::time::Duration;

use mayfly_proto::fleet::Credentials;
use mayfly_proto::membership::Transport;
use mayfly_proto::regions::neighbour_client::NeighbourClient;
use mayfly_proto::regions::{Directory, Errand};
use mayfly_proto::tls::Authority;
use mayfly_proto::types::Role;
use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, Fleet, Regions, User, column, curl, eventually, row, scripts};

fn names(user: &User) -> Vec<String> {
    column(&user.list("region list"), "name")
}

/// Returns the id of a batch of one, which the region's worker may not start.
fn queue_task(regions: &mut Regions, region: &str) -> String {
    let worker = regions.add_worker(region, 1, "");
    regions.at(region).mayfly(&format!("node cordon {worker}")).ok();
    regions.at(region).submit("", scripts(1, "true"))
}

/// From the file `backup`, as the region's next scheduler.
fn restore(regions: &mut Regions, region: &str, name: &str, address: &str) {
    let words =
        format!("scheduler restore backup --dir {name} --name {name} --advertise {address}");
    regions.at(region).mayfly(&words).in_folder(regions.path("")).ok();
    regions.scheduler(region, "");
    regions.bring_up(name);
}

fn address(regions: &Regions, region: &str) -> String {
    regions.seen(region, region)["addresses"][0].as_str().unwrap_or_default().into()
}

/// Whether `us` answers a greeting, and an errand, that come from `eu`'s network with a certificate of
/// this role from the authority in this scheduler's folder.
fn is_answered(regions: &Regions, folder: &std::path::Path, role: Option<Role>) -> [bool; 2] {
    let [own, home] =
        [folder, &regions.path("us-s1")].map(|dir| Credentials::load(dir).unwrap().unwrap());
    let transport = Transport::new(&home.authority).unwrap();
    if let Some(role) = role {
        let authority = Authority::new(&own.welcome.clone().unwrap().authority_key).unwrap();
        let issued = authority.issue(
            role,
            "scheduler",
            &own.public_key().unwrap(),
            Duration::from_secs(600),
        );
        transport.present(&issued.unwrap().certificate, &own.key).unwrap();
    }
    let address = address(regions, "us");
    let call = async {
        let mut us =
            NeighbourClient::new(transport.channel(&address, "scheduler.mayfly".into()).unwrap());
        [us.greet(Directory::default()).await.is_ok(), us.visit(Errand::default()).await.is_ok()]
    };
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    regions.inside("eu", || runtime().block_on(call))
}

#[test]
fn only_members_are_let_in_and_a_removed_region_stays_out() {
    Regions::run(&["us", "eu", "ap-south-1"], |regions| {
        let [us, eu, ap] = ["us", "eu", "ap-south-1"].map(|name| regions.at(name));
        assert_eq!(names(&eu), ["us", "ap-south-1", "eu"]);
        row(&eu.list("region list"), json!({"name": "us", "home": true, "local": false}));
        assert!(regions.seen("eu", "ap-south-1")["round_trip_ms"].as_u64().unwrap() >= 40);
        assert!(!regions.path("eu-s1/admin.key").exists());

        let batch = queue_task(regions, "ap-south-1");
        let (stem, suffix) = batch.split_once('-').unwrap();
        assert_eq!(suffix, "ap-south-1");
        ap.mayfly(&format!("batch cancel {batch}")).ok();
        assert!(!ap.list(&format!("audit --id {stem}-0-{suffix}")).is_empty());
        assert!(ap.list(&format!("audit --id {stem}-1-{suffix}")).is_empty());

        // A head that the public port takes must not be too much for the link.
        let (host, large) = ("Host:80-s1-eu.localhost", "x".repeat(100 << 10));
        let [there, forwarded] =
            [&eu, &us].map(|user| curl(&format!("-H {host} -H Large:{large} {}", user.urls)));
        assert_eq!(forwarded.body, there.body);

        let (member, stranger) = (regions.path("eu-s1"), Cluster::start(1, ""));
        assert_eq!(is_answered(regions, &member, Some(Role::Scheduler)), [true, false]);
        assert_eq!(is_answered(regions, &member, Some(Role::Worker)), [false; 2]);
        assert_eq!(is_answered(regions, &member, None), [false; 2]);
        assert_eq!(is_answered(regions, &stranger.path("s1"), Some(Role::Scheduler)), [false; 2]);
        stranger.mayfly("region token eu").refused("--region-listen");
        us.mayfly("region token eu").refused("there is a region called eu");
        us.mayfly("region remove us").refused("is the home");

        ap.mayfly("region remove eu").ok();
        assert_eq!(is_answered(regions, &member, Some(Role::Scheduler)), [false; 2]);
        for other in ["us", "ap-south-1"] {
            regions.await_seen("eu", other, "unreachable");
            assert_eq!(names(&regions.at(other)), ["us", "ap-south-1"]);
        }

        // The name may come back, but not with the old authority.
        let token = regions.token("eu");
        let old = regions.node("eu-s1");
        old.stop(Signal::KILL);
        old.words = format!("{} --join {token}", old.words.split(" --join").next().unwrap());
        old.start();
        eventually("it is refused", || old.log().contains("this region was removed"));
        old.stop(Signal::KILL);
        regions.found("eu");
        regions.await_linked(&["us", "eu", "ap-south-1"]);

        for user in [&us, &ap] {
            let about_eu = user
                .list("audit")
                .into_iter()
                .filter(|event| event["detail"] == "eu" && event["refusal"].is_null());
            let mut actions = column(&Vec::from_iter(about_eu), "action");
            actions.retain(|action| action != "create-region-token");
            assert_eq!(actions, ["join-region", "remove-region", "join-region"]);
        }
    });
}

#[test]
fn a_token_founds_one_region_once_and_founding_can_be_repeated() {
    Regions::run(&["home"], |regions| {
        let home = regions.at("home");
        let listening = regions.node("home-s1").words.clone();
        let mut restart = |words: &str| {
            regions.node("home-s1").stop(Signal::KILL);
            regions.node("home-s1").words = words.into();
            regions.bring_up("home-s1");
            let listens = words.contains("--region-listen");
            eventually("only a home that listens gives tokens", || {
                (home.mayfly("region token eu").finish().status == Some(0)) == listens
            });
        };
        restart(listening.split("--region-listen").next().unwrap());
        restart(&listening);
        home.mayfly("scheduler backup backup").in_folder(regions.path("")).ok();

        let (token, expired) =
            (regions.token("eu"), home.mayfly("region token eu --lifetime 1ms").word());
        let ports = regions.scheduler("eu", "").words.clone();
        let mut refuse = |options: String, words| {
            let founder = regions.node("eu-s1");
            founder.words = format!("{ports} {options}");
            founder.start();
            founder.fails_with(words);
        };
        refuse(format!("--region ap --join {token}"), "is for the region eu");
        refuse(format!("--join {expired}"), "expired");
        refuse(String::new(), "pass --join");
        refuse("--region ap".into(), "can't be renamed");
        refuse(
            format!("--region eu --join {}", home.mayfly("node token --scheduler").word()),
            "is for the region home",
        );

        // It dies before the home's answer, and is started again with the same words.
        regions.cut("home", "eu");
        regions.node("eu-s1").words = format!("{ports} --join {token}");
        regions.bring_up("eu-s1");
        regions.node("eu-s1").stop(Signal::KILL);
        assert_eq!(names(&home), ["home"]);
        regions.heal();
        regions.bring_up("eu-s1");
        regions.await_linked(&["home", "eu"]);

        let twin = regions.scheduler("twin", &format!("--join {token}"));
        twin.start();
        twin.fails_with("expired or used");
        assert!(!queue_task(regions, "home").contains('-'));

        regions.cut("home", "eu");
        regions.node("eu-s1").stop(Signal::KILL);
        regions.bring_up("eu-s1");
        regions.await_seen("eu", "home", "unreachable");
        regions.at("eu").mayfly("node token").ok();

        // The home comes back elsewhere, from a backup that is older than `eu`.
        regions.heal();
        regions.node("home-s1").stop(Signal::KILL);
        restore(regions, "home", "home-s2", "127.77.0.2:7071");
        regions.await_linked(&["home"]);
        eventually("it has moved", || address(regions, "home") == "10.77.0.2:7073");
        assert_eq!(names(&regions.at("home")), ["home"]);
        regions.node("eu-s1").stop(Signal::KILL);
        regions.node("eu-s1").words = format!("{ports} --join {}", regions.token("eu"));
        regions.bring_up("eu-s1");
        regions.await_linked(&["home", "eu"]);
    });
}

#[test]
fn links_follow_partitions_schedulers_and_a_restore() {
    let all = ["us", "eu", "ap"];
    Regions::run(&all, |regions| {
        regions.cut_one_way("eu", "ap");
        regions.await_seen("ap", "eu", "unreachable");
        regions.await_seen("eu", "ap", "unreachable");
        regions.await_seen("us", "eu", "ready");
        regions.heal();

        let addresses = |regions: &Regions, from, wanted: &[&str]| {
            eventually(&format!("{from} has {wanted:?}"), || {
                let eu = regions.seen(from, "eu");
                eu["addresses"] == json!(wanted) && eu["state"] == "ready"
            });
        };
        let [second, third] = [(); 2].map(|()| regions.add_scheduler("eu"));
        addresses(regions, "ap", &["10.77.1.1:7073", "10.77.1.2:7073", "10.77.1.3:7073"]);
        // The others' links lead to the first, which now answers nothing.
        regions.node("eu-s1").signal(Signal::STOP);
        let is_relinked = |log: String| {
            ["2", "3"].iter().any(|host| log.contains(&format!("eu at 10.77.1.{host}")))
        };
        eventually("ap fails over", || is_relinked(regions.node("ap-s1").log()));
        regions.node("eu-s1").stop(Signal::KILL);
        regions.at("eu").mayfly("node remove eu-s1").ok();
        addresses(regions, "ap", &["10.77.1.2:7073", "10.77.1.3:7073"]);

        regions.node(&third).stop(Signal::KILL);
        regions.node(&third).words = regions
            .node(&third)
            .words
            .replace("10.77.1.3:7073", "0.0.0.0:7074 --region-advertise 10.77.1.9:7074");
        regions.bring_up(&third);
        addresses(regions, "ap", &["10.77.1.2:7073", "10.77.1.9:7074"]);

        regions.at("eu").mayfly("scheduler backup backup").in_folder(regions.path("")).ok();
        regions.node(&second).stop(Signal::KILL);
        regions.await_seen("ap", "eu", "leaderless");
        regions.node(&third).stop(Signal::KILL);
        regions.await_seen("ap", "eu", "unreachable");

        restore(regions, "eu", "eu-s4", "127.77.1.4:7071");
        for from in ["us", "ap"] {
            addresses(regions, from, &["10.77.1.4:7073"]);
        }
        regions.await_linked(&all);
    });
}

#[test]
fn a_local_fleet_has_regions() {
    let fleet = Fleet::with_options("--regions a,b --workers 0");
    let listed = fleet.list("region");
    assert_eq!([column(&listed, "name"), column(&listed, "state")], [["a", "b"], ["ready"; 2]]);
    let env = fs::read_to_string(fleet.path("region-b/env")).unwrap();
    let url = env.lines().find_map(|line| line.strip_prefix("export MAYFLY_URL=")).unwrap();
    let b = User { urls: url.into(), ..fleet.admin() };
    row(&b.list("region list"), json!({"name": "b", "local": true, "home": false}));
}
