//! The files in ops/monitoring, under a real Prometheus that scrapes a real fleet.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use serde_json::Value;

use super::{LISTEN, fetch, get, metrics_address};
use crate::harness::{Cluster, column, eventually, tool};

const FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../ops/monitoring");

fn program(name: &str) -> PathBuf {
    mayfly_worker::host::find_program(name).expect("run ops/setup --all")
}

fn shipped(file: &str) -> String {
    fs::read_to_string(Path::new(FILES).join(file)).unwrap()
}

struct Prometheus {
    process: Child,
    url: String,
}

impl Prometheus {
    /// With the shipped configuration, but for its targets and its pace.
    fn start(cluster: &mut Cluster) -> Self {
        let mut config = shipped("prometheus.yml").replace("15s", "1s");
        for (example, node) in [
            ("10.0.0.1:7074", "s1"),
            ("10.0.0.2:7074", "s2"),
            ("10.0.0.3:7074", "s3"),
            ("10.0.1.1:7075", "w1"),
        ] {
            config = config.replace(example, &metrics_address(cluster, node));
        }
        assert!(!config.contains("10.0."), "a target is not one of this test's: {config}");
        fs::write(cluster.path("prometheus.yml"), config).unwrap();
        fs::write(cluster.path("alerts.yml"), shipped("alerts.yml")).unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let log = cluster.path("prometheus.log");
        let process = Command::new("setpriv")
            .args(["--pdeathsig", "KILL"])
            .arg(program("prometheus"))
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"])
            .arg(format!("--web.listen-address={address}"))
            .current_dir(cluster.path(""))
            .stdin(Stdio::null())
            .stderr(File::create(&log).unwrap())
            .spawn();
        let prometheus = Self { process: process.unwrap(), url: format!("http://{address}") };
        eventually("Prometheus serves", || fs::read_to_string(&log).unwrap().contains("is ready"));
        prometheus
    }

    #[track_caller]
    fn ask(&self, path: &str, options: &[&str]) -> Value {
        let (status, body) = fetch(&format!("{}/api/v1/{path}", self.url), options);
        assert_eq!(status, 200, "{options:?}: {body}");
        serde_json::from_str::<Value>(&body).unwrap()["data"].take()
    }

    #[track_caller]
    fn query(&self, query: &str) -> Vec<Value> {
        let mut data = self.ask("query", &["--data-urlencode", &format!("query={query}")]);
        serde_json::from_value(data["result"].take()).unwrap()
    }

    fn is(&self, query: &str, value: &str) -> bool {
        self.query(query).first().is_some_and(|series| series["value"][1] == value)
    }

    fn firing(&self) -> Vec<String> {
        let alerts = self.query(r#"ALERTS{alertstate="firing"}"#);
        column(alerts.iter().map(|alert| &alert["metric"]), "alertname")
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        drop(self.process.kill().and_then(|()| self.process.wait()));
    }
}

fn each<'a>(values: &'a Value, field: &'a str) -> impl Iterator<Item = &'a Value> {
    values.as_array().into_iter().flatten().flat_map(move |one| one[field].as_array()).flatten()
}

fn metrics_in(text: &str) -> BTreeSet<&str> {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    words.filter(|word| word.starts_with("mayfly_")).collect()
}

#[test]
#[ignore = "it needs Prometheus, which ops/test --all installs"]
fn the_rules_and_the_dashboard_fit_a_real_fleet() {
    for words in [["check", "config", "prometheus.yml"], ["test", "rules", "alerts.test.yml"]] {
        tool(Command::new(program("promtool")).args(words).current_dir(FILES));
    }
    let mut cluster = Cluster::start(3, &format!("{LISTEN} --worker-grace 5s"));
    cluster.add_worker("w1", 1, LISTEN);
    let prometheus = Prometheus::start(&mut cluster);
    cluster.mayfly("run").script("true").ok();
    eventually("all four are scraped", || prometheus.is("sum(mayfly_ready)", "4"));
    eventually("the task is counted once", || prometheus.is("sum(mayfly_tasks_total)", "1"));

    let mut scraped = String::new();
    for node in ["s1", "s2", "s3", "w1"] {
        let (text, file) = (get(&mut cluster, node, "/metrics").1, cluster.path("scraped"));
        fs::write(&file, &text).unwrap();
        let mut promtool = Command::new(program("promtool"));
        tool(promtool.args(["check", "metrics"]).stdin(File::open(file).unwrap()));
        scraped += &text;
    }
    let (known, manual) = (metrics_in(&scraped), shipped("../../docs/monitoring.md"));
    let declared = String::from_iter(scraped.lines().filter(|line| line.starts_with("# TYPE")));
    assert_eq!(metrics_in(&declared).difference(&metrics_in(&manual)).next(), None);
    assert_eq!(metrics_in(&manual).difference(&known).next(), None);

    let rules = prometheus.ask("rules", &[]);
    for alert in column(each(&rules["groups"], "rules"), "name") {
        assert!(shipped("alerts.test.yml").contains(&alert), "{alert} has no test");
    }
    let dashboard: Value = serde_json::from_str(&shipped("grafana.json")).unwrap();
    let panels = column(each(&dashboard["panels"], "targets"), "expr");
    let rules = column(each(&rules["groups"], "rules"), "query");
    assert!(panels.len() > 20 && rules.len() > 10);
    for query in rules.iter().chain(&panels) {
        assert_eq!(metrics_in(query).difference(&known).next(), None, "{query}");
    }
    // With data, since a label that is misspelt would still parse. There has been no rollout.
    for panel in panels {
        let query = panel.replace("$region", "home").replace("$__rate_interval", "1m");
        eventually(&query, || !prometheus.query(&query).is_empty() || query.contains("rollout"));
    }

    assert!(!prometheus.firing().contains(&"MayflyWorkerLost".into()));
    cluster.node("w1").stop(Signal::KILL);
    eventually("the alert fires", || prometheus.firing().contains(&"MayflyWorkerLost".into()));
}
