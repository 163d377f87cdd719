//! A quick way through the audit log, most of which concerns other tasks than the one that is sought.

use bytes::Bytes;
use mayfly_proto::id::batch_of_task;
use mayfly_proto::public::AuditTask;
use memchr::memmem;
use prost::Message;

/// Whether an encoded block may have a record of this id. Decoding it costs many times as much.
pub(super) fn may_name(id: &str) -> impl Fn(&Bytes) -> bool + use<> {
    let needles = match batch_of_task(id) {
        Some((batch, index)) => {
            let task = AuditTask { index: Some(index), ..AuditTask::default() };
            vec![task.encode_to_vec(), batch.as_bytes().into()]
        }
        None => vec![id.into()],
    };
    let finders = Vec::from_iter(needles.iter().map(|one| memmem::Finder::new(one).into_owned()));
    move |block| finders.iter().all(|finder| finder.find(block).is_some())
}

#[cfg(test)]
mod tests {
    use mayfly_proto::public::{AuditBlock, AuditRecord};

    use super::*;

    #[test]
    fn a_block_is_passed_over_only_if_it_lacks_the_id() {
        let task = |index| AuditTask { index: Some(index), attempt: 1, ..AuditTask::default() };
        let record = AuditRecord {
            id: "b1-eu".into(),
            tasks: vec![task(0), task(70_000)],
            ..Default::default()
        };
        let block =
            AuditBlock { records: vec![record], ..AuditBlock::default() }.encode_to_vec().into();
        for id in ["", "b1-eu", "b1-0-eu", "b1-70000-eu"] {
            assert!(may_name(id)(&block), "{id}");
        }
        for id in ["s1", "b2-0-eu", "b1-70001-eu"] {
            assert!(!may_name(id)(&block), "{id}");
        }
    }
}
