//! The client against a gateway whose every move the test makes.

use std::net::SocketAddr;
use std::time::Duration;

use ::mayfly_client::{Client, Config, Error, Event, Input, Run};
use mayfly_proto::flow::MAX_CHUNK;
use mayfly_proto::public::mayfly_server::{Mayfly, MayflyServer};
use mayfly_proto::public::open::Target;
use mayfly_proto::public::run_frame::Frame;
use mayfly_proto::public::*;
use mayfly_proto::types::event::Event as Said;
use mayfly_proto::types::{
    self, Ack, BlobPiece, Chunk, Command, CommandRef, Empty, RunResult, Spec, Stream,
};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Response, Status, Streaming};

type Reply<T> = Result<Response<T>, Status>;

struct Gateway(mpsc::UnboundedSender<Call>);

type Replies<T> = ReceiverStream<Result<T, Status>>;

/// Takes the calls that no test makes.
macro_rules! implement {
    ($($unused:ident($request:ty) -> $reply:ty;)*) => {
        #[tonic::async_trait]
        impl Mayfly for Gateway {
            type RunStream = Replies<types::Event>;
            type BatchResultsStream = Replies<ResultPage>;
            type SubmitTasksStream = Replies<Submitted>;
            type TunnelStream = Replies<types::TunnelFrame>;
            type GetBlobStream = Replies<BlobPiece>;
            type BackupStream = Replies<BlobPiece>;
            type ReadEvidenceStream = Replies<BlobPiece>;
            type ReadAuditStream = Replies<AuditPage>;
            type ExportAuditStream = Replies<AuditExport>;

            async fn run(&self, request: Request<Streaming<RunFrame>>) -> Reply<Self::RunStream> {
                assert_eq!(request.metadata().get("authorization").unwrap(), "Bearer key");
                let (events, stream) = mpsc::channel(1);
                self.0.send(Call { frames: request.into_inner(), events }).unwrap();
                Ok(Response::new(ReceiverStream::new(stream)))
            }

            async fn create_sandbox(&self, _: Request<CreateSandboxRequest>) -> Reply<Sandbox> {
                Err(Status::resource_exhausted("over quota"))
            }

            async fn list_nodes(&self, _: Request<Empty>) -> Reply<NodeList> {
                Ok(Response::new(NodeList::default()))
            }

            async fn read_audit(&self, query: Request<AuditQuery>) -> Reply<Self::ReadAuditStream> {
                let cursor = query.into_inner().cursor;
                let records = vec![AuditRecord { unix_ms: cursor, ..AuditRecord::default() }];
                // The stream ends early, once without a word and once with an error.
                Ok(one_reply(AuditPage { records, cursor: cursor + 1, done: cursor == 2 }, cursor == 1))
            }

            async fn export_audit(&self, from: Request<AuditCursor>) -> Reply<Self::ExportAuditStream> {
                let link = |number| Some(AuditLink { number, ..AuditLink::default() });
                let block = from.into_inner().block.max(5);
                let (first, next) = (link(5), link(if block == 5 { 7 } else { 8 }));
                Ok(one_reply(AuditExport { blocks: vec![block.to_string().into()], first, next }, block < 7))
            }

            $(async fn $unused(&self, _: Request<$request>) -> Reply<$reply> {
                Err(Status::unimplemented(""))
            })*
        }
    };
}

implement! {
    choose_region(ChoiceRequest) -> Choice;
    cancel(CommandRef) -> Empty;
    kill_sandbox(SandboxRequest) -> Sandbox;
    list_sandboxes(Empty) -> SandboxList;
    submit_task(SubmitTaskRequest) -> SandboxRequest;
    submit_tasks(Streaming<SubmitTaskRequest>) -> Replies<Submitted>;
    delete_batch(BatchRequest) -> Empty;
    await_task(SandboxRequest) -> TaskResult;
    create_batch(CreateBatchRequest) -> Batch;
    add_tasks(AddTasksRequest) -> Batch;
    get_batch(BatchRequest) -> Batch;
    list_batches(Empty) -> BatchList;
    cancel_batch(BatchRequest) -> Batch;
    close_batch(BatchRequest) -> Batch;
    batch_results(BatchResultsRequest) -> Replies<ResultPage>;
    put_blob(Streaming<BlobPiece>) -> Empty;
    get_blob(BlobRequest) -> Replies<BlobPiece>;
    list_tenants(Empty) -> TenantList;
    administer(Change) -> Empty;
    list_regions(Empty) -> RegionList;
    create_region_token(RegionTokenRequest) -> JoinToken;
    remove_region(RegionRequest) -> Empty;
    create_join_token(JoinTokenRequest) -> JoinToken;
    backup(Empty) -> Replies<BlobPiece>;
    add_package(types::Package) -> Empty;
    remove_package(VersionRequest) -> Empty;
    list_versions(Empty) -> VersionList;
    revoke(RevokeRequest) -> types::Revocation;
    start_rollout(StartRolloutRequest) -> Rollout;
    get_rollout(RolloutRequest) -> Rollout;
    steer_rollout(SteerRolloutRequest) -> Rollout;
    set_egress(SetEgressRequest) -> Sandbox;
    quarantine_sandbox(QuarantineRequest) -> Sandbox;
    read_evidence(SandboxRequest) -> Replies<BlobPiece>;
    delete_evidence(SandboxRequest) -> Empty;
    set_secret(SetSecretRequest) -> Empty;
    delete_secret(SecretRequest) -> Empty;
    get_token_keys(Empty) -> TokenKeys;
    get_sandbox(SandboxRequest) -> Sandbox;
    update_sandbox(UpdateSandboxRequest) -> Sandbox;
    pause_sandbox(SandboxRequest) -> Sandbox;
    resume_sandbox(ResumeRequest) -> Sandbox;
    snapshot_sandbox(SnapshotRequest) -> Snapshot;
    list_snapshots(Empty) -> SnapshotList;
    delete_snapshot(SandboxRequest) -> Empty;
    fork_sandbox(ForkRequest) -> SandboxList;
    nudge(NudgeRequest) -> Empty;
    list_commands(SandboxRequest) -> types::CommandList;
    get_metrics(SandboxRequest) -> types::Metrics;
    tunnel(Streaming<types::TunnelFrame>) -> Replies<types::TunnelFrame>;
    get_port_access(PortRequest) -> PortAccess;
    put_template(PutTemplateRequest) -> NamedTemplate;
    get_template(TemplateRequest) -> NamedTemplate;
    list_templates(Empty) -> TemplateList;
    delete_template(TemplateRequest) -> Empty;
    recall_layers(LayerKeys) -> Layers;
    remember_layers(Layers) -> Empty;
}

fn one_reply<T>(reply: T, then_breaks: bool) -> Response<Replies<T>> {
    let (replies, stream) = mpsc::channel(2);
    replies.try_send(Ok(reply)).unwrap();
    if then_breaks {
        replies.try_send(Err(Status::unavailable("restarting"))).unwrap();
    }
    Response::new(ReceiverStream::new(stream))
}

struct Call {
    frames: Streaming<RunFrame>,
    events: mpsc::Sender<Result<types::Event, Status>>,
}

impl Call {
    async fn hear(&mut self) -> Frame {
        self.frames.message().await.unwrap().unwrap().frame.unwrap()
    }

    async fn say(&self, event: Said) {
        self.events.send(Ok(types::Event { event: Some(event) })).await.unwrap();
    }

    async fn print(&self, offset: u64, text: &'static str) {
        self.say(Said::Output(Chunk::new(Stream::Stdout, offset, text.into()))).await;
    }
}

async fn gateway() -> (SocketAddr, mpsc::UnboundedReceiver<Call>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let (calls, receiver) = mpsc::unbounded_channel();
    let router = mayfly_proto::net::server().add_service(MayflyServer::new(Gateway(calls)));
    tokio::spawn(router.serve_with_incoming(mayfly_proto::net::incoming(listener)));
    (address, receiver)
}

/// Holds a port on which nothing listens.
fn deaf_socket() -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    socket
}

fn client(replicas: &[SocketAddr]) -> Client {
    let urls: Vec<_> = replicas.iter().map(|address| format!("http://{address}")).collect();
    Client::new(&Config::new(urls.join(","), "key")).unwrap()
}

fn start(replicas: &[SocketAddr], input: Input) -> Run {
    client(replicas).run(Spec::default(), Command::default(), input, None)
}

async fn output(run: &mut Run) -> bytes::Bytes {
    let Event::Output(Stream::Stdout, data) = run.next().await.unwrap() else {
        panic!("no output")
    };
    data
}

#[tokio::test]
async fn a_cut_connection_resumes_on_the_next_replica() {
    let (address, mut calls) = gateway().await;
    let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (stdin, source) = mpsc::channel(1);
    let input = Input { stdin: Some(source), files: None };
    let mut run = start(&[relay.local_addr().unwrap(), address], input);
    let relay = tokio::spawn(async move {
        let mut near = relay.accept().await?.0;
        tokio::io::copy_bidirectional(&mut near, &mut TcpStream::connect(address).await?).await
    });
    stdin.send("input".into()).await.unwrap();
    let command = CommandRef { sandbox_id: "task".into(), command_id: "main".into() };

    let mut call = calls.recv().await.unwrap();
    call.hear().await;
    assert_eq!(call.hear().await, Frame::Input(Chunk::new(Stream::Stdin, 0, "input".into())));
    call.say(Said::Accepted(command.clone())).await;
    call.say(Said::InputAck(Ack { stream: Stream::Stdin.into(), offset: 2 })).await;
    call.print(0, "abc").await;
    assert_eq!(output(&mut run).await, "abc");
    relay.abort();

    let mut call = calls.recv().await.unwrap();
    let Frame::Open(open) = call.hear().await else { panic!("no opening frame") };
    assert_eq!((open.target, open.from.unwrap().stdout), (Some(Target::Attach(command)), 3));
    assert_eq!(call.hear().await, Frame::Input(Chunk::new(Stream::Stdin, 2, "put".into())));
    call.print(1, "bcde").await;
    assert_eq!(output(&mut run).await, "de");
    call.say(Said::Result(RunResult::default())).await;
    assert!(matches!(run.next().await, Ok(Event::Result(_))));
    assert_eq!(call.hear().await, Frame::Release(Empty {}));
}

#[tokio::test]
async fn attaching_starts_at_its_offsets_and_releases_nothing() {
    let (address, mut calls) = gateway().await;
    let from = types::Offsets { stdout: 2, ..Default::default() };
    let mut run = client(&[address]).attach(CommandRef::default(), from);
    let mut call = calls.recv().await.unwrap();
    assert!(matches!(call.hear().await, Frame::Open(open) if open.from == Some(from)));
    call.print(2, "cd").await;
    call.say(Said::Result(RunResult::default())).await;
    assert_eq!(output(&mut run).await, "cd");
    assert!(matches!(run.next().await, Ok(Event::Result(_))));
    assert!(!matches!(call.frames.message().await, Ok(Some(_))));
}

#[tokio::test]
async fn a_request_that_was_not_accepted_is_repeated_with_its_key() {
    let (address, mut calls) = gateway().await;
    let _run = start(&[address], Input::default());
    let mut call = calls.recv().await.unwrap();
    let first = call.hear().await;
    call.events.send(Err(Status::unavailable("no leader"))).await.unwrap();
    assert_eq!(calls.recv().await.unwrap().hear().await, first);
    let Frame::Open(Open { target: Some(Target::Task(task)), .. }) = first else {
        panic!("no task")
    };
    assert!(!task.idempotency_key.is_empty());
}

#[tokio::test]
async fn a_reader_that_stops_stalls_the_stream() {
    let (address, mut calls) = gateway().await;
    let _run = start(&[address], Input::default());
    let call = calls.recv().await.unwrap();
    let flood = async {
        for offset in (0..16 << 20).step_by(MAX_CHUNK) {
            let chunk = Chunk::new(Stream::Stdout, offset, vec![0; MAX_CHUNK].into());
            call.say(Said::Output(chunk)).await;
        }
    };
    assert!(timeout(Duration::from_secs(1), flood).await.is_err());
}

#[tokio::test]
async fn a_refusal_is_final_and_keeps_its_words() {
    let (address, _calls) = gateway().await;
    let error = client(&[address]).create_sandbox(Spec::default(), None, None).await.unwrap_err();
    assert!(matches!(error, Error::Refused { code: Code::ResourceExhausted, .. }));
    assert_eq!(error.to_string(), "over quota");
}

#[tokio::test]
async fn a_release_with_no_regions_is_never_sent_a_call_that_names_one() {
    let (address, mut calls) = gateway().await;
    let wishing = |wish: &str| {
        let config = Config::new(format!("http://{address}"), "key");
        Client::new(&Config { wish: wish.parse().unwrap(), ..config }).unwrap()
    };
    for wish in ["eu", "eu,us", "eu,*"] {
        let mut run =
            wishing(wish).run(Spec::default(), Command::default(), Input::default(), None);
        for error in [run.next().await.unwrap_err(), wishing(wish).list_nodes().await.unwrap_err()]
        {
            assert!(error.to_string().contains("has no regions"), "{wish}: {error}");
        }
    }
    assert!(calls.try_recv().is_err());
    let error = wishing("*").create_sandbox(Spec::default(), None, None).await.unwrap_err();
    assert_eq!(error.to_string(), "over quota");
}

#[tokio::test]
async fn a_dead_replica_is_passed_over_and_a_dead_fleet_fails_promptly() {
    let (socket, (alive, _calls)) = (deaf_socket(), gateway().await);
    let dead = socket.local_addr().unwrap();
    client(&[dead, alive]).list_nodes().await.unwrap();
    let error = client(&[dead]).list_nodes().await.unwrap_err();
    assert!(matches!(error, Error::Unreachable { .. }), "{error}");
}

#[tokio::test]
async fn the_audit_log_resumes_at_its_cursor() {
    let (address, _calls) = gateway().await;
    let (mut pages, mut times) = (client(&[address]).read_audit(AuditQuery::default()), Vec::new());
    while let Some(records) = pages.next().await.unwrap() {
        times.extend(records.iter().map(|record| record.unix_ms));
    }
    assert_eq!(times, [0, 1, 2]);
}

#[tokio::test]
async fn an_export_resumes_at_its_next_block_and_takes_in_what_was_added() {
    let (address, _calls) = gateway().await;
    let (mut export, mut blocks) = (client(&[address]).export_audit().await.unwrap(), Vec::new());
    while let Some(part) = export.next().await.unwrap() {
        blocks.extend(part);
    }
    assert_eq!(blocks, ["5", "6", "7"]);
    assert_eq!((export.first.number, export.end.number), (5, 8));
}
