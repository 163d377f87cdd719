//! What the audit log records, and for how long.

use mayfly_proto::fleet::Testimony;
use mayfly_proto::types::Sighting;

use super::*;
use crate::format::Testify;

impl Fleet {
    pub(super) fn testify(&mut self, worker: &str, id: &str, start: u64, end: u64) -> Reply {
        let sighting = |number: u64| Sighting { target: number.to_string(), ..Sighting::default() };
        let sightings = (start..end).map(sighting).collect();
        let testimony = Some(Testimony { attempt: attempt(id, 1), start, end, sightings });
        self.apply(Op::Testify(Testify { worker: worker.into(), testimony }))
    }
}

#[test]
fn a_batchs_tasks_share_records_and_each_is_accounted_for() {
    let mut fleet = Fleet::new(&[3]);
    let before = fleet.audit().len();
    fleet.add_batch(vec![Spec { agent: "model".into(), ..spec(1) }], &[0; 5]);
    fleet.place();
    let exited = |id| Ended {
        attempt: attempt(id, 1),
        exit: Some(Exit::with_code(0)),
        outputs: Some(Outputs::default()),
        ..Ended::default()
    };
    fleet.hear(1, vec![exited("batch-2"), exited("batch-0")]);
    fleet.apply(Op::CancelBatch(Stop { id: "batch".into(), reason: "enough".into() })).unwrap();

    let records = &fleet.audit()[before..];
    let said = records.iter().map(|record| {
        let tasks = record.tasks.iter().filter_map(|task| Some((task.index?, task.attempt)));
        format!(
            "{} {} {} {:?}",
            record.kind_name(),
            record.worker,
            record.detail,
            Vec::from_iter(tasks)
        )
    });
    let expected = [
        "queued   []",
        "started w1  [(0, 1), (1, 1), (2, 1)]",
        "ended w1  [(2, 1), (0, 1)]",
        "admin  enough []",
        "ended  enough [(3, 0), (4, 0)]",
    ];
    assert_eq!(Vec::from_iter(said), expected);
    assert_eq!(records[0].tasks.len(), 5);
    assert!(records.iter().all(|record| (&*record.tenant, &*record.id) == ("a", "batch")));
    assert!(records[..3].iter().all(|record| record.spec.as_ref().unwrap().agent == "model"));
}

#[test]
fn testimony_counts_once_and_a_stranger_writes_into_no_tenants_log() {
    let mut fleet = Fleet::new(&[1, 1]);
    fleet.submit("x", task("a", 1));
    fleet.place();
    let calls = [("w1", 0, 2), ("w1", 0, 2), ("w1", 3, 4), ("w2", 7, 8), ("w1", 2, 3)];
    let answers = calls.map(|(worker, start, end)| fleet.testify(worker, "x", start, end).unwrap());
    assert_eq!(answers, ["2", "2", "2", "8", "3"]);
    let seen = fleet.audit().into_iter().filter_map(|record| {
        Some(format!("{} {} {}", record.sighting?.target, record.worker, record.tenant))
    });
    assert_eq!(Vec::from_iter(seen), ["0 w1 a", "1 w1 a", "7 w2 ", "2 w1 a"]);
}

#[test]
fn a_refusal_is_recorded_and_a_join_tokens_digest_is_not() {
    let mut fleet = Fleet::new(&[]);
    let token = JoinToken { digest: "hush".into(), expires_unix_ms: 1, ..JoinToken::default() };
    fleet.apply(Op::AddJoinToken(token)).unwrap();
    fleet
        .apply(Op::Join(JoinRequest {
            secret: "hush".into(),
            name: "w".into(),
            ..JoinRequest::default()
        }))
        .unwrap();
    fleet.administer(Kind::Evict("absent".into())).unwrap_err();
    let records = fleet.audit();
    let [.., join, evict] = &records[..] else { panic!("{records:?}") };
    assert_eq!((&*join.action, &*join.worker, &*join.refusal), ("join", "w", ""));
    assert_eq!((&*evict.action, &*evict.refusal), ("evict", "there is no worker \"absent\""));
    assert!(!format!("{records:?}").contains("hush"));
}

#[test]
fn the_chain_goes_on_after_its_start_has_expired() {
    let mut fleet = Fleet::new(&[]);
    fleet.sweep_at(5);
    fleet.set_tenant("later", 1, Quota::default());
    fleet.sweep_at(9);
    assert_eq!(Vec::from_iter(fleet.audit().into_iter().map(|record| record.tenant)), ["later"]);
    fleet.sweep_at(14);
    assert!(fleet.state.records.files.is_empty());
    let head = fleet.state.audit_head();
    fleet.set_tenant("last", 1, Quota::default());
    assert_eq!((fleet.state.audit_tail(), fleet.audit().len()), (head, 1));
}

#[test]
fn a_large_entry_is_split_into_blocks() {
    let mut fleet = Fleet::new(&[1]);
    let (before, blocks) = (fleet.audit().len(), fleet.state.audit_head().number);
    fleet.testify("w1", "x", 0, 30_000).unwrap();
    assert_eq!(
        (fleet.audit().len() - before, fleet.state.audit_head().number - blocks),
        (30_000, 2)
    );
}
