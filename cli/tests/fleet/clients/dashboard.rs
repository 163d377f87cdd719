//! The dashboard in a real browser. The tests themselves are in `js/dashboard.test.mjs`.

use std::process::Command;

use mayfly_worker::host::find_program;

use crate::harness::{
    Fleet, as_root, debian_kernels, enter_loopback, installed, node_for, path_with_binary, tool,
};

#[test]
#[ignore = "needs Chromium"]
fn every_view_works_in_chromium() {
    let Some(node) = node_for("the dashboard") else { return };
    as_root(|| {
        let [_, (_, kernel)] = debian_kernels();
        let chromium =
            find_program("chromium").expect("chromium is not on PATH; run ops/setup --all");
        enter_loopback();
        let fleet = Fleet::with_options("--regions eu,us --pool 0");
        let mut suite = Command::new(&node);
        suite
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fleet/clients/js/dashboard.test.mjs"));
        suite.env("MAYFLY_URL", fleet.url()).env("MAYFLY_API_KEY", fleet.admin().key);
        suite.env("MAYFLY_TEST_JS", installed("js")).env("MAYFLY_TEST_CHROMIUM", chromium);
        print!("{}", tool(suite.env("MAYFLY_TEST_KERNEL", kernel).env("PATH", path_with_binary())));
    });
}
