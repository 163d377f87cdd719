//! Runs one build, as a client of this gateway with the caller's own key.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use mayfly_builder::recipe::{Base, Recipe, Stage};
use mayfly_builder::{Builder, Failed, Login, Options, Progress, Reference};
use mayfly_client::Client;
use mayfly_proto::public::PutTemplateRequest;
use mayfly_proto::types::{Bundle, Exit, ImageConfig, Outcome, Spec, Template};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::journal::{Journal, Order, Reason};
use super::log::plain;
use super::name::BuildId;
use super::scratch::{keep_reserve, scratch};
use super::steps::{self, Instruction};
use super::turns::Place;
use super::{pull, shell};
use crate::Gateway;
use crate::auth::Caller;

const STEP_LIMIT: Duration = Duration::from_secs(3600);
const BUILD_LIMIT: Duration = Duration::from_secs(2 * 3600);
const READY_LIMIT_MS: u64 = 600_000;
/// How long E2B gives a start command that has no check.
const DEFAULT_READY: &str = "sleep 20";
const QUEUED_LINES: usize = 16;
const SHOWN_DENIALS: usize = 5;

pub enum Source {
    Builtin,
    Template(Arc<Template>),
    Image(Reference, Option<Login>),
}

pub struct Build {
    pub gateway: Gateway,
    pub caller: Caller,
    pub client: Client,
    pub id: BuildId,
    pub order: Order,
    pub spec: Spec,
    pub source: Source,
    pub instructions: Vec<Instruction>,
    pub uploads: BTreeMap<String, Bundle>,
    pub start: Option<String>,
    pub ready: Option<String>,
    pub no_cache: bool,
    pub layer_checks: Vec<Arc<Semaphore>>,
}

impl Build {
    pub async fn run(self, place: Place, mut journal: Journal) {
        let ((sender, progress), stop) = (mpsc::channel(QUEUED_LINES), CancellationToken::new());
        let work = async {
            let _ = sender.send(Progress::Note("waiting for a turn".into())).await;
            let turn = stop.run_until_cancelled(place.turn()).await;
            let _turn = turn.context("the build was stopped")?;
            // The builder writes to files as it goes, which must not hold up the scheduler's threads.
            let (runtime, stop, (done, outcome)) =
                (Handle::current(), stop.clone(), oneshot::channel());
            let build = move || done.send(runtime.block_on(self.supervise(sender, stop))).is_ok();
            std::thread::Builder::new().name("build".into()).spawn(build)?;
            outcome.await.context("the builder has crashed")?
        };
        let follow = async { journal.follow(progress).await.inspect_err(|_| stop.cancel()) };
        let (outcome, followed) = tokio::join!(work, follow);
        // A journal that falls silent reads as a build that was lost.
        if followed.is_ok() {
            let _ = journal.end(outcome.map_err(explain)).await;
        }
    }

    async fn supervise(
        self,
        progress: mpsc::Sender<Progress>,
        stop: CancellationToken,
    ) -> Result<()> {
        let spec = self.spec.clone();
        let options = Options { spec, step_timeout: STEP_LIMIT, no_cache: self.no_cache, scratch };
        let builder =
            Builder::new(self.client.clone(), options, progress).sharing(self.layer_checks.clone());
        let outcome = tokio::select! {
            outcome = self.build(&builder) => outcome,
            full = keep_reserve() => full,
            () = stop.cancelled() => Err(anyhow!("the build was stopped")),
            () = sleep(BUILD_LIMIT) => Err(anyhow!("the build took more than two hours")),
        };
        // Failing that, its VM ends with its lease.
        let _ = builder.clean_up().await;
        outcome
    }

    async fn base(&self) -> Result<(Base, ImageConfig)> {
        Ok(match &self.source {
            Source::Builtin => (Base::Builtin, ImageConfig::default()),
            Source::Template(template) => {
                (Base::Template(template.clone()), template.config.clone().unwrap_or_default())
            }
            Source::Image(reference, login) => {
                let pulled =
                    pull::pull(&self.gateway, &self.caller, reference, login.clone()).await;
                let mut image = pulled?;
                // E2B takes only the variables.
                image.config = ImageConfig { env: image.config.env, ..ImageConfig::default() };
                let config = image.config.clone();
                (Base::Image(Arc::new(image)), config)
            }
        })
    }

    async fn build(&self, builder: &Builder) -> Result<()> {
        let (base, config) = self.base().await.context("base: can't read it")?;
        let steps = steps::translate(&self.instructions, config, &self.client, &self.uploads)?;
        let built = builder.build(&Recipe { stages: vec![Stage { base, steps }] }).await?;
        self.publish(builder, built).await.context("finalize: can't publish it")
    }

    async fn publish(&self, builder: &Builder, mut template: Template) -> Result<()> {
        let config = template.config.get_or_insert_default();
        config.labels.extend(self.order.shape.labels());
        let argv = |line: &str| shell::login(line, &config.workdir);
        (template.start, template.ready) = match (&self.start, &self.ready, &self.source) {
            (None, None, Source::Template(parent)) => (parent.start.clone(), parent.ready.clone()),
            (None, None, _) => Default::default(),
            (start, ready, _) => (
                argv(start.as_deref().unwrap_or("true")),
                argv(&shell::ready_line(ready.as_deref().unwrap_or(DEFAULT_READY))),
            ),
        };
        template.ready_timeout_ms = READY_LIMIT_MS;
        let (first, others) = self.order.names.split_first().context("it has no name")?;
        builder.publish(&first.stored(), template.clone(), &first.source(&self.id)).await?;
        let by_id = first.with_tag(&self.id.to_string())?;
        for name in others.iter().chain([&by_id]) {
            let temporary = *name == by_id;
            let (name, source) = (name.stored().to_string(), name.source(&self.id));
            let template = Some(template.clone());
            let request = PutTemplateRequest { name, template, temporary, source };
            self.client.put_template(request).await?;
        }
        Ok(())
    }
}

fn explain(error: anyhow::Error) -> Reason {
    let causes = error.chain().map(|cause| match cause.downcast_ref::<tonic::Status>() {
        Some(status) => status.message().into(),
        None => cause.downcast_ref().map_or_else(|| cause.to_string(), |Failed(exit)| ending(exit)),
    });
    let mut message = Vec::from_iter(causes.map(|cause| plain(&cause))).join(": ");
    let denied = error.downcast_ref().into_iter().flat_map(|Failed(exit)| &exit.denied);
    for denial in denied.take(SHOWN_DENIALS) {
        message += "\n";
        message += &plain(&format!(
            "denied {:.300}: {:.300}; steps have the `--default` of the tenant's `egress` grant",
            denial.target, denial.reason
        ));
    }
    Reason { step: steps::place_in(&message), message }
}

fn ending(exit: &Exit) -> String {
    let how = match exit.outcome() {
        Outcome::Exited | Outcome::Signaled => format!("it exited with {}", exit.shell_status()),
        other => format!("it ended as `{}`", other.name()),
    };
    if exit.reason.is_empty() { how } else { format!("{how}: {}", exit.reason) }
}
