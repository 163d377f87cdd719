//! Which region a gRPC call is for, by its method and its first message.

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};
use hyper::Request;
use hyper::body::Frame;
use hyper::http::request::Parts;
use mayfly_proto::limits::MAX_REQUEST_BYTES;
use mayfly_proto::public::open::Target;
use mayfly_proto::public::{
    AuditQuery, BlobRequest, CreateSandboxRequest, NudgeRequest, RunFrame, SandboxRequest, Scope,
    run_frame,
};
use mayfly_proto::types::TunnelFrame;
use mayfly_proto::wish::{REGION_HEADER, UNPLACED_HEADER, region_named_by};
use prost::Message;
use tonic::body::Body;
use tonic::metadata::MetadataMap;
use tonic::{Code, Status};

use super::{Arrival, Bearing, Steered, allowed, not_beside_snapshot, owner, pin, usual_region};
use crate::Gateway;

const SERVICE: &str = "/mayfly.public.v1.Mayfly/";
/// A flag and a length go before each message.
const PREFIX_BYTES: usize = 5;

type FindId = fn(Bytes) -> Option<String>;

/// All of these messages have the id as their first field.
fn in_first_field(message: Bytes) -> Option<String> {
    Some(SandboxRequest::decode(message).ok()?.id)
}

fn in_run(message: Bytes) -> Option<String> {
    let run_frame::Frame::Open(open) = RunFrame::decode(message).ok()?.frame? else { return None };
    match open.target? {
        Target::Task(_) => None,
        Target::Exec(new) => Some(new.id?.sandbox_id),
        Target::Attach(command) => Some(command.sandbox_id),
    }
}

/// Where a call may name an id, and how it is treated if it names none.
fn nature(method: &str) -> (Option<FindId>, Bearing) {
    let (find, bearing): (FindId, _) = match method {
        "Run" => (in_run, Bearing::Starts),
        "CreateSandbox" => {
            (|message| Some(CreateSandboxRequest::decode(message).ok()?.snapshot), Bearing::Starts)
        }
        "Nudge" => {
            (|message| Some(NudgeRequest::decode(message).ok()?.command?.sandbox_id), Bearing::None)
        }
        "Tunnel" => (|message| Some(TunnelFrame::decode(message).ok()?.sandbox_id), Bearing::None),
        "ReadAudit" => (|message| Some(AuditQuery::decode(message).ok()?.id), Bearing::Follows),
        "Cancel" | "KillSandbox" | "GetSandbox" | "UpdateSandbox" | "PauseSandbox"
        | "ResumeSandbox" | "SnapshotSandbox" | "DeleteSnapshot" | "ForkSandbox"
        | "ListCommands" | "GetMetrics" | "GetPortAccess" | "SetEgress" | "QuarantineSandbox"
        | "ReadEvidence" | "DeleteEvidence" | "AwaitTask" | "AddTasks" | "GetBatch"
        | "CancelBatch" | "CloseBatch" | "DeleteBatch" | "BatchResults" | "GetRollout"
        | "SteerRollout" => (in_first_field, Bearing::None),
        "SubmitTask" | "SubmitTasks" | "CreateBatch" => return (None, Bearing::Starts),
        "PutBlob" | "RememberLayers" => return (None, Bearing::Stores),
        "GetBlob" | "RecallLayers" | "ListSandboxes" | "ListSnapshots" | "ListBatches"
        | "PutTemplate" | "GetTemplate" | "ListTemplates" | "DeleteTemplate" | "AddPackage" => {
            return (None, Bearing::Follows);
        }
        _ => return (None, Bearing::None),
    };
    (Some(find), bearing)
}

/// Reads up to the end of the first message. One that is too large is left for the API to refuse.
async fn read_ahead(body: &mut Body) -> Result<Bytes, Status> {
    let mut read = BytesMut::new();
    while first_length(&read)
        .is_none_or(|length| length <= MAX_REQUEST_BYTES && read.len() < PREFIX_BYTES + length)
        && let Some(frame) = body.frame().await
    {
        read.extend_from_slice(&frame?.into_data().unwrap_or_default());
    }
    Ok(read.freeze())
}

fn first_length(read: &[u8]) -> Option<usize> {
    Some(u32::from_be_bytes(*read.get(1..)?.first_chunk()?) as usize)
}

fn first_message(read: &Bytes) -> Option<Bytes> {
    let end = PREFIX_BYTES + first_length(read)?;
    (end <= read.len()).then(|| read.slice(PREFIX_BYTES..end))
}

fn put_back(read: Bytes, rest: Body) -> Body {
    Body::new(StreamBody::new(stream::iter([Ok(Frame::data(read))]).chain(BodyStream::new(rest))))
}

fn must_choose() -> Status {
    let mut refusal = Status::failed_precondition("the fleet has several regions; choose one");
    refusal.metadata_mut().insert(UNPLACED_HEADER, 1.into());
    refusal
}

impl Gateway {
    pub(super) async fn steer_grpc(
        &self,
        request: Request<Body>,
        arrival: &Arrival,
    ) -> Result<Steered, Status> {
        let method = request.uri().path().strip_prefix(SERVICE).unwrap_or_default();
        if matches!(method, "" | "ChooseRegion") {
            return Ok(Steered::Continue(request));
        }
        let ((find_id, bearing), is_get_blob) = (nature(method), method == "GetBlob");
        let (head, mut body) = request.into_parts();
        let metadata = MetadataMap::from_headers(head.headers.clone());
        let tenant = self.writer(&metadata, Scope::Read).await?.tenant;
        let mut id = None;
        if let Some(find_id) = find_id {
            let read = read_ahead(&mut body).await?;
            id = first_message(&read).and_then(find_id).filter(|id| !id.is_empty());
            body = put_back(read, body);
        }
        // Clients pin an id's own region, and an id of no known region is refused as any unknown one is.
        let is_implied =
            |id| head.headers.get(REGION_HEADER).is_some_and(|it| it == region_named_by(id));
        let pinned = match id.as_deref().is_some_and(is_implied) {
            true => None,
            false => pin(&self.scheduler.state(), &head.headers)?,
        };
        if is_get_blob && pinned.is_none() {
            return self.seek_blob(&tenant, head, read_ahead(&mut body).await?, arrival).await;
        }
        let region = match id {
            Some(id) => {
                let region = owner(&self.scheduler.state(), &id);
                let is_copy = head.uri.path().ends_with("/CreateSandbox");
                if is_copy && pinned.is_some_and(|pinned| pinned != region) {
                    return Err(not_beside_snapshot(&region));
                }
                region
            }
            None if metadata.contains_key(UNPLACED_HEADER) => {
                return Err(must_choose());
            }
            None => usual_region(&self.scheduler.state(), &tenant, pinned, bearing)?,
        };
        self.send_to(&region, Request::from_parts(head, body), arrival).await
    }

    /// A digest names no region, so one that is not here is asked for in each of the others.
    async fn seek_blob(
        &self,
        tenant: &str,
        head: Parts,
        read: Bytes,
        arrival: &Arrival,
    ) -> Result<Steered, Status> {
        let asked = first_message(&read).and_then(|message| BlobRequest::decode(message).ok());
        let digest = asked.unwrap_or_default().digest;
        let request = || Request::from_parts(head.clone(), Body::new(Full::new(read.clone())));
        let is_here = || self.scheduler.state().blob(tenant, &digest).is_some();
        let mut others = allowed(&self.scheduler.state(), tenant);
        others.retain(|region| region != self.scheduler.state().region());
        let mut trouble = None;
        for region in others.iter().take_while(|_| !is_here()) {
            let is_absent = |status: Status| status.code() == Code::NotFound;
            match self.forward(region, request(), arrival).await {
                Ok(answer) if Status::from_header_map(answer.headers()).is_some_and(is_absent) => {}
                Ok(answer) => return Ok(Steered::Break(answer)),
                Err(status) => trouble = Some(status),
            }
        }
        trouble.filter(|_| !is_here()).map_or_else(|| Ok(Steered::Continue(request())), Err)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use mayfly_proto::public::{AddTasksRequest, BatchTask, Open};
    use mayfly_proto::types::CommandRef;

    use super::*;

    fn framed(message: &[u8]) -> Vec<u8> {
        let length = u32::try_from(message.len()).unwrap().to_be_bytes();
        [&[0][..], &length, message, b"the next"].concat()
    }

    fn in_pieces(whole: &[u8], size: usize) -> Body {
        let piece = |piece| Ok::<_, Status>(Frame::data(Bytes::copy_from_slice(piece)));
        Body::new(StreamBody::new(stream::iter(Vec::from_iter(whole.chunks(size).map(piece)))))
    }

    #[test]
    fn a_mangled_call_is_passed_on_whole_and_names_only_an_id_that_it_holds() {
        let command = CommandRef { sandbox_id: "s1-eu".into(), command_id: "main".into() };
        let open = Open { target: Some(Target::Attach(command)), from: None };
        let samples = [
            framed(&RunFrame { frame: Some(run_frame::Frame::Open(open)) }.encode_to_vec()),
            framed(&SandboxRequest { id: "s2-us".into() }.encode_to_vec()),
        ];
        mayfly_fuzz::fuzz(2000, &samples, |input| {
            let mut body = in_pieces(input, 3);
            let read = read_ahead(&mut body).now_or_never().unwrap().unwrap();
            let message = first_message(&read);
            assert_eq!(message, first_message(&Bytes::copy_from_slice(input)));
            for method in ["Run", "CreateSandbox", "Nudge", "Tunnel", "ReadAudit", "Cancel"] {
                let id = message.clone().and_then(nature(method).0.unwrap()).unwrap_or_default();
                assert!(String::from_utf8_lossy(input).contains(&id), "{method}: {id:?}");
            }
            let passed_on = put_back(read, body).collect().now_or_never().unwrap().unwrap();
            assert_eq!(passed_on.to_bytes(), input);
        });
    }

    #[tokio::test]
    async fn the_first_message_is_found_however_it_is_cut_and_nothing_is_lost() {
        let tasks = vec![BatchTask::default(); 3];
        let message = AddTasksRequest { id: "b1-eu".into(), first: 7, tasks }.encode_to_vec();
        let whole = framed(&message);
        for size in 1..=whole.len() {
            let mut body = in_pieces(&whole, size);
            let read = read_ahead(&mut body).await.unwrap();
            assert_eq!(
                first_message(&read).and_then(nature("AddTasks").0.unwrap()).unwrap(),
                "b1-eu"
            );
            assert_eq!(put_back(read, body).collect().await.unwrap().to_bytes(), whole);
        }
    }

    #[tokio::test]
    async fn a_message_past_the_limit_is_not_waited_for() {
        let start = Ok::<_, Status>(Frame::data(Bytes::from_static(b"\0\xff\xff\xff\xff")));
        let mut body = Body::new(StreamBody::new(stream::iter([start]).chain(stream::pending())));
        assert_eq!(first_message(&read_ahead(&mut body).await.unwrap()), None);
    }

    /// A call that is added to the contract must not stay in the wrong region unnoticed.
    #[test]
    fn every_call_whose_request_starts_with_an_id_is_sent_to_its_region() {
        let contract = include_str!("../../../../proto/contracts/public.proto");
        let starts_with_id = |message: &str| {
            let fields = contract.split_once(&format!("\nmessage {message} {{"));
            let fields = fields.and_then(|(_, rest)| rest.split_once("\n}"));
            fields.is_some_and(|(fields, _)| fields.contains("\n  string id = 1;"))
        };
        let calls = contract.lines().filter_map(|line| {
            line.trim().strip_prefix("rpc ")?.split_once(')')?.0.split_once('(')
        });
        let naming = Vec::from_iter(calls.filter(|(_, request)| starts_with_id(request)));
        assert!(naming.len() > 20);
        for (method, _) in naming {
            assert!(nature(method).0.is_some(), "{method}");
        }
    }
}
