//! The VMs of a build: a sandbox for steps, and tasks that try a template or capture `base`.

use std::fs::File;
use std::future::pending;
use std::io::{Read, Write};
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use mayfly_client::{Client, Event, Input, Run};
use mayfly_proto::flow::MAX_CHUNK;
use mayfly_proto::id::{SandboxId, TemplateName};
use mayfly_proto::limits::OUTPUT_BYTES;
use mayfly_proto::public::{CreateSandboxRequest, PutTemplateRequest, UpdateSandboxRequest};
use mayfly_proto::saturate;
use mayfly_proto::types::{
    Builtin, Bundle, Capture, Command, Outcome, Profile, Spec, Stream, Template,
};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::work::builtin;
use super::{Builder, Failed, Progress, TAG};
use crate::section::Section;

/// A build that was killed outright holds its sandbox no longer than this.
const LEASE_MS: u64 = 300_000;

pub struct Vm<'a> {
    builder: &'a Builder,
    id: SandboxId,
    _lease: AbortOnDropHandle<()>,
}

/// A tar archive, which a builtin reads, and which is unpacked ahead of a program.
pub type Feed = Box<dyn Read + Send>;

impl Builder {
    /// It has no config, since each step brings its own.
    pub(super) async fn boot(&self, layers: &[Bundle], with_egress: bool) -> Result<Vm<'_>> {
        self.sandboxes.fetch_add(1, Ordering::Relaxed);
        let draft = self.draft(Template { layers: layers.into(), ..Template::default() }).await?;
        let spec = self.options.spec.clone();
        let request = CreateSandboxRequest {
            spec: Some(Spec {
                template: draft.to_string(),
                profile: Profile::Root.into(),
                egress: spec.egress.clone().filter(|_| with_egress),
                ..spec
            }),
            lifetime_ms: LEASE_MS,
            tags: [(TAG.into(), self.id.clone())].into(),
            ..CreateSandboxRequest::default()
        };
        let sandbox = self.client.create_sandbox_with(request).await;
        let id: SandboxId =
            sandbox.context("can't start a VM with the root profile")?.id.parse()?;
        let lease = AbortOnDropHandle::new(tokio::spawn(renew(self.client.clone(), id.clone())));
        self.client.delete_template(&draft).await?;
        Ok(Vm { builder: self, id, _lease: lease })
    }

    pub(super) async fn try_out(&self, template: &Template) -> Result<()> {
        let draft = self.draft(template.clone()).await?;
        let spec = Spec { template: draft.to_string(), ..self.options.spec.clone() };
        let outcome = self.task(spec, builtin(Builtin::Nothing, ["true"])).await;
        let deleted = self.client.delete_template(&draft).await;
        outcome.and(Ok(deleted?)).map(drop)
    }

    pub(super) async fn capture_base(&self) -> Result<Section> {
        let spec = Spec {
            template: String::new(),
            profile: Profile::Root.into(),
            ..self.options.spec.clone()
        };
        self.task(
            spec,
            Command { capture: Capture::Template.into(), ..builtin(Builtin::Nothing, ["FROM"]) },
        )
        .await
    }

    pub(super) fn draft_name(&self) -> Result<TemplateName> {
        Ok(format!("build-{}", self.id).parse()?)
    }

    async fn draft(&self, template: Template) -> Result<TemplateName> {
        let (name, template) = (self.draft_name()?, Some(template));
        let request = PutTemplateRequest {
            name: name.to_string(),
            template,
            temporary: true,
            source: String::new(),
        };
        self.client.put_template(request).await?;
        Ok(name)
    }

    async fn task(&self, spec: Spec, command: Command) -> Result<Section> {
        let run = self.client.run(
            Spec { egress: None, ..spec },
            self.limited(command),
            Input::default(),
            None,
        );
        *self.task.lock() = Some(run.canceller());
        let outcome = self.follow(run, Stream::FilesOut).await;
        if outcome.as_ref().err().is_none_or(|error| error.is::<Failed>()) {
            *self.task.lock() = None;
        }
        outcome
    }

    fn limited(&self, command: Command) -> Command {
        let timeout_ms = saturate(self.options.step_timeout.as_millis());
        Command { timeout_ms, max_output: *OUTPUT_BYTES.range.end(), ..command }
    }

    /// Returns one stream of a command that succeeds, and shows the others.
    async fn follow(&self, mut run: Run, kept: Stream) -> Result<Section> {
        let mut file: File = (self.options.scratch)()?;
        let exit = loop {
            match run.next().await? {
                Event::Output(stream, data) if stream == kept => {
                    file.write_all(&data)
                        .context("can't keep its files; set TMPDIR to a larger disk")?;
                }
                Event::Output(_, data) => drop(self.progress.send(Progress::Output(data)).await),
                Event::Result(result) => break result.exit.unwrap_or_default(),
            }
        };
        run.close().await;
        ensure!(exit.outcome() == Outcome::Exited && exit.exit_code == Some(0), Failed(exit));
        ensure!(
            !exit.truncated && exit.missing_outputs.is_empty(),
            "it wrote too much: a layer must fit in --disk, and a log or a COPY --from in 4G"
        );
        Section::whole(file)
    }
}

impl Vm<'_> {
    /// Returns the layer that it captures, or what it gathers.
    pub async fn run(&self, command: Command, archive: Option<Feed>) -> Result<Section> {
        let builder = self.builder;
        let kept =
            if command.builtin() == Builtin::Gather { Stream::Stdout } else { Stream::FilesOut };
        let (sender, receiver) = mpsc::channel(4);
        let receiver = archive.is_some().then_some(receiver);
        let input = match command.builtin() {
            Builtin::None => Input { stdin: None, files: receiver },
            _ => Input { stdin: receiver, files: None },
        };
        let run = builder.client.exec(&self.id, builder.limited(command), input, None);
        let feed = async move {
            if let Some(archive) = archive {
                feed(archive, sender).await?;
            }
            pending().await
        };
        tokio::select! {
            biased;
            unreadable = feed => unreadable,
            outcome = builder.follow(run, kept) => outcome,
        }
    }

    pub async fn kill(self) -> Result<()> {
        self.builder.client.kill_sandbox(&self.id).await?;
        self.builder.sandboxes.fetch_sub(1, Ordering::Relaxed);
        Ok(())
    }
}

async fn feed(mut archive: Feed, to: mpsc::Sender<Bytes>) -> Result<()> {
    loop {
        let mut chunk = vec![0; MAX_CHUNK];
        let count = archive.read(&mut chunk)?;
        chunk.truncate(count);
        // If the command has ended, its result says why.
        if count == 0 || to.send(chunk.into()).await.is_err() {
            return Ok(());
        }
    }
}

async fn renew(client: Client, id: SandboxId) {
    let request =
        &UpdateSandboxRequest { id: id.to_string(), lifetime_ms: LEASE_MS, ..Default::default() };
    loop {
        tokio::time::sleep(Duration::from_millis(LEASE_MS / 5)).await;
        // A sandbox that has gone fails its step.
        let _ = client.update_sandbox(request).await;
    }
}
