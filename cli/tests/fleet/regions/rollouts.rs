//! Rollouts across regions. A region with no worker is done at once, so a cut link is what holds one.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Regions, User, column, debian_kernels, eventually};

/// It has a kernel's header and nothing else, so it can be stored but boots nowhere.
fn add_hollow_kernel(regions: &Regions, version: &str) {
    let mut header = vec![0; 0x300];
    header[0x202..0x206].copy_from_slice(b"HdrS");
    header[0x20f] = 1;
    fs::write(regions.path("image"), [&header, version.as_bytes(), b" #1\0"].concat()).unwrap();
    let modules = regions.path(&format!("root/lib/modules/{version}"));
    fs::create_dir_all(&modules).unwrap();
    fs::write(modules.join("modules.builtin"), "").unwrap();
    regions
        .at("us")
        .mayfly("kernel add --image image --modules root")
        .in_folder(regions.path(""))
        .ok();
}

/// As `REGION STATE`, in order.
fn legs(rollout: &Value) -> Vec<String> {
    let [regions, states] =
        ["region", "state"].map(|field| column(rollout["regions"].as_array().unwrap(), field));
    regions.iter().zip(states).map(|(region, state)| format!("{region} {state}")).collect()
}

#[track_caller]
fn await_legs(user: &User, wanted: &[&str]) {
    eventually(&format!("the regions are {wanted:?}"), || legs(&user.rollout()) == wanted);
}

/// How many of the region's own rollouts have started.
fn starts(regions: &Regions, region: &str) -> usize {
    let events = regions.at(region).list("audit");
    let is_start = |event: &&Value| {
        event["action"] == "start-rollout" && event["id"].as_str().unwrap().starts_with('r')
    };
    events.iter().filter(is_start).count()
}

#[test]
fn a_rollout_takes_regions_in_order_through_a_partition_and_a_restart() {
    let all = ["us", "eu", "ap"];
    Regions::run(&all, |regions| {
        let [us, eu, ap] = all.map(|name| regions.at(name));
        let start = "rollout start --guest-kernel 6.12.1-a --soak 0s";
        ap.mayfly(start).refused("no package");
        add_hollow_kernel(regions, "6.12.1-a");
        ap.mayfly(&format!("{start} --region eu,mars")).refused("no region");
        let plan = ap.mayfly(&format!("{start} --dry-run --json")).finish().expect(0).json();
        assert_eq!(legs(&plan), ["us planned", "ap planned", "eu planned"]);

        regions.cut("us", "eu");
        regions.await_seen("us", "eu", "unreachable");
        ap.mayfly(&format!("{start} --region ap,eu,us")).ok();
        await_legs(&ap, &["ap done", "eu planned", "us planned"]);
        us.mayfly(start).refused("under way");
        regions.node("us-s1").stop(Signal::KILL);
        regions.bring_up("us-s1");
        eventually("it says what it waits for", || {
            us.rollout()["reason"].as_str().unwrap().contains("eu can't be reached")
        });
        assert_eq!(all.map(|name| starts(regions, name)), [0, 0, 1]);
        let mut watch = us.mayfly("rollout status --watch").spawn();
        regions.heal();
        watch.finish().expect(0).mentions("eu: done").mentions("done, with 3 of 3 regions done");
        assert_eq!(all.map(|name| starts(regions, name)), [1, 1, 1]);
        regions.await_linked(&all);
        let back = eu.mayfly("rollout rollback --watch --json").finish().expect(0).json();
        assert_eq!(legs(&back), ["ap rolled_back", "eu rolled_back", "us rolled_back"]);

        // A cancel reaches a region that was cut off, and the regions after it never start.
        regions.cut("us", "ap");
        regions.await_seen("us", "ap", "unreachable");
        us.mayfly(start).ok();
        eventually("it gets to ap", || {
            us.rollout()["reason"].as_str().unwrap().starts_with("at ap")
        });
        us.mayfly("rollout cancel").ok();
        regions.await_seen("ap", "us", "unreachable");
        ap.mayfly("rollout rollback").refused("pass --region ap");
        // Meanwhile a region can go ahead by itself.
        ap.mayfly(&format!("{start} --region ap --watch")).ok();
        regions.heal();
        await_legs(&us, &["us done", "ap cancelled", "eu planned"]);
        assert_eq!(all.map(|name| starts(regions, name)), [2, 1, 2]);
    });
}

#[test]
#[ignore = "slow: it copies a real kernel, and bakes its snapshots"]
fn a_region_that_rolls_back_stops_the_chain() {
    let [(old, _), (new, package)] = debian_kernels();
    Regions::run(&["us", "eu", "ap"], |regions| {
        regions.add_worker("eu", 1, "");
        let us = regions.at("us");
        us.mayfly("kernel add").args(package.to_str()).ok();
        let start =
            format!("rollout start --guest-kernel {new} --soak 0s --region us,eu,ap --check");
        let kernel_in_eu = |regions: &Regions| regions.at("eu").mayfly("run uname -r").word();
        for (check, ends, kernel) in [
            ("false", ["us done", "eu rolled_back", "ap planned"], &old),
            ("true", ["us done", "eu done", "ap done"], &new),
        ] {
            assert_eq!(starts(regions, "ap"), 0);
            us.mayfly(&format!("{start} {check}")).ok();
            eventually("eu starts", || legs(&us.rollout())[1] != "eu planned");
            await_legs(&us, &ends);
            eventually("it ends", || us.rollout()["ended"].is_string());
            assert_eq!(kernel_in_eu(regions), *kernel);
        }
    });
}
