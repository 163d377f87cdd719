//! `mayfly kernel`: the kernels and releases of Firecracker that the fleet has, runs or shuns.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use mayfly_builder::LocalPackage;
use mayfly_client::Client;
use mayfly_proto::public::Version;
use mayfly_proto::software::check_version;
use mayfly_proto::types::{Part, Revocation};
use mayfly_worker::host;
use serde::Serialize;

use crate::listing::{Listing, Row, brief};
use crate::{connect, files, terminal, units};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Action {
    /// Store a kernel or a release of Firecracker for rollouts, and print its version
    Add(Add),
    /// List each version, with what runs on it and whether it is behind
    List(Listing),
    /// Delete a stored version that no worker runs
    Remove {
        #[arg(value_parser = version)]
        version: String,
    },
    /// Start nothing more on a version, and stop what still runs on it at a deadline; this can't be undone
    Revoke {
        #[arg(value_parser = version)]
        version: String,
        /// Why, such as a CVE; callers whose work is stopped are told
        #[arg(long, value_parser = NonEmptyStringValueParser::new())]
        reason: String,
        /// How long its tasks have to finish; 0s stops them now
        #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = units::duration_or_zero)]
        deadline: Duration,
        /// Revoke a kernel in only one of its two uses
        #[arg(long, value_enum)]
        only: Option<Use>,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Use {
    Guest,
    Host,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").required(true))]
pub struct Add {
    /// A linux-image package from Debian, which serves guests and hosts
    #[arg(group = "source", value_name = "FILE.deb")]
    package: Option<PathBuf>,
    /// A kernel for guests, as a bzImage or an ELF file
    #[arg(long, group = "source", value_name = "VMLINUZ", requires = "modules")]
    image: Option<PathBuf>,
    /// That kernel's lib/modules/VERSION
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["package", "firecracker"])]
    modules: Option<PathBuf>,
    /// A release's .tgz, or a folder that holds `firecracker` and `jailer`
    #[arg(long, group = "source", value_name = "PATH")]
    firecracker: Option<PathBuf>,
}

pub fn version(text: &str) -> Result<String> {
    check_version(text)?;
    Ok(text.into())
}

/// As JSON and options spell it.
pub fn part_name(part: Part) -> &'static str {
    match part {
        Part::GuestKernel => "guest-kernel",
        Part::HostKernel => "host-kernel",
        Part::Firecracker => "firecracker",
    }
}

pub async fn run(action: Action) -> Result<ExitCode> {
    let client = connect::client()?;
    match action {
        Action::Add(add) => {
            let package = add.read()?;
            package
                .store(&client)
                .await
                .with_context(|| format!("can't add {}", package.version))?;
            terminal::complain(format_args!("its SHA-256 is {}", package.sha256));
            terminal::print_line(&package.version)?;
        }
        Action::List(listing) => {
            listing.print(&Vec::from_iter(
                client.list_versions().await?.into_iter().map(VersionRow::from),
            ))?;
        }
        Action::Remove { version } => {
            // The fleet takes the removal of an unknown version for a repeated request.
            let is_stored = |known: &Version| known.version == version && known.package.is_some();
            ensure!(
                client.list_versions().await?.iter().any(is_stored),
                "{version} is not stored; `mayfly kernel list` shows what is"
            );
            client.remove_package(&version).await?;
        }
        Action::Revoke { version, reason, deadline, only } => {
            // A slip would otherwise pass for a patch, and leave the real version running.
            let versions = client.list_versions().await?;
            ensure!(
                versions.iter().any(|known| known.version == version),
                "the fleet knows no version {version}; write it as `mayfly kernel list` does"
            );
            let part = only.map(|only| match only {
                Use::Guest => Part::GuestKernel.into(),
                Use::Host => Part::HostKernel.into(),
            });
            let revocation =
                Revocation { version, parts: Vec::from_iter(part), reason, deadline_unix_ms: 0 };
            report(&client, &client.revoke(revocation, deadline).await?).await?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Add {
    fn read(self) -> Result<LocalPackage> {
        match (self.package, self.image.zip(self.modules), self.firecracker) {
            (Some(deb), ..) => LocalPackage::debian_kernel(&deb),
            (_, Some((image, modules)), _) => {
                LocalPackage::loose_kernel(&image, &modules, files::scratch)
            }
            (.., Some(folder)) if folder.is_dir() => loose_firecracker(&folder),
            (.., release) => {
                LocalPackage::firecracker_release(&release.expect("one source is required"))
            }
        }
    }
}

fn loose_firecracker(folder: &Path) -> Result<LocalPackage> {
    let version = host::firecracker_version(&std::path::absolute(folder.join("firecracker"))?)?;
    LocalPackage::loose_firecracker(
        folder,
        version.trim_start_matches("Firecracker ").into(),
        files::scratch,
    )
}

async fn report(client: &Client, revocation: &Revocation) -> Result<()> {
    let (version, deadline) = (&revocation.version, units::show_time(revocation.deadline_unix_ms));
    terminal::complain(format_args!(
        "nothing new starts on {version}, and nothing runs on it after {deadline}"
    ));
    for known in client.list_versions().await? {
        if revocation.covers(known.part(), &known.version) && !known.workers.is_empty() {
            terminal::complain(format_args!(
                "it is the {} of {}, where nothing starts until `mayfly rollout start --{} VERSION` replaces it",
                known.part().name(),
                brief(&known.workers),
                part_name(known.part()),
            ));
        }
    }
    let nodes = client.list_nodes().await?.into_iter();
    let old =
        nodes.filter(|node| node.worker.as_ref().is_some_and(|info| info.host_kernel.is_empty()));
    let old = Vec::from_iter(old.map(|node| node.name));
    if !old.is_empty() {
        terminal::complain(format_args!(
            "upgrade Mayfly on {} before then: nobody knows their host kernels, and their sandboxes would be killed and not moved",
            brief(&old)
        ));
    }
    Ok(())
}

#[derive(Serialize)]
struct VersionRow {
    part: &'static str,
    version: String,
    state: &'static str,
    current: bool,
    behind: bool,
    workers: Vec<String>,
    running: u32,
    saved: u32,
    sha256: Option<String>,
    bytes: Option<u64>,
    revoked: Option<RevocationRow>,
}

#[derive(Serialize)]
struct RevocationRow {
    reason: String,
    deadline: String,
}

impl From<Version> for VersionRow {
    fn from(known: Version) -> Self {
        let is_used = !known.workers.is_empty() || known.running > 0 || known.saved > 0;
        Self {
            part: part_name(known.part()),
            state: match () {
                () if known.revocation.is_some() => "revoked",
                () if known.current => "current",
                () if !is_used => "unused",
                () if known.behind => "behind",
                () => "in use",
            },
            version: known.version,
            current: known.current,
            behind: known.behind,
            workers: known.workers,
            running: known.running,
            saved: known.saved,
            bytes: known.package.as_ref().and_then(|package| Some(package.bundle.as_ref()?.bytes)),
            sha256: known.package.map(|package| package.sha256),
            revoked: known.revocation.map(|Revocation { reason, deadline_unix_ms, .. }| {
                RevocationRow { reason, deadline: units::show_time(deadline_unix_ms) }
            }),
        }
    }
}

impl Row for VersionRow {
    const HEADINGS: &[&str] =
        &["PART", "VERSION", "STATE", "WORKERS", "RUNNING", "SAVED", "SHA256", "REVOKED"];

    fn cells(&self) -> Vec<String> {
        let revoked = |RevocationRow { reason, deadline }: &_| format!("{reason}, by {deadline}");
        vec![
            self.part.into(),
            self.version.clone(),
            self.state.into(),
            brief(&self.workers),
            self.running.to_string(),
            self.saved.to_string(),
            format!("{:.12}", self.sha256.as_deref().unwrap_or_default()),
            self.revoked.as_ref().map(revoked).unwrap_or_default(),
        ]
    }
}
