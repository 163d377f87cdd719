//! Reading the audit log, whole, in part and altered.

use std::fs;

use super::*;
use crate::format::Note;
use crate::frame;

/// Large enough that twelve take several reads.
const NOTE_BYTES: usize = 300_000;

/// Twelve blocks in two segments, whose records' tenants count from 0.
async fn with_notes() -> Node {
    let node = Node::start("first", None).await;
    for number in 0..12 {
        let note =
            Note { action: "x".repeat(NOTE_BYTES), tenant: number.to_string(), ..Note::default() };
        node.scheduler.propose("", Op::Note(note)).await.unwrap();
        if number == 7 {
            tokio::time::sleep(Duration::from_millis(10)).await;
            node.scheduler.shared_state().write().records.audit[0].closed = true;
        }
    }
    assert_eq!(node.scheduler.state().records.audit.len(), 2);
    node
}

fn numbers(records: Vec<AuditRecord>) -> Vec<u64> {
    records.iter().map(|record| record.tenant.parse().unwrap()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_can_go_on_from_any_page_and_an_export_from_any_block() {
    let node = with_notes().await;
    let pages: Vec<_> =
        node.scheduler.read_audit(AuditQuery::default()).try_collect().await.unwrap();
    assert!(pages.len() > 4 && pages.iter().position(|page| page.done) == Some(pages.len() - 1));
    let mut seen = Vec::new();
    for page in pages {
        seen.extend(numbers(page.records));
        let rest = node.audit(AuditQuery { cursor: page.cursor, ..AuditQuery::default() }).await;
        assert_eq!([seen.clone(), numbers(rest.unwrap())].concat(), Vec::from_iter(0..12));
    }
    let since_unix_ms = node.scheduler.state().records.audit[1].earliest_unix_ms;
    let late = AuditQuery { since_unix_ms, ..AuditQuery::default() };
    assert_eq!(node.scheduler.state().audit_stretches(&late).len(), 1);
    assert_eq!(numbers(node.audit(late).await.unwrap()), [8, 9, 10, 11]);

    let export = |cursor| node.scheduler.export_audit(cursor).map_ok(|one| one.blocks).try_concat();
    let whole = export(0).await.unwrap();
    assert_eq!(whole.len(), 12);
    for cursor in [5_u8, 8, 12] {
        assert!(export(cursor.into()).await.unwrap() == whole[cursor.into()..]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_altered_block_is_never_given_out_even_with_its_checksum_mended() {
    let node = with_notes().await;
    let files = Vec::from_iter(node.scheduler.state().records.audit.iter().map(|one| one.file));
    // One in the middle, the last of a segment, and the last of all.
    for (file, place, number) in [(files[0], 2, 2), (files[0], 7, 7), (files[1], 3, 11)] {
        let path = node.dir.path().join(format!("archive/{file}"));
        let sound = fs::read(&path).unwrap();
        let (blocks, mut forged) = (frame::split_all(sound.clone().into()).unwrap(), Vec::new());
        for (block, at) in blocks.into_iter().zip(0..) {
            let mut block = block.to_vec();
            block[NOTE_BYTES / 2] ^= u8::from(at == place);
            frame::append(&mut forged, &block);
        }
        fs::write(&path, forged).unwrap();
        let mut pages: Vec<_> = node.scheduler.read_audit(AuditQuery::default()).collect().await;
        assert_eq!(code(pages.pop().unwrap()), Code::DataLoss);
        assert!(
            pages
                .into_iter()
                .flat_map(|page| numbers(page.unwrap().records))
                .all(|seen| seen < number)
        );

        fs::write(&path, &sound[..sound.len() - 1]).unwrap();
        assert_eq!(code(node.audit(AuditQuery::default()).await), Code::DataLoss);
        fs::write(&path, sound).unwrap();
    }
}
