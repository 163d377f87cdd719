//! Egress where it takes several nodes, or a worker with settings of its own.

use std::collections::BTreeSet;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Cluster, ROUTER, WORKER, as_root, column, eventually, row};

#[test]
fn another_node_is_closed_at_its_public_address_until_it_is_granted() {
    as_root(|| {
        let (internet, mut cluster) = Cluster::online(1, "");
        let [node, open] = [(); 2].map(|()| internet.site());
        cluster.add_worker("w1", 1, &internet.options());
        let sandbox = cluster.sandbox("--allow 0.0.0.0/0");
        cluster.add_worker(
            "w2",
            1,
            &node.fill(&format!("--advertise IP:7072 {}", internet.options())),
        );
        cluster.mayfly("node cordon w2").ok();
        // It joined after the VM started, so the news has to travel.
        let script = node.fill("! (: <>/dev/tcp/IP/8) 2>/dev/null");
        sandbox.wait_until(&script);
        sandbox.call("exec", "").check(&node.fill(&format!(
            "tcp {} 7 => echoed
            tcp IP 7 => ECONNREFUSED
            lookup www.DOMAIN => NXDOMAIN",
            open.ip
        )));
        sandbox.kill().ok();

        cluster.set_ceiling("default", "203.0.113.0/24");
        cluster.mayfly("run --allow 203.0.113.0/24").check(&node.fill("tcp IP 7 => ECONNREFUSED"));
        assert!(!column(&node.events("connection"), "port").contains(&"7".into()));
        cluster.set_ceiling("default", &node.ip);
        cluster.mayfly(&node.fill("run --allow IP")).check(&node.fill("tcp IP 7 => echoed"));
    });
}

#[test]
fn a_worker_with_an_upstream_proxy_sends_all_through_it_and_still_judges() {
    as_root(|| {
        let (internet, mut cluster) = Cluster::online(1, "");
        let proxy =
            format!("{} --upstream-proxy http://fleet:sesame@{ROUTER}:3128", internet.options());
        for (name, option, target) in [("w1", "", "IP"), ("w2", "--proxy-resolves", "api.DOMAIN")] {
            let site = internet.site();
            cluster.add_worker(name, 1, &format!("{proxy} {option} --label on={name}"));
            cluster.set_secret(&site.fill("token --host api.DOMAIN"), "through-a-proxy");
            let options = format!("run --label on={name} --allow api.DOMAIN,IP:7 --secret token");
            cluster.mayfly(&site.fill(&options)).check(&site.fill(
                "tcp IP 8 => ECONNREFUSED
                tcp IP 7 => echoed
                banner api.DOMAIN 25 => 220 hello
                https api.DOMAIN api.DOMAIN => 200
                http api.DOMAIN other.DOMAIN => 403
                lookup other.DOMAIN => NXDOMAIN
                tcp PRIVATE 7 => ECONNREFUSED",
            ));
            row(&site.events("tunnel"), json!({"to": site.fill(target), "port": 443}));
            assert!(!column(&site.events("connection"), "source").contains(&WORKER.into()));
            assert_eq!(
                site.events("request")[0]["headers"]["authorization"],
                "Bearer through-a-proxy"
            );
            assert_eq!(site.events("lookup").is_empty(), option == "--proxy-resolves");
            assert!(!cluster.node(name).log().contains("sesame"));
        }
    });
}

#[test]
fn a_lost_workers_task_with_egress_is_retried_only_if_it_is_repeatable() {
    as_root(|| {
        let (internet, mut cluster) = Cluster::online(1, "--worker-grace 3s");
        cluster.add_worker("w1", 2, &internet.options());
        let sites = [(); 2].map(|()| internet.site());
        let [mut once, mut again] =
            [(&sites[0], ""), (&sites[1], "--repeatable")].map(|(site, option)| {
                let run = cluster.mayfly(&site.fill(&format!("run --json --allow IP {option}")));
                run.script(&site.fill("exec 3<>/dev/tcp/IP/7; read -u 3")).spawn()
            });
        let visits = || sites.each_ref().map(|site| site.events("connection").len());
        eventually("both have been outside", || visits() == [1, 1]);
        cluster.node("w1").stop(Signal::KILL);
        cluster.add_worker("w2", 2, &internet.options());

        let result = once.finish().expect(125).json();
        assert_eq!(json!([result["outcome"], result["attempts"]]), json!(["infra_error", 1]));
        eventually("the other runs again", || visits() == [1, 2]);
        again.signal(Signal::INT);
        again.finish().expect(130);
    });
}

#[test]
fn a_quarantined_node_is_shut_out_and_what_it_held_is_reported() {
    as_root(|| {
        let (internet, mut cluster) = Cluster::online(1, "");
        let site = internet.site();
        cluster.add_worker("w1", 2, &internet.options());
        let [lab, _idle] = ["lab", "idle"].map(|name| cluster.tenant(name, ""));
        cluster.set_ceiling("lab", "0.0.0.0/0");
        for name in ["used", "unused"] {
            lab.set_secret(&site.fill(&format!("{name} --host api.DOMAIN")), "an-exposed-value");
        }
        let run = lab.mayfly(&site.fill("run --allow api.DOMAIN --secret used"));
        let past = run.check(&site.fill("https api.DOMAIN api.DOMAIN => 200"))["id"].take();
        let live = cluster.sandbox(&site.fill("--allow IP"));
        let mut probe = live.call("exec", "").probe();
        probe.check(&site.fill("hold IP 7 => echoed"));
        cluster.add_worker("w2", 1, &format!("{} --label safe=yes", internet.options()));
        cluster.mayfly("run --label safe=yes true").ok();

        lab.mayfly("node quarantine w1 --reason mine").refused("the `admin` scope");
        let report =
            cluster.mayfly("node quarantine w1 --reason escape --json").finish().expect(0).json();
        let sorted = |list: &Value| {
            BTreeSet::from_iter(list.as_array().unwrap().iter().map(ToString::to_string))
        };
        assert_eq!(sorted(&report["tasks"]), sorted(&json!([past, live.id])));
        assert_eq!(sorted(&report["tenants"]), sorted(&json!(["default", "lab"])));
        assert_eq!(json!([report["node"], report["secrets"]]), json!(["w1", ["lab/used"]]));

        cluster.node("w1").fails_with("quarantined");
        eventually("its connection is cut", || {
            site.events("end").iter().any(|end| end["port"] == 7)
        });
        assert!(cluster.path(&format!("w1/evidence/default/{}.tar", live.id)).exists());
        assert_eq!(cluster.listed("w1")["state"], "quarantined");
        cluster.node("w1").start();
        cluster.node("w1").fails_with("quarantined");
        assert_eq!(cluster.mayfly("run --json true").finish().expect(0).json()["worker"], "w2");
        assert!(cluster.mayfly("audit --kind admin --json").ok().contains("escape"));
    });
}
