//! The fleet that the containment tests share, with its own internet.

use std::fs;
use std::ops::Deref;
use std::sync::{OnceLock, PoisonError, RwLock};

use super::{Fleet, Internet, Site, User, as_root};

static LAB: OnceLock<Result<Lab, String>> = OnceLock::new();
static TURNS: RwLock<()> = RwLock::new(());

/// It dereferences to its admin.
pub struct Lab {
    pub fleet: Fleet,
    pub internet: Internet,
    admin: User,
}

impl Deref for Lab {
    type Target = User;

    fn deref(&self) -> &User {
        &self.admin
    }
}

struct Turn(&'static Lab);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.fleet.show_logs_on_failure();
    }
}

impl Lab {
    /// For a test that disturbs nobody. It is given a site of its own.
    pub fn shared(test: impl FnOnce(&Self, Site)) {
        as_root(|| Self::run(TURNS.read().unwrap_or_else(PoisonError::into_inner), test));
    }

    pub fn exclusive(test: impl FnOnce(&Self, Site)) {
        as_root(|| Self::run(TURNS.write().unwrap_or_else(PoisonError::into_inner), test));
    }

    fn run<Guard>(_held: Guard, test: impl FnOnce(&Self, Site)) {
        // A static is never dropped.
        extern "C" fn clean_up() {
            if let Some(Ok(lab)) = LAB.get() {
                lab.fleet.clean_up();
                let _ = fs::remove_dir_all(lab.internet.path(""));
            }
        }
        let lab = LAB.get_or_init(|| {
            // SAFETY: the handler is a plain function, and can't unwind.
            unsafe { libc::atexit(clean_up) };
            let internet = Internet::start();
            // Most tests use the root profile, so VMs that were kept warm would only cost time.
            let fleet = Fleet::try_start(&format!("--pool 0 {}", internet.options()))?;
            Ok(Self { admin: fleet.admin(), fleet, internet })
        });
        let turn = Turn(lab.as_ref().unwrap_or_else(|log| panic!("{log}")));
        turn.0.internet.enter();
        test(turn.0, turn.0.internet.site());
    }

    /// A new tenant, who may be root and may ask for these space-separated rules.
    pub fn tenant_within(&self, name: &str, ceiling: &str, options: &str) -> User {
        let tenant = self.tenant(name, options);
        self.grant(name, "root");
        self.set_ceiling(name, ceiling);
        tenant
    }
}
