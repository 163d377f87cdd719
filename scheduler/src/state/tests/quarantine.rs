//! Quarantines of VMs and of workers.

use mayfly_proto::public::{QuarantineRequest, SandboxState};
use mayfly_proto::types::Evidence;

use super::*;

fn quarantine_node(name: &str) -> Kind {
    Kind::QuarantineNode(QuarantineRequest { id: name.into(), reason: String::new() })
}

#[test]
fn a_quarantine_overrules_a_stop_and_a_drain_does_not_undo_it() {
    let mut fleet = Fleet::new(&[1]);
    fleet.submit("x", task("a", 1));
    fleet.place();
    fleet.apply(Op::Stop(Stop { id: "x".into(), reason: "killed".into() })).unwrap();
    fleet.apply(Op::Quarantine(Stop { id: "x".into(), reason: "odd".into() })).unwrap();
    fleet.administer(Kind::Evict("w1".into())).unwrap();
    let latest = fleet.state.records.singles["x"].latest.clone().unwrap();
    assert_eq!((latest.quarantine, latest.stop.as_deref()), (true, Some("quarantined: odd")));
    assert!(!fleet.orders.iter().any(|(_, order)| matches!(order, Order::Forget(_))));
}

#[test]
fn evidence_outlasts_its_batch_and_is_its_own_tasks_alone() {
    let mut fleet = Fleet::new(&[3]);
    fleet.add_batch(vec![spec(1)], &[0; 3]);
    fleet.place();
    let evidence = Some(Evidence { bytes: 1, digest: "d".into() });
    let ended = |id, evidence| Ended {
        attempt: attempt(id, 1),
        exit: Some(Exit::because(Outcome::Cancelled, "tripped")),
        outputs: Some(Outputs::default()),
        evidence,
        ..Ended::default()
    };
    fleet.hear(
        1,
        vec![ended("batch-0", None), ended("batch-1", evidence.clone()), ended("batch-2", None)],
    );
    let proofs = fleet.audit().into_iter().filter(|record| record.evidence.is_some());
    assert_eq!(
        Vec::from_iter(proofs.flat_map(|record| record.tasks).map(|task| task.index)),
        [Some(1)]
    );

    fleet.sweep_at(100);
    assert!(fleet.state.records.batches.is_empty());
    let kept = &fleet.state.records.evidence["batch-1"];
    assert_eq!(
        (kept.state(), &*kept.tenant, &*kept.worker),
        (SandboxState::Quarantined, "a", "w1")
    );
    assert_eq!(kept.evidence, evidence);
    fleet.apply(Op::DeleteEvidence("batch-1".into())).unwrap();
    assert!(fleet.state.records.evidence.is_empty());
}

#[test]
fn a_quarantined_worker_loses_its_work_and_can_not_come_back() {
    let mut fleet = Fleet::new(&[2, 1]);
    fleet.submit("box", sandbox(spec(1)));
    fleet.submit("busy", sandbox(spec(1)));
    fleet.submit("task", task("a", 1));
    assert_eq!(fleet.place(), "box@1 busy@2 task@1");
    (0..2).for_each(|_| drop(fleet.administer(quarantine_node("w1")).unwrap()));
    assert!(!fleet.is_live("box") && fleet.state.records.join_tokens.is_empty());

    let info = fleet.state.records.workers[&1].info.clone();
    fleet.apply(Op::Greet(Greet { worker: "w1".into(), info, ..Greet::default() })).unwrap();
    assert!(matches!(fleet.orders[..], [(1, Order::Dismiss)]));
    fleet.finish(2, "busy");
    assert_eq!(fleet.place(), "task@2");
    assert_eq!(fleet.state.node_views(Default::default())[1].state, "quarantined");

    fleet
        .apply(Op::AddJoinToken(JoinToken { expires_unix_ms: 1, ..JoinToken::default() }))
        .unwrap();
    let rejoin =
        JoinRequest { name: "other".into(), public_key: "w1".into(), ..JoinRequest::default() };
    for refusal in [fleet.apply(Op::Join(rejoin)), fleet.testify("w1", "box", 0, 1)] {
        assert!(refusal.unwrap_err().message().starts_with("w1 is quarantined"));
    }
    fleet.administer(Kind::RemoveNode("w1".into())).unwrap();
    assert!(fleet.state.worker_named("w1").is_none());
    let refusal = fleet.administer(quarantine_node("")).unwrap_err();
    assert!(refusal.message().contains("is a scheduler"), "{refusal}");
}
