//! `mayfly e2b interpreter`: builds the template that `run_code` needs, from sources in this binary.

mod inputs;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_builder::Options;
use mayfly_builder::recipe::{Action, Base, Files, Origin, Recipe, Stage, Step};
use mayfly_client::millis;
use mayfly_gateway::{INTERPRETER_PORT, Shape};
use mayfly_proto::types::{Egress, Profile, Spec, Template};

use self::inputs::{Sources, Wheels};
use crate::template::watch_until_signal;
use crate::{connect, files, terminal};

const NAME: &str = "code-interpreter-v1";
const FOLDER: &str = "/opt/mayfly";
const SHAPE: Shape = Shape { cpus: 1, memory_mib: 1024, disk_mib: 4096 };
/// These two leave room for a busy, emulated worker.
const STEP_TIMEOUT: Duration = Duration::from_secs(3600);
const READY_TIMEOUT: Duration = Duration::from_secs(600);

macro_rules! embedded {
    ($($path:literal),* $(,)?) => { &[$(($path, include_str!($path))),*] };
}

const REQUIREMENTS: Sources = Sources(embedded!["requirements.txt"]);
const SERVER: Sources = Sources(embedded![
    "serve",
    "mayfly_interpreter/__init__.py",
    "mayfly_interpreter/__main__.py",
    "mayfly_interpreter/context.py",
    "mayfly_interpreter/kernel.py",
    "mayfly_interpreter/nursery.py",
    "mayfly_interpreter/randomness.py",
    "mayfly_interpreter/results.py",
    "mayfly_interpreter/server.py",
    "mayfly_interpreter/shell.py",
    "mayfly_interpreter/wire.py",
]);

#[derive(clap::Args)]
pub struct Args {
    /// Take the packages from the wheels in this folder, and use no network [default: from @pypi]
    #[arg(long, value_name = "DIR")]
    wheels: Option<PathBuf>,
    /// Only print the pinned packages, for `pip download`
    #[arg(long, exclusive = true)]
    requirements: bool,
    /// Run every step again, and copy `base` anew
    #[arg(long)]
    no_cache: bool,
}

impl Args {
    pub async fn run(self) -> Result<()> {
        if self.requirements {
            return terminal::print_line(REQUIREMENTS.0[0].1.trim_end());
        }
        let client = &connect::client()?;
        let recipe = self.recipe()?;
        let pypi = Egress { allow: vec!["@pypi".into()], ..Egress::default() };
        let spec = Spec {
            profile: Profile::Root.into(),
            egress: self.wheels.is_none().then_some(pypi),
            ..SHAPE.spec()
        };
        let options = Options {
            spec: spec.resolved()?,
            step_timeout: STEP_TIMEOUT,
            no_cache: self.no_cache,
            scratch: files::scratch,
        };
        watch_until_signal(client, options, async |builder| {
            let template = Template {
                // As at E2B, cells run as root and commands as `user`.
                start: shell(&format!("exec sudo --preserve-env --set-home {FOLDER}/serve")),
                ready: shell(&format!("sleep 1; curl -fs 127.0.0.1:{INTERPRETER_PORT}/health")),
                ready_timeout_ms: millis(Some(READY_TIMEOUT)),
                ..builder.build(&recipe).await?
            };
            builder.publish(&NAME.parse()?, template, "mayfly e2b interpreter").await
        })
        .await?;
        terminal::print_line(NAME)
    }

    fn recipe(&self) -> Result<Recipe> {
        let mut steps = vec![copy("the list of packages", REQUIREMENTS, "")];
        // Compiling every module would take longer than all the rest. The last step does those in use.
        let mut install =
            "pip install --quiet --root-user-action ignore --no-cache-dir --no-compile \
            --no-deps --only-binary :all: --requirement requirements.txt"
                .to_owned();
        if let Some(folder) = &self.wheels {
            let wheels = Wheels::find(folder)
                .with_context(|| format!("can't use the wheels in {}", folder.display()))?;
            steps.push(copy("the wheels", wheels, "wheels/"));
            install += " --no-index --find-links wheels && rm -r wheels";
        }
        // Python searches a user's folder of packages only if it is there at the start.
        let user_site = "runuser -u user -- sh -c 'mkdir -p \"$(python3 -m site --user-site)\"'";
        steps.extend([
            run("install the packages", &format!("{install} && {user_site}")),
            copy("the server", SERVER, ""),
            run(
                "compile what it imports",
                "python3 -c 'from mayfly_interpreter import kernel, server; kernel.Kernel()'",
            ),
            Step { title: "set its size".into(), action: Action::Labels(SHAPE.labels()) },
            Step { title: "set its user".into(), action: Action::User("user".into()) },
        ]);
        Ok(Recipe { stages: vec![Stage { base: Base::Builtin, steps }] })
    }
}

fn shell(line: &str) -> Vec<String> {
    ["/bin/sh", "-c", line].map(Into::into).into()
}

fn run(title: &str, line: &str) -> Step {
    let argv = shell(&format!("cd {FOLDER} && {line}"));
    Step { title: title.into(), action: Action::Run { argv, args: [].into(), script: None } }
}

fn copy(what: &str, files: impl Files + 'static, below: &str) -> Step {
    let (from, to) = (Origin::Files(Arc::new(files)), format!("{FOLDER}/{below}"));
    let action = Action::Copy { from, to, owner: String::new(), mode: String::new() };
    Step { title: format!("copy {what}"), action }
}
