//! Single tasks share one stream to a replica, since opening a call costs more than a task does.

use std::collections::HashMap;
use std::sync::Mutex;

use mayfly_proto::public::{SubmitTaskRequest, Submitted};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use crate::Rpc;
use crate::regions::Route;
use crate::retry::Replica;

const QUEUED: usize = 256;

/// Boxed, since it passes through two queues.
type Request = Box<SubmitTaskRequest>;
type Reply = oneshot::Sender<Result<String, Status>>;

/// Each region's stream is opened on first use, and again after it breaks.
#[derive(Default)]
pub struct Submitter(Mutex<HashMap<Route, mpsc::Sender<(Request, Reply)>>>);

impl Replica {
    pub async fn submit(
        &self,
        route: &Route,
        request: &SubmitTaskRequest,
    ) -> Result<String, Status> {
        let (queue, (reply, answer)) = (self.queue(route), oneshot::channel());
        drop(queue.send((request.clone().into(), reply)).await);
        answer.await.unwrap_or_else(|_| Err(Status::unavailable("the stream of submissions broke")))
    }

    fn queue(&self, route: &Route) -> mpsc::Sender<(Request, Reply)> {
        let mut streams = self.submitter.0.lock().expect("nothing panics under it");
        streams.retain(|_, queue| !queue.is_closed());
        let open = || {
            let (queue, queued) = mpsc::channel(QUEUED);
            tokio::spawn(carry(self.rpc(route), queued));
            queue
        };
        streams.entry(route.clone()).or_insert_with(open).clone()
    }
}

async fn carry(mut rpc: Rpc, mut queued: mpsc::Receiver<(Request, Reply)>) {
    let ((requests, outgoing), (sent, mut unanswered)) =
        (mpsc::channel(QUEUED), mpsc::unbounded_channel::<Reply>());
    let send = async {
        while let Some((request, reply)) = queued.recv().await {
            drop(sent.send(reply));
            drop(requests.send(request).await);
        }
    };
    let receive = async {
        let outgoing = ReceiverStream::new(outgoing).map(|request: Request| *request);
        let mut answers = rpc.submit_tasks(outgoing).await?.into_inner();
        while let Some(Submitted { id, code, message }) = answers.try_next().await? {
            let answer = if code == 0 { Ok(id) } else { Err(Status::new(code.into(), message)) };
            drop(unanswered.try_recv().map(|reply| reply.send(answer)));
        }
        Ok::<_, Status>(())
    };
    tokio::select! {
        () = send => {}
        ended = receive => {
            // One caller hears why. The rest try again, and hear it in turn if it lasts.
            drop(ended.map_err(|status| unanswered.try_recv().map(|reply| reply.send(Err(status)))));
        }
    }
}
