//! A real eval, on real VMs, while machines die.

use std::fs::File;
use std::io::{BufRead, BufReader};

use flate2::read::GzDecoder;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Cluster, by_id, eventually, lines};

fn problems() -> Vec<Value> {
    let path =
        std::env::var_os("MAYFLY_TEST_HUMAN_EVAL").expect("`ops/test --all` installs the problems");
    let file = BufReader::new(GzDecoder::new(File::open(path).unwrap()));
    file.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
}

fn task(problem: &Value, is_solved: bool) -> Value {
    let [prompt, solution, test, entry] = ["prompt", "canonical_solution", "test", "entry_point"]
        .map(|key| problem[key].as_str().unwrap());
    let body = if is_solved { solution } else { "    pass\n" };
    let program = format!("{prompt}{body}\n{test}\ncheck({entry})\n");
    json!({"id": problem["task_id"], "command": ["python3", "main.py"], "files": {"main.py": program}})
}

#[test]
#[ignore = "slow, and needs the human-eval package"]
fn every_solution_passes_and_no_empty_body_does_though_a_leader_and_a_worker_die() {
    let (problems, mut cluster) = (problems(), Cluster::start(3, "--worker-grace 3s"));
    cluster.add_worker("w1", 2, "");
    cluster.add_worker("w2", 2, "");
    for (is_solved, victim, expected) in [(true, "w1", 164), (false, "w2", 0)] {
        let file = lines(problems.iter().map(|problem| task(problem, is_solved)));
        let mut run = cluster.mayfly("batch run --timeout 2m -").given(file).spawn();
        let leader = cluster.leader();
        for count in 1..=164 {
            eventually("another result comes", || run.stdout().lines().count() >= count);
            match count {
                40 => cluster.node(&leader).stop(Signal::KILL),
                80 => cluster.node(victim).stop(Signal::KILL),
                _ => {}
            }
        }
        let results = by_id(&run.finish().expect(0).text());
        let count =
            |holds: fn(&Value) -> bool| results.values().filter(|result| holds(result)).count();
        let (passed, retried) =
            (count(|one| one["exit_code"] == 0), count(|one| one["attempts"] != 1));
        println!("{passed} of {} passed, and {retried} were retried", results.len());
        assert_eq!((passed, count(|one| one["outcome"] == "exited")), (expected, 164));
        assert!(retried > 0, "the worker died with nothing to lose");
        cluster.bring_up(&leader);
        cluster.bring_up(victim);
        cluster.await_state(victim, "ready");
    }
}
