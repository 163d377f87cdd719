//! Having a guest trust the authority under which its worker adds secrets to its requests.

use futures_util::{StreamExt, TryStreamExt};
use mayfly_proto::id::CommandId;
use mayfly_proto::public::run_frame::Frame;
use mayfly_proto::public::{NewCommand, Open, RunFrame, Sandbox, SandboxState, open};
use mayfly_proto::types::event::Event;
use mayfly_proto::types::{Builtin, Command, CommandRef, Empty};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use crate::auth::Caller;
use crate::{Gateway, run};

impl Gateway {
    /// A guest learns of it with its next command, and the code interpreter works without any.
    pub async fn teach_authority(&self, caller: &Caller, sandbox: &Sandbox) -> Result<(), Status> {
        let mut policy = sandbox.spec.iter().flat_map(|spec| &spec.egress);
        if sandbox.state() != SandboxState::Running || policy.all(|one| one.secrets.is_empty()) {
            return Ok(());
        }
        let (sandbox_id, command_id) = (sandbox.id.clone(), CommandId::random().to_string());
        let (argv, builtin) = (vec!["trust-authority".into()], Builtin::Nothing.into());
        let target = Some(open::Target::Exec(NewCommand {
            id: Some(CommandRef { sandbox_id, command_id }),
            command: Some(Command { argv, builtin, ..Command::default() }),
        }));
        let (sender, frames) = mpsc::channel(2);
        drop(sender.try_send(Frame::Open(Open { target, from: None })));
        let frames = ReceiverStream::new(frames).map(|frame| Ok(RunFrame { frame: Some(frame) }));
        let mut events = run::start(self.clone(), caller.clone(), frames);
        while let Some(event) = events.try_next().await? {
            if matches!(event.event, Some(Event::Result(_))) {
                drop(sender.try_send(Frame::Release(Empty {})));
            }
        }
        Ok(())
    }
}
