//! A sandbox's life, and requests that are repeated.

use crate::harness::{Fleet, eventually, isolation};

fn is_listed(fleet: &Fleet, id: &str) -> bool {
    fleet.list("sandbox").iter().any(|listed| listed["id"] == id)
}

#[test]
fn files_and_background_processes_last_from_one_command_to_the_next() {
    let fleet = Fleet::shared();
    let sandbox = fleet.sandbox("");
    sandbox.exec("", "echo kept >note; sleep 600 & echo $! >pid; exit 7").finish().expect(7);
    assert_eq!(sandbox.exec("", "kill -0 $(<pid) && cat note").ok(), "kept\n");
}

#[test]
fn a_sandbox_is_listed_until_it_is_killed() {
    let fleet = Fleet::shared();
    let sandbox = fleet.sandbox("");
    let listed =
        fleet.list("sandbox").into_iter().find(|listed| listed["id"] == sandbox.id).unwrap();
    assert_eq!((&listed["state"], &listed["isolation"]), (&"running".into(), &isolation().into()));
    assert!(fleet.mayfly("sandbox list").ok().contains(&sandbox.id));

    assert_eq!(sandbox.kill().ok(), "");
    assert!(!is_listed(&fleet, &sandbox.id));
    sandbox.kill().ok();
    assert_eq!(sandbox.exec("", "echo ran").finish().expect(125).text(), "");
}

#[test]
fn one_wrong_id_does_not_spare_the_others() {
    let fleet = Fleet::shared();
    let sandbox = fleet.sandbox("");
    fleet
        .mayfly(&format!("sandbox kill nonesuch {}", sandbox.id))
        .finish()
        .expect(1)
        .says("nonesuch");
    assert!(!is_listed(&fleet, &sandbox.id));
}

#[test]
fn a_sandbox_ends_with_its_lifetime() {
    let fleet = Fleet::shared();
    let sandbox = fleet.sandbox("--lifetime 10s");
    eventually("the sandbox has ended", || !is_listed(&fleet, &sandbox.id));
}

#[test]
fn a_repeated_key_makes_one_sandbox_and_runs_one_command() {
    let fleet = Fleet::shared();
    let [sandbox, again] = [(); 2].map(|()| fleet.sandbox("--idempotency-key one-sandbox"));
    assert_eq!(sandbox.id, again.id);
    let append = || sandbox.exec("--idempotency-key Once!", "echo ran >>log");
    append().ok();
    append().finish();
    assert_eq!(sandbox.exec("", "cat log").ok(), "ran\n");
}

#[test]
fn a_repeated_key_makes_one_task() {
    let fleet = Fleet::shared();
    let task =
        || fleet.run("--json --idempotency-key one-task", "exit 4").finish().expect(4).json();
    assert_eq!(task()["id"], task()["id"]);
}
