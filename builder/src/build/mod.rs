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
        self.publish_as(name, template, source, false).await
    }

    /// For a template that one run needs. Among several regions it is a temporary one, which stays in
    /// its own: the run then waits for no other region, and its image goes to none.
    pub async fn publish_for_use(
        &self,
        name: &TemplateName,
        template: Template,
        source: &str,
    ) -> Result<()> {
        let temporary = match self.client.list_regions().await {
            Err(Error::Refused { code: Code::Unimplemented, .. }) => false,
            regions => regions?.len() > 1,
        };
        self.publish_as(name, template, source, temporary).await
    }

    async fn publish_as(
        &self,
        name: &TemplateName,
        template: Template,
        source: &str,
        temporary: bool,
    ) -> Result<()> {
        let template = template.resolved()?;
        let old = self.client.get_template(name).await?.unwrap_or_default();
        let is_new = old.template.as_ref() != Some(&template);
        if is_new {
            self.note(format!("starting a VM from {name}")).await;
            self.try_out(&template).await.context("the template does not start")?;
        }
        let source = source[..source.floor_char_boundary(MAX_REASON_BYTES)].to_owned();
        if is_new || old.source != source {
            let (name, template) = (name.to_string(), Some(template));
            self.client
                .put_template(PutTemplateRequest { name, template, temporary, source })
                .await?;
        }
        Ok(())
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
            // Deleting a name that is not there would take the home region.
            let draft = self.draft_name()?;
            if self.client.get_template(&draft).await?.is_some() {
                self.client.delete_template(&draft).await?;
            }
        }
        Ok(())
    }

    async fn note(&self, line: String) {
        let _nobody_listens = self.progress.send(Progress::Note(line)).await;
    }
}
