//! Carries out a recipe on a fleet.

mod layers;
mod stages;
mod vm;
mod work;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use mayfly_client::{Canceller, Client, Code, Error};
use mayfly_proto::id::{TemplateName, random_text};
use mayfly_proto::limits::MAX_REASON_BYTES;
use mayfly_proto::public::PutTemplateRequest;
use mayfly_proto::types::{Exit, Spec, Template};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};

use crate::Scratch;
use crate::recipe::Recipe;

/// The tag that marks a build's sandboxes.
const TAG: &str = "build";

#[derive(Clone)]
pub struct Options {
    /// The size and labels of every VM. Steps get its egress, and the trial gets its profile.
    pub spec: Spec,
    pub step_timeout: Duration,
    /// Runs every step, and takes `base` anew.
    pub no_cache: bool,
    pub scratch: Scratch,
}

pub enum Progress {
    /// One line, which may hold an image's text.
    Note(String),
    /// What a step printed.
    Output(Bytes),
}

/// A command in a VM did not exit with 0.
#[derive(Debug, thiserror::Error)]
#[error("it failed in its VM")]
pub struct Failed(pub Exit);

/// Any of its futures may be dropped. Whatever happens, end with [`Self::clean_up`].
pub struct Builder {
    client: Client,
    options: Options,
    progress: mpsc::Sender<Progress>,
    id: String,
    /// Sandboxes that have been asked for, and not yet killed.
    sandboxes: AtomicUsize,
    task: Mutex<Option<Canceller>>,
    checks: Vec<Arc<Semaphore>>,
}

impl Builder {
    pub fn new(client: Client, options: Options, progress: mpsc::Sender<Progress>) -> Self {
        let (sandboxes, task) = Default::default();
        let checks = Vec::new();
        Self { client, options, progress, id: random_text(20), sandboxes, task, checks }
    }

    /// Checking a hostile layer can take 1 GiB of memory. Each check holds a permit of all these.
    pub fn sharing(self, checks: Vec<Arc<Semaphore>>) -> Self {
        Self { checks, ..self }
    }

    /// Returns the layers and the config. Each step is cached as soon as it has ended.
    pub async fn build(&self, recipe: &Recipe) -> Result<Template> {
        stages::build(self, recipe).await
    }

    /// Gives a template its name, once a VM has started from it.
    pub async fn publish(
        &self,
        name: &TemplateName,
        template: Template,
        source: &str,
    ) -> Result<()> {
        if let Some(request) = self.ready_to_publish(name, template, source).await? {
            self.client.put_template(request).await?;
        }
        Ok(())
    }

    /// The same, but a region that can't reach the home keeps it as a temporary one of its own.
    pub async fn publish_for_use(
        &self,
        name: &TemplateName,
        template: Template,
        source: &str,
    ) -> Result<()> {
        let Some(request) = self.ready_to_publish(name, template, source).await? else {
            return Ok(());
        };
        match self.client.put_template(request.clone()).await {
            Err(Error::Refused { code: Code::FailedPrecondition, .. }) => {
                self.client.put_template(PutTemplateRequest { temporary: true, ..request }).await?
            }
            outcome => outcome?,
        };
        Ok(())
    }

    /// `None` if the name already means this.
    async fn ready_to_publish(
        &self,
        name: &TemplateName,
        template: Template,
        source: &str,
    ) -> Result<Option<PutTemplateRequest>> {
        let template = template.resolved()?;
        let old = self.client.get_template(name).await?.unwrap_or_default();
        let is_new = old.template.as_ref() != Some(&template);
        if is_new {
            self.note(format!("starting a VM from {name}")).await;
            self.try_out(&template).await.context("the template does not start")?;
        }
        let source = source[..source.floor_char_boundary(MAX_REASON_BYTES)].to_owned();
        let is_changed = is_new || old.source != source;
        let (name, template) = (name.to_string(), Some(template));
        Ok(is_changed.then_some(PutTemplateRequest { name, template, temporary: false, source }))
    }

    /// Ends the VMs that a failure or an interruption has left.
    pub async fn clean_up(&self) -> Result<()> {
        let task = self.task.lock().take();
        if let Some(task) = task {
            task.cancel().await?;
        }
        // A sandbox that was still starting has not told us its id.
        if self.sandboxes.swap(0, Ordering::Relaxed) > 0 {
            for sandbox in self.client.list_sandboxes().await? {
                if sandbox.tags.get(TAG) == Some(&self.id) {
                    self.client.kill_sandbox(&sandbox.id.parse()?).await?;
                }
            }
            self.client.delete_template(&self.draft_name()?).await?;
        }
        Ok(())
    }

    async fn note(&self, line: String) {
        let _nobody_listens = self.progress.send(Progress::Note(line)).await;
    }
}
