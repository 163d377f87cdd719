//! What an operator's collector, Prometheus and load balancer see of a fleet.

mod collector;
mod health;
mod prometheus;
mod traces;

use std::process::Command;

use crate::harness::{Cluster, tool};

const LISTEN: &str = "--metrics-listen 127.0.0.1:0";

/// `HOST:PORT`, from its log in either format.
fn metrics_address(cluster: &mut Cluster, node: &str) -> String {
    let log = cluster.node(node).log();
    let rest = log.split_once("serving metrics on ").expect("it is logged").1;
    rest.split(['\n', '"']).next().unwrap().into()
}

/// The status and the body.
fn fetch(url: &str, options: &[&str]) -> (u16, String) {
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--show-error", "--noproxy", "*", "--write-out", "%{http_code}"]);
    let text = tool(curl.args(options).arg(url));
    let (body, status) = text.split_at(text.len() - 3);
    (status.parse().unwrap(), body.into())
}

fn get(cluster: &mut Cluster, node: &str, path: &str) -> (u16, String) {
    fetch(&format!("http://{}{path}", metrics_address(cluster, node)), &[])
}

/// The values of the series that start like this, on all of these nodes.
fn samples(cluster: &mut Cluster, nodes: &[&str], start: &str) -> Vec<f64> {
    let text: String = nodes.iter().map(|node| get(cluster, node, "/metrics").1).collect();
    let lines = text.lines().filter(|line| line.starts_with(start));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
}

fn total(cluster: &mut Cluster, nodes: &[&str], start: &str) -> f64 {
    samples(cluster, nodes, start).iter().sum()
}
