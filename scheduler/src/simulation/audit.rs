//! The audit log's promises.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use mayfly_proto::public::audit_record::Kind;
use mayfly_proto::public::{AuditBlock, AuditLink, AuditRecord};
use mayfly_proto::types::Outcome;
use prost::Message;

use super::witness::SIGHTINGS;
use crate::state::State;

pub fn follow_chain(state: &State, blocks: impl Iterator<Item = Bytes>) -> Vec<AuditRecord> {
    let (mut link, mut records) = (AuditLink::default(), Vec::new());
    for block in blocks {
        link.follow(&block).unwrap();
        records.extend(AuditBlock::decode(block).unwrap().records);
    }
    link.must_be(&state.audit_head()).unwrap();
    records
}

/// The milestone that a record shows, if any.
pub fn turn_of_rollout(record: &AuditRecord) -> Option<&'static str> {
    Some(match record.action.as_str() {
        "evict" if !record.id.is_empty() => "a rollout evicts",
        "rollout-halted" => "a rollout halts",
        "rollout-rolled-back" => "a rollback",
        "rollout-rolling-back" if record.detail.contains("attempts") => "a gate shut by crashes",
        "rollout-rolling-back" if record.detail.contains("revoked") => "a revoked target",
        "upgrade-worker" if record.id.is_empty() => "an upgrade outside a rollout",
        _ => return None,
    })
}

/// Every run has its start, its sightings once each and in order, and then its end.
pub fn check_complete(
    records: &[AuditRecord],
    (acknowledged, doubtful): (&BTreeSet<String>, &BTreeSet<String>),
    runs: &BTreeMap<String, u32>,
) {
    // By attempt, how many sightings it has had.
    let mut running = BTreeMap::new();
    let (mut starts, mut ended) = (BTreeMap::<_, u32>::new(), BTreeSet::new());
    for record in records.iter().filter(|record| !record.tenant.is_empty()) {
        for task in &record.tasks {
            let id = task.id_in(&record.id);
            let attempt = (id.clone(), task.attempt);
            match record.kind() {
                Kind::Started => {
                    *starts.entry(id).or_default() += 1;
                    assert_eq!(running.insert(attempt, 0), None, "an attempt starts twice");
                }
                Kind::Sighting => {
                    let seen =
                        running.get_mut(&attempt).expect("a sighting is outside its attempt");
                    assert_eq!(
                        record.sighting.as_ref().unwrap().bytes_out,
                        *seen,
                        "{id} is out of order"
                    );
                    *seen += 1;
                }
                Kind::Ended => {
                    let seen = running.remove(&attempt);
                    assert_eq!(seen.is_some(), task.attempt != 0, "{id} ends without a start");
                    if task.outcome() == Outcome::Exited && id.contains("online") {
                        assert_eq!(seen, Some(SIGHTINGS), "{id} lacks sightings");
                    }
                    ended.insert(id.replace('-', "/"));
                }
                Kind::Queued | Kind::Policy | Kind::Admin => {}
            }
        }
    }
    assert!(running.is_empty(), "these never end: {running:?}");
    ended.retain(|id| !doubtful.contains(id));
    assert_eq!(ended, *acknowledged, "the ends are not those of the acknowledged tasks");
    assert!(runs.iter().all(|(id, count)| starts.get(id) >= Some(count)), "a run has no record");
}
