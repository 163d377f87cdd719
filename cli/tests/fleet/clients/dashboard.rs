//! The dashboard in a real browser. The tests themselves are in `js/dashboard.test.mjs`.

use std::process::Command;
use std::{env, iter};

use crate::harness::{
    Fleet, as_root, binary, clients_cache, debian_kernels, enter_loopback, installed, skip, tool,
};

#[test]
#[ignore = "needs Chromium"]
fn every_view_works_in_chromium() {
    let node = clients_cache().join("node/bin/node");
    if !node.exists() {
        return skip("the dashboard: `ops/setup --all` needs micromamba to install Node");
    }
    as_root(|| {
        let [_, (_, kernel)] = debian_kernels();
        let others = Vec::from_iter(env::split_paths(&env::var_os("PATH").unwrap()));
        let chromium = others.iter().map(|folder| folder.join("chromium")).find(|one| one.exists());
        let chromium = chromium.expect("chromium is not on PATH; run ops/setup --all");
        enter_loopback();
        let fleet = Fleet::with_options("--regions eu,us --pool 0");
        let path = env::join_paths(iter::once(binary().with_file_name("")).chain(others)).unwrap();
        let mut suite = Command::new(&node);
        suite
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fleet/clients/js/dashboard.test.mjs"));
        suite.env("MAYFLY_URL", fleet.url()).env("MAYFLY_API_KEY", fleet.admin().key);
        suite.env("MAYFLY_TEST_JS", installed("js")).env("MAYFLY_TEST_CHROMIUM", chromium);
        print!("{}", tool(suite.env("MAYFLY_TEST_KERNEL", kernel).env("PATH", path)));
    });
}
