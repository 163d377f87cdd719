//! Mayfly's own Python client, and the examples. `python/check` installs the client.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use rustix::process::Signal;

use crate::harness::{Cluster, Lab, Site, clients_cache, column, tool};

const REPLICAS: [&str; 3] = ["s1", "s2", "s3"];

fn python() -> PathBuf {
    let program = clients_cache().join("python/bin/python");
    assert!(program.exists(), "{} is missing; run python/check", program.display());
    program
}

fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn example(lab: &Lab, site: &Site, name: &str) -> Command {
    let mut example = lab.client(python(), site);
    example.arg(in_checkout("examples").join(name));
    example
}

#[test]
fn run_and_map_work_on_real_vms() {
    Lab::for_clients(|lab, site| {
        let mut pytest = lab.client(python(), &site);
        pytest.current_dir(in_checkout("python")).args(["-m", "pytest", "-q", "tests/fleet"]);
        print!("{}", tool(&mut pytest));
    });
}

#[test]
fn a_map_gives_each_result_once_though_replicas_die_freeze_and_all_restart() {
    const TASKS: usize = 40;
    let mut cluster = Cluster::start(3, "");
    cluster.add_worker("w1", 3, "");
    for name in REPLICAS {
        // Each comes back where the client knows it.
        let node = cluster.node(name);
        let listen = format!("--listen {}", node.addresses().unwrap().0);
        node.words = node.words.replace("--listen 127.0.0.1:0", &listen);
    }
    // The client starts at the leader, and goes on to the next.
    let (leader, mut order) = (cluster.leader(), REPLICAS);
    order.sort_by_key(|&name| name != leader);
    let mut client = Command::new(python());
    client.arg(in_checkout("python/tests/fleet/outlast.py")).arg(TASKS.to_string());
    client.env("MAYFLY_URL", cluster.through(&order).urls).env("MAYFLY_API_KEY", &cluster.key);
    let mut client = client.stdout(Stdio::piped()).spawn().unwrap();

    let mut printed = Vec::new();
    for line in BufReader::new(client.stdout.take().unwrap()).lines() {
        printed.push(line.unwrap());
        match printed.len() {
            2 => cluster.node(order[0]).stop(Signal::KILL),
            6 => cluster.bring_up(order[0]),
            10 => cluster.node(order[1]).signal(Signal::STOP),
            // More than the client could have had in hand when its replica froze.
            16 => {
                order.iter().for_each(|name| cluster.node(name).stop(Signal::KILL));
                order.iter().for_each(|name| cluster.bring_up(name));
            }
            _ => {}
        }
    }
    assert!(client.wait().unwrap().success());
    assert_eq!(printed.pop().unwrap(), "single");
    let mut ids = Vec::from_iter(printed.iter().map(|id| id.parse::<usize>().unwrap()));
    ids.sort();
    assert_eq!(ids, Vec::from_iter(0..TASKS));
    assert_eq!(column(&cluster.list("batch status"), "done"), [TASKS.to_string()]);
}

#[test]
#[ignore = "needs the human-eval package"]
fn the_eval_example_passes_right_solutions_and_fails_wrong_ones() {
    Lab::for_clients(|lab, site| {
        let problems =
            env::var_os("MAYFLY_TEST_HUMAN_EVAL").expect("`ops/test --all` installs the problems");
        let eval = |options: &[&str]| {
            tool(example(lab, &site, "human_eval.py").arg(&problems).args(options))
        };
        let printed = eval(&["--limit", "5"]);
        assert!(printed.starts_with("right: 5 of 5 passed\n"), "{printed}");
        assert!(printed.contains("empty: HumanEval/0 failed: 'AssertionError'\n"), "{printed}");
        assert!(printed.ends_with("empty: 0 of 5 passed\n"), "{printed}");

        let samples = lab.internet.path("model.jsonl");
        let lines = r#"{"task_id": "HumanEval/2", "completion": "    return number % 1"}
            {"task_id": "HumanEval/2", "completion": "    raise SystemExit"}"#;
        fs::write(&samples, lines).unwrap();
        let printed = eval(&["--samples", samples.to_str().unwrap()]);
        assert!(printed.ends_with("model: 1 of 2 passed\n"), "{printed}");
    });
}

#[test]
fn the_agent_example_calls_an_api_with_a_token_that_it_never_sees() {
    const TOKEN: &str = "k7Qw2ZpX9vLm4Rt8";
    Lab::for_clients(|lab, site| {
        let mut agent = example(lab, &site, "agent_loop.py");
        let printed = tool(agent.arg(site.fill("https://api.DOMAIN/echo")).env("API_TOKEN", TOKEN));
        let headers = column(
            site.events("request").iter().map(|request| &request["headers"]),
            "authorization",
        );
        assert_eq!(headers, [format!("Bearer {TOKEN}")]);
        let answers = Vec::from_iter(printed.lines().filter(|line| line.starts_with("exit ")));
        let [echoed, searched, elsewhere] = answers[..] else { panic!("{printed}") };
        assert!(
            echoed.starts_with("exit 0: '<Bearer ****") && !printed.contains(TOKEN),
            "{printed}"
        );
        assert!(searched == "exit 1: ''" && elsewhere.starts_with("exit 6: "), "{printed}");
        assert!(lab.internet.heard("elsewhere.invalid").is_empty());
    });
}

#[test]
fn the_fork_example_keeps_the_best_copy_and_leaves_the_original_alone() {
    Lab::for_clients(|lab, site| {
        let before = lab.list("sandbox list").len();
        let printed = tool(&mut example(lab, &site, "best_of_n.py"));
        let [scores, best, original] = Vec::from_iter(printed.lines())[..] else {
            panic!("{printed}")
        };
        assert_eq!((scores, original), ("tests passed: 1 4 2", "the original holds: tests.py"));
        assert!(best.ends_with("]) / 2"), "{best}");
        assert!(lab.list("sandbox list").len() <= before);
    });
}
