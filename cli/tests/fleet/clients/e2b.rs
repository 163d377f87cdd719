//! E2B's own SDKs, unchanged. The tests themselves are in `sdk/` and `js/`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::{Cluster, Lab, Node, Site, installed, node_for, tool};

const INTERPRETER_TESTS: &str = "test_interpreter.py";

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fleet/clients").join(name)
}

/// It fails if the markers select nothing.
fn pytest(lab: &Lab, site: &Site, version: &str, markers: &str) -> Command {
    let mut pytest = lab.client(installed(&format!("{version}/bin/pytest")), site);
    pytest.current_dir(folder("sdk")).args(["-m", markers, "--ignore", INTERPRETER_TESTS]);
    pytest
}

fn node(lab: &Lab, site: &Site) -> Option<Command> {
    let mut node = lab.client(node_for("the JS SDK")?, site);
    node.env("MAYFLY_TEST_JS", installed("js")).arg(folder("js/sdk.test.mjs"));
    Some(node)
}

fn run(mut suite: Command) {
    print!("{}", tool(&mut suite));
}

#[test]
fn the_newest_python_sdk_works_on_one_plain_port() {
    Lab::for_clients(|lab, site| run(pytest(lab, &site, "newest", "not slow")));
}

#[test]
#[ignore = "slow"]
fn the_newest_python_sdk_passes_the_slow_tests() {
    Lab::for_clients(|lab, site| run(pytest(lab, &site, "newest", "slow")));
}

#[test]
fn the_oldest_python_sdk_works_on_one_plain_port() {
    Lab::for_clients(|lab, site| run(pytest(lab, &site, "oldest", "oldest")));
}

#[test]
fn the_js_sdk_works_on_one_plain_port() {
    Lab::for_clients(|lab, site| node(lab, &site).into_iter().for_each(run));
}

#[test]
fn all_three_work_under_a_wildcard_domain_with_tls() {
    Lab::for_clients(|lab, site| {
        let domain = format!("loopback.{}", site.domain);
        let cluster = Cluster::with_slots(8);
        cluster.grant("default", "root");
        let (certificate, key) = lab.internet.certify(&format!("*.{domain}"));
        let words = format!(
            "scheduler --listen 127.0.0.1:443 --fleet-listen 127.0.0.1:0 --domain {domain} \
            --tls-cert {} --tls-key {} {}",
            certificate.display(),
            key.display(),
            cluster.join("scheduler"),
        );
        let mut gateway = Node::new("tls", cluster.path("tls"), words);
        gateway.start();
        assert!(gateway.comes_up(), "{}", gateway.log());
        cluster.await_state("tls", "follower");

        let authority = lab.internet.path("ca.pem");
        let python = [("newest", "tls"), ("oldest", "tls and oldest")]
            .map(|(version, markers)| pytest(lab, &site, version, markers));
        for mut suite in python.into_iter().chain(node(lab, &site)) {
            for name in ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"] {
                suite.env_remove(name);
            }
            suite.env("E2B_DOMAIN", &domain);
            suite.env("E2B_API_KEY", format!("e2b_{}", hex::encode(&cluster.key)));
            suite
                .env("MAYFLY_URL", &cluster.through(&["s1"]).urls)
                .env("MAYFLY_API_KEY", &cluster.key);
            suite.env("SSL_CERT_FILE", &authority).env("NODE_EXTRA_CA_CERTS", &authority);
            run(suite);
        }
    });
}

#[test]
#[ignore = "slow"]
fn the_code_interpreter_builds_offline_and_runs_code() {
    Lab::for_clients(|lab, site| {
        let mut build = lab.client("mayfly", &site);
        build.args(["e2b", "interpreter", "--wheels"]).arg(installed("wheels"));
        assert_eq!(tool(&mut build), "code-interpreter-v1\n");
        let mut tests = lab.client(installed("newest/bin/pytest"), &site);
        tests.current_dir(folder("sdk")).arg(INTERPRETER_TESTS);
        run(tests);
        if let Some(mut tests) = node(lab, &site) {
            tests.env("MAYFLY_TEST_INTERPRETER", "1");
            run(tests);
        }
    });
}

/// `ops/test` runs it on Firecracker too, in a machine that is given only the SDK's packages.
#[test]
fn either_driver_serves_the_python_sdk() {
    Lab::shared(|lab, site| {
        let given = env::var_os("MAYFLY_TEST_SDK").map(PathBuf::from);
        let mut python = lab.client("/usr/bin/python3", &site);
        python.env("PYTHONPATH", given.unwrap_or_else(|| installed("newest/packages")));
        assert_eq!(tool(python.arg(folder("sdk/round_trip.py"))), "HELLO\n");
    });
}
