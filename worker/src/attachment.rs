//! One caller's stream to a command: its input, and then its output and result from any offset.

use std::sync::Arc;

use mayfly_proto::fleet::AttachFrame;
use mayfly_proto::fleet::attach_frame::Frame;
use mayfly_proto::flow::{INPUTS, OUTPUTS, PerStream, QUEUED_CHUNKS};
use mayfly_proto::types::event::Event as Kind;
use mayfly_proto::types::{Ack, Event, RunResult};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use crate::node::Node;
use crate::sandbox::Sandbox;
use crate::sandbox::spool::Spool;

type Events = mpsc::Sender<Result<Event, Status>>;

/// `frames` are those that follow `open`.
pub fn serve(
    node: Arc<Node>,
    sandbox: Arc<Sandbox>,
    spool: Arc<Spool>,
    frames: Streaming<AttachFrame>,
    from: PerStream<u64>,
    wants_pid: bool,
) -> ReceiverStream<Result<Event, Status>> {
    let breaks = spool.progress.borrow().breaks;
    let (events, stream) = mpsc::channel(QUEUED_CHUNKS);
    tokio::spawn(async move {
        spool.attached.send_modify(|count| *count += 1);
        let mut progress = spool.progress.subscribe();
        let relayed = async {
            tokio::try_join!(
                listen(frames, &sandbox, &spool),
                tell(&node, &sandbox, &spool, from, wants_pid, &events)
            )
        };
        tokio::select! {
            biased;
            relayed = relayed => if let Err(status) = relayed {
                drop(events.send(Err(status)).await);
            },
            () = async { drop(progress.wait_for(|progress| progress.breaks != breaks).await) } => {
                drop(events.send(Err(Status::unavailable("the sandbox is being saved"))).await);
            }
            () = events.closed() => {}
        }
        sandbox.detach(&spool);
    });
    ReceiverStream::new(stream)
}

async fn listen(
    mut frames: Streaming<AttachFrame>,
    sandbox: &Sandbox,
    spool: &Spool,
) -> Result<(), Status> {
    while let Some(AttachFrame { frame }) = frames.message().await? {
        match frame {
            Some(Frame::Input(chunk)) => spool.feed(chunk).await?,
            Some(Frame::Release(_)) => {
                sandbox.take_output(spool);
                break;
            }
            _ => return Err(Status::invalid_argument("only the first frame may be `open`")),
        }
    }
    Ok(())
}

async fn tell(
    node: &Node,
    sandbox: &Sandbox,
    spool: &Spool,
    mut told: PerStream<u64>,
    mut wants_pid: bool,
    events: &Events,
) -> Result<(), Status> {
    let send = async |event| {
        events.send(Ok(Event { event: Some(event) })).await.map_err(|_| Status::cancelled(""))
    };
    let mut watcher = spool.progress.subscribe();
    // A caller that comes back after a restart knows better than the journal.
    let stored = watcher.borrow().offsets;
    for stream in OUTPUTS.into_iter().filter(|&stream| told[stream] <= stored[stream]) {
        spool.note_delivery(stream, told[stream]);
    }
    loop {
        let progress = watcher.borrow_and_update().clone();
        if progress.released {
            return Err(Status::data_loss("the output has been delivered or has expired"));
        }
        if wants_pid && progress.pid != 0 {
            wants_pid = false;
            send(Kind::Started(progress.pid)).await?;
        }
        let before = told;
        for stream in INPUTS.into_iter().filter(|&stream| before[stream] < progress.offsets[stream])
        {
            told[stream] = progress.offsets[stream];
            send(Kind::InputAck(Ack { stream: stream.into(), offset: told[stream] })).await?;
        }
        for stream in
            OUTPUTS.into_iter().filter(|&stream| before[stream] < progress.offsets[stream])
        {
            let chunks = spool.read(stream, told[stream], progress.offsets[stream]);
            let chunks = chunks.map_err(|error| {
                Status::data_loss(format!("the worker can't read the output: {error}"))
            })?;
            for chunk in chunks {
                told[stream] = chunk.next_offset();
                send(Kind::Output(chunk)).await?;
                spool.note_delivery(stream, told[stream]);
            }
        }
        if told != before {
            continue;
        }
        if progress.exit.is_some() {
            let warm = sandbox.state.borrow().warm;
            let result = RunResult {
                id: sandbox.attempt.sandbox_id.clone(),
                exit: progress.exit,
                isolation: node.around.platform.borrow().info.isolation,
                kernel: sandbox.kernel.clone(),
                start_us: progress.start_us,
                warm,
                ..RunResult::default()
            };
            return send(Kind::Result(result)).await;
        }
        drop(watcher.changed().await);
    }
}
