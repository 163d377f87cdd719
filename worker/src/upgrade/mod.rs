//! Obeys the scheduler's orders on which versions to run, one try at a time.
//!
//! ```text
//! guest kernel:  fetch ─► unpack ───────────────► gate ─► bake ─► warm ─► switch ─► answer
//! Firecracker:   fetch ─► install ──────────────► gate ─► bake ─► warm ───────────► answer
//! host kernel:   fetch ─► install ─► reboot ────► gate ─► bake ─► warm ─► confirm ► answer
//! ```
//!
//! A failure is answered too. A restart takes the try up again, and a try that is no longer wanted
//! is dropped at any step but an install and its reboot.

pub mod host;
mod ledger;
mod package;
mod platform;
mod trial;

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use mayfly_proto::fleet::{Software, Upgraded, Wanted};
use mayfly_proto::limits::MAX_REASON_BYTES;
use mayfly_proto::software::check_version;
use mayfly_proto::types::Part;
use tokio::sync::watch;
use tokio::time::sleep;

use self::host::Installer;
pub use self::ledger::Ledger;
use self::ledger::Try;
pub use self::platform::Platform;
use crate::host::boot_id;
use crate::image::Kernel;
use crate::jail::Share;
use crate::pool::Hold;
use crate::sandbox::life::Surroundings;

/// A try that kills the worker must not do so for ever.
const MAX_STARTS: u32 = 5;
const REBOOT_LIMIT: Duration = Duration::from_secs(1800);

pub struct Upgrader {
    path: PathBuf,
    ledger: watch::Sender<Ledger>,
    installer: Installer,
}

impl Upgrader {
    pub fn new(path: PathBuf, ledger: Ledger, installer: Installer) -> Self {
        Self { path, ledger: watch::Sender::new(ledger), installer }
    }

    pub fn answers(&self) -> Vec<Upgraded> {
        self.ledger.borrow().answers()
    }

    pub fn obey(&self, software: Software, around: &Surroundings) {
        around.platform.send_if_modified(|platform| {
            let known = std::mem::replace(&mut platform.revocations, software.revocations.clone());
            known != platform.revocations
        });
        around.pool.review();
        self.record_or_remember(|ledger| ledger.take_in(software));
    }

    /// Changes nothing unless it can be made durable.
    fn record(&self, change: impl FnOnce(&mut Ledger)) -> Result<()> {
        let mut written = Ok(());
        self.ledger.send_if_modified(|ledger| {
            let mut changed = ledger.clone();
            change(&mut changed);
            written = changed.write(&self.path);
            written.as_ref().map(|()| *ledger = changed).is_ok()
        });
        written
    }

    /// For what must take effect even if the disk is full.
    fn record_or_remember(&self, change: impl FnOnce(&mut Ledger)) {
        self.ledger.send_if_modified(|ledger| {
            let before = ledger.clone();
            change(ledger);
            let has_changed = *ledger != before;
            if has_changed && let Err(error) = ledger.write(&self.path) {
                tracing::error!("a restart would forget what the fleet has ordered: {error:#}");
            }
            has_changed
        });
    }

    pub async fn run(&self, around: &Surroundings) -> Infallible {
        if boot_id().is_ok_and(|boot| boot == self.ledger.borrow().rebooting) {
            let _suspended = around.pool.suspend().await;
            tracing::error!("{}", self.await_reboot().await);
        }
        loop {
            let mut ledger = self.ledger.subscribe();
            let next = ledger.wait_for(|ledger| ledger.next().is_some()).await;
            let Some(next) = next.ok().and_then(|ledger| ledger.next().cloned()) else { continue };
            let Wanted { serial, version, .. } = &next.wanted;
            let what = format!("the {} {version}", next.wanted.part().name());
            let failure = match self.make(&next, around).await {
                Ok(()) => {
                    tracing::info!("{what} has passed its gate");
                    String::new()
                }
                Err(error) => {
                    tracing::warn!("can't change to {what}: {error:#}");
                    format!("{:.MAX_REASON_BYTES$}", format!("{error:#}"))
                }
            };
            self.record_or_remember(|ledger| {
                ledger.note(&next.wanted, |one| one.failure = Some(failure.clone()));
            });
            if self.ledger.borrow().find(&next.wanted).is_some() {
                let answer = Upgraded { serial: *serial, failure };
                around.news.post(|report| report.upgraded.push(answer));
            }
            let (ledger, kernels) = (self.ledger.borrow().clone(), Arc::clone(&around.kernels));
            let tidied = crate::blocking(move || kernels.keep_only(&ledger.kernels_to_keep()));
            if let Err(error) = tidied.await {
                tracing::warn!("can't delete a guest kernel that is no longer needed: {error:#}");
            }
        }
    }

    async fn make(&self, Try { wanted, starts, .. }: &Try, around: &Surroundings) -> Result<()> {
        let (part, pool) = (wanted.part(), &around.pool);
        ensure!(Part::try_from(wanted.part).is_ok(), "this release does not know that part");
        check_version(&wanted.version)?;
        ensure!(*starts < MAX_STARTS, "the worker restarted {starts} times while it tried");
        self.record(|ledger| ledger.note(wanted, |one| one.starts += 1))?;
        refuse_revoked(wanted, around)?;
        let suspended = match part {
            Part::GuestKernel => None,
            _ => self.install(wanted, around).await?,
        };
        self.while_wanted(wanted, async {
            // A worker whose host has changed is empty, and has nobody to give way to.
            let (kernel, share) = match part {
                Part::GuestKernel => (obtain_kernel(wanted, around).await?, Share::Background),
                _ => (pool.serving(), Share::Full),
            };
            trial::pass_gate(pool, &kernel, &wanted.check, share).await?;
            // A start command is a user's code, and another part may be revoked still.
            let is_barred = around.platform.borrow().revocation(&kernel.version).is_some();
            let kinds =
                if is_barred { Vec::new() } else { trial::bake_kinds(pool, &kernel, share).await };
            drop(suspended);
            let _warm = pool.warm(&kernel, kinds).await;
            refuse_revoked(wanted, around)?;
            self.switch(kernel, around)
        })
        .await?;
        self.installer.confirm(part).await
    }

    async fn while_wanted<T>(
        &self,
        wanted: &Wanted,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let mut ledger = self.ledger.subscribe();
        let dropped = async { drop(ledger.wait_for(|ledger| ledger.find(wanted).is_none()).await) };
        tokio::select! {
            biased;
            () = dropped => bail!("it is no longer wanted"),
            done = work => done,
        }
    }

    fn switch(&self, kernel: Arc<Kernel>, around: &Surroundings) -> Result<()> {
        let old = around.pool.serving();
        if kernel != old {
            self.record(|ledger| {
                (ledger.kernel, ledger.previous) = (kernel.version.clone(), old.version.clone());
            })?;
            around.pool.switch(kernel)?;
            announce(around);
        }
        Ok(())
    }

    /// Returns only once the version runs. The pool stays empty until the hold is dropped.
    async fn install(&self, wanted: &Wanted, around: &Surroundings) -> Result<Option<Hold>> {
        let (part, version, boot) = (wanted.part(), &wanted.version, boot_id()?);
        let running = || around.platform.borrow().info.version_of(part).to_owned();
        if running() == *version {
            return Ok(None);
        }
        let earlier = self.ledger.borrow().find(wanted).map(|one| one.installed_in.clone());
        ensure!(
            part != Part::HostKernel || earlier.is_none_or(|it| it.is_empty() || it == boot),
            "the host came back on {}, and not on {version}; see its console for why",
            running()
        );
        let prepare = async {
            let file = match &wanted.package {
                Some(package) => Some(package::fetch(package, around).await?),
                None => None,
            };
            Ok((file, around.pool.suspend().await))
        };
        let (file, suspended) = self.while_wanted(wanted, prepare).await?;
        self.record(|ledger| ledger.note(wanted, |one| one.installed_in.clone_from(&boot)))?;
        let installed = self.installer.install(part, version, file).await;
        announce(around);
        installed?;
        if part == Part::HostKernel {
            self.record_or_remember(|ledger| ledger.rebooting = boot);
            return Err(self.await_reboot().await);
        }
        ensure!(running() == *version, "what was installed calls itself {}", running());
        Ok(Some(suspended))
    }

    /// Any answer would put the worker back in service, for the reboot to kill its tasks.
    async fn await_reboot(&self) -> anyhow::Error {
        sleep(REBOOT_LIMIT).await;
        self.record_or_remember(|ledger| ledger.rebooting.clear());
        anyhow!("the host was told to reboot, and has not done so in {REBOOT_LIMIT:?}")
    }
}

fn refuse_revoked(wanted: &Wanted, around: &Surroundings) -> Result<()> {
    let platform = around.platform.borrow();
    let revocation =
        platform.revocations.iter().find(|it| it.covers(wanted.part(), &wanted.version));
    revocation.map_or(Ok(()), |revocation| bail!(revocation.explanation()))
}

async fn obtain_kernel(wanted: &Wanted, around: &Surroundings) -> Result<Arc<Kernel>> {
    let (kernels, known) = (Arc::clone(&around.kernels), around.kernels.find(&wanted.version));
    let Some(package) = wanted.package.clone() else {
        return known.context("the fleet's store lacks it; add it with `mayfly kernel add`");
    };
    ensure!(package.version == wanted.version, "its package is of {}", package.version);
    // A version that was removed from the store may have come back as another file.
    let is_right = |kernel: &Arc<Kernel>| {
        kernel.image.digest == package.sha256
            || *kernel == kernels.built_in
            || *kernel == around.pool.serving()
    };
    if let Some(kernel) = known.ok().filter(is_right) {
        return Ok(kernel);
    }
    let file = package::fetch(&package, around).await?;
    package::in_background(move || kernels.add(&package, file)).await
}

/// Tells the scheduler what runs now, if that has changed.
fn announce(around: &Surroundings) {
    let (kernel, factory) = (around.pool.serving(), &around.pool.factory);
    let has_changed = around.platform.send_if_modified(|Platform { info, .. }| {
        let before = info.clone();
        info.kernel.clone_from(&kernel.version);
        (info.vmm_version, info.machine) = (factory.driver.version(), factory.machine());
        *info != before
    });
    if has_changed {
        let info = around.platform.borrow().info.clone();
        around.news.post(|report| report.info = Some(info));
    }
}
