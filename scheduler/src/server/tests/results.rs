//! What a reader of results can make a scheduler hold.

use mayfly_proto::fleet::FileSpan;
use mayfly_proto::public::TaskResult;
use mayfly_proto::types::RunResult;
use prost::Message;

use super::*;
use crate::frame;

#[tokio::test(flavor = "multi_thread")]
async fn a_page_holds_at_most_256_kib_or_else_one_frame() {
    let (node, mut frames) = (Node::start("first", None).await, Vec::new());
    for (id_kib, index) in [100, 100, 100, 300, 100, 100].into_iter().zip(0..) {
        let result = Some(RunResult { id: "x".repeat(id_kib << 10), ..RunResult::default() });
        let result = TaskResult { result, index, ..TaskResult::default() };
        frame::append(&mut frames, &result.encode_length_delimited_to_vec());
    }
    // No checkpoint deletes a file whose number the state has yet to reach.
    let mut span = FileSpan { file: u64::MAX, start: 0, end: frames.len() as u64 };
    node.scheduler.0.parts.store.archive.write(span.file, 0, &frames).unwrap();

    for expected in [&[0, 1][..], &[2], &[3], &[4, 5]] {
        let (page, next) = node.scheduler.results(span).await.unwrap();
        assert_eq!(Vec::from_iter(page.iter().map(|one| one.index)), expected);
        span.start = next;
    }
    assert_eq!(span.start, span.end);
}
