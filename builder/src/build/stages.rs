//! Goes through a recipe's steps, with at most one VM at a time, so that any quota is enough.
//!
//! ```text
//! a step ─► cached by its files' fingerprint? ─► by their content? ─► run it, and all that follow
//! ```
//!
//! Each key covers the very layers below it, so a step is never reused over a rebuilt one.

use std::collections::HashMap;
use std::io::{BufWriter, Cursor, Write};

use anyhow::{Context, Result};
use mayfly_proto::types::{Builtin, Bundle, ImageConfig, Template};

use super::Builder;
use super::vm::{Feed, Vm};
use super::work::{self, Work, builtin, identity};
use crate::off_thread;
use crate::recipe::{Action, Base, Origin, Recipe, Step};
use crate::section::{BUFFER_BYTES, Section};

const BASE_KEY: &str = concat!("base ", env!("CARGO_PKG_VERSION"));

#[derive(Clone, Default)]
struct State {
    layers: Vec<Bundle>,
    config: ImageConfig,
    /// A digest of the base, and of each step since with its result.
    history: String,
}

struct Stages<'a> {
    builder: &'a Builder,
    recipe: &'a Recipe,
    done: Vec<State>,
    state: State,
    /// Holds `state`. Once there is one, the rest of the stage runs in it.
    vm: Option<Vm<'a>>,
    /// The base's WORKDIR may be missing from its layers.
    has_workdir: bool,
    gathered: HashMap<(usize, &'a [String]), Section>,
    base: Option<Bundle>,
    skips_cache: bool,
}

pub async fn build(builder: &Builder, recipe: &Recipe) -> Result<Template> {
    let (done, state, gathered) = Default::default();
    let mut stages = Stages {
        builder,
        recipe,
        done,
        state,
        vm: None,
        has_workdir: false,
        gathered,
        base: None,
        skips_cache: builder.options.no_cache,
    };
    let total: usize = recipe.stages.iter().map(|stage| stage.steps.len()).sum();
    let mut number = 0;
    for stage in &recipe.stages {
        stages.state = stages.begin(&stage.base).await?;
        for (index, Step { title, .. }) in stage.steps.iter().enumerate() {
            number += 1;
            let heading = format!("[{number}/{total}] {title}");
            stages.step(&stage.steps[index..], heading).await.with_context(|| title.clone())?;
        }
        if let Some(vm) = stages.vm.take() {
            stages.harvest(vm, stages.done.len()).await?;
        }
        stages.done.push(stages.state.clone());
    }
    let State { layers, config, .. } = stages.state;
    Ok(Template { layers, config: Some(config), ..Template::default() })
}

impl<'a> Stages<'a> {
    async fn begin(&mut self, base: &Base) -> Result<State> {
        let (layers, config) = match base {
            Base::Stage(index) => return self.earlier(*index).cloned(),
            Base::Scratch => Default::default(),
            Base::Builtin => (
                vec![self.builtin_base().await.context("can't copy `base`")?],
                ImageConfig::default(),
            ),
            Base::Image(image) => (self.builder.import(image).await?, image.config.clone()),
            Base::Template(template) => {
                (template.layers.clone(), template.config.clone().unwrap_or_default())
            }
        };
        Ok(State { history: identity(&layers), layers, config })
    }

    fn earlier(&self, stage: usize) -> Result<&State> {
        self.done.get(stage).context("a stage can use only earlier ones")
    }

    async fn builtin_base(&mut self) -> Result<Bundle> {
        if self.base.is_none() {
            self.base = self.recall(BASE_KEY).await?;
        }
        if let Some(layer) = &self.base {
            return Ok(layer.clone());
        }
        self.builder.note("copying `base` from a worker".into()).await;
        let layer = self.builder.admit(&[], self.builder.capture_base().await?).await?;
        self.builder.remember(vec![BASE_KEY.into()], &layer).await?;
        Ok(self.base.insert(layer).clone())
    }

    async fn recall(&self, key: &str) -> Result<Option<Bundle>> {
        if self.vm.is_some() || self.skips_cache {
            return Ok(None);
        }
        Ok(self.builder.client.recall_layers(vec![key.into()]).await?.remove(key))
    }

    /// Takes the first of the steps that are left in this stage.
    async fn step(&mut self, left: &'a [Step], heading: String) -> Result<()> {
        let action = &left[0].action;
        action.configure(&mut self.state.config);
        self.skips_cache |= matches!(action, Action::SkipCache);
        let Some(work) = Work::of(action, &self.state.config) else {
            self.builder.note(heading).await;
            return Ok(());
        };
        let fingerprint = match work.origin {
            None => Some(String::new()),
            Some(Origin::Files(files)) => files.fingerprint().map(|text| format!("files {text}")),
            Some(Origin::Stage(stage, patterns)) => {
                Some(format!("stage {} {patterns:?}", identity(&self.earlier(*stage)?.layers)))
            }
        };
        let (mut missed, mut layer, mut files) = (Vec::new(), None, None);
        if let Some(key) = fingerprint.map(|input| work.key(&self.state.history, &input)) {
            layer = self.recall(&key).await?;
            missed.extend(layer.is_none().then_some(key));
        }
        if let (None, Some(origin)) = (&layer, work.origin) {
            let archive = files.insert(self.fetch(origin).await?).clone();
            let content = off_thread(move || work::content(archive)).await?;
            let key = work.key(&self.state.history, &format!("content {content}"));
            layer = self.recall(&key).await?;
            missed.push(key);
        }
        self.builder
            .note(if layer.is_some() { format!("{heading} (cached)") } else { heading })
            .await;
        let layer = match layer {
            Some(layer) => layer,
            None => self.execute(&work, files, left).await?,
        };
        if !missed.is_empty() {
            self.builder.remember(missed, &layer).await?;
        }
        self.state.history = work.key(&self.state.history, &identity(std::slice::from_ref(&layer)));
        self.state.layers.extend(Some(layer).filter(|layer| !layer.blobs.is_empty()));
        Ok(())
    }

    async fn execute(
        &mut self,
        work: &Work<'_>,
        files: Option<Section>,
        left: &'a [Step],
    ) -> Result<Bundle> {
        let vm = match self.vm.take() {
            Some(vm) => vm,
            None => {
                // Later there would be no room for their stages' VMs.
                for (stage, patterns, _) in copies(left) {
                    self.gathered_from(stage, patterns).await?;
                }
                self.has_workdir = false;
                self.builder.boot(&self.state.layers, true).await?
            }
        };
        let command = &work.command;
        if command.builtin() == Builtin::None && command.cwd != "/" && !self.has_workdir {
            vm.run(work::make_folder(&command.cwd, ""), None).await?;
            self.has_workdir = true;
        }
        let input = match work.files()? {
            Some(archive) => Some(Box::new(Cursor::new(archive)) as Feed),
            None => files.map(|files| Box::new(files) as Feed),
        };
        let changes = vm.run(command.clone(), input).await?;
        self.vm = Some(vm);
        self.builder.admit(&self.state.layers, changes).await
    }

    async fn fetch(&mut self, origin: &'a Origin) -> Result<Section> {
        let files = match origin {
            Origin::Stage(stage, patterns) => return self.gathered_from(*stage, patterns).await,
            Origin::Files(files) => files.clone(),
        };
        let file = (self.builder.options.scratch)()?;
        off_thread(move || {
            let mut writer = BufWriter::with_capacity(BUFFER_BYTES, &file);
            files.pack(&mut writer)?;
            writer.flush()?;
            Section::whole(file.try_clone()?)
        })
        .await
    }

    async fn gathered_from(&mut self, stage: usize, patterns: &'a [String]) -> Result<Section> {
        if !self.gathered.contains_key(&(stage, patterns)) {
            let vm = self.builder.boot(&self.earlier(stage)?.layers, false).await?;
            self.harvest(vm, stage).await?;
        }
        Ok(self.gathered[&(stage, patterns)].clone())
    }

    /// Takes all that the recipe copies from a stage, so that its VM is not needed again.
    async fn harvest(&mut self, vm: Vm<'a>, stage: usize) -> Result<()> {
        let recipe = self.recipe;
        let all = recipe.stages.iter().flat_map(|stage| copies(&stage.steps));
        for (_, patterns, title) in Vec::from_iter(all.filter(|copy| copy.0 == stage)) {
            let gather = builtin(
                Builtin::Gather,
                ["COPY"].into_iter().chain(patterns.iter().map(|text| &**text)),
            );
            let archive = vm
                .run(gather, None)
                .await
                .with_context(|| format!("can't read the files for {title}"))?;
            self.gathered.insert((stage, patterns), archive);
        }
        vm.kill().await
    }
}

/// The stage, the patterns and the title of each step that copies from a stage.
fn copies(steps: &[Step]) -> Vec<(usize, &[String], &str)> {
    let copies = steps.iter().filter_map(|step| match &step.action {
        Action::Copy { from: Origin::Stage(stage, patterns), .. } => {
            Some((*stage, &**patterns, &*step.title))
        }
        _ => None,
    });
    copies.collect()
}
