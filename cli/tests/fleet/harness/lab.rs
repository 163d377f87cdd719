//! Fleets with an internet of their own: one that the containment tests share, and one for clients.

use std::fs;
use std::ops::Deref;
use std::sync::{Mutex, OnceLock, PoisonError, RwLock};

use super::{Fleet, Internet, Site, User, as_root};

type Place = OnceLock<Result<Lab, String>>;

static LAB: Place = OnceLock::new();
static TURNS: RwLock<()> = RwLock::new(());
static CLIENTS_LAB: Place = OnceLock::new();
static CLIENTS_TURNS: Mutex<()> = Mutex::new(());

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
        as_root(|| {
            let _turn = TURNS.read().unwrap_or_else(PoisonError::into_inner);
            Self::run(&LAB, 2, test);
        });
    }

    pub fn exclusive(test: impl FnOnce(&Self, Site)) {
        as_root(|| {
            let _turn = TURNS.write().unwrap_or_else(PoisonError::into_inner);
            Self::run(&LAB, 2, test);
        });
    }

    /// For a client's suite, which has the fleet to itself and may hold many VMs at once.
    pub fn for_clients(test: impl FnOnce(&Self, Site)) {
        as_root(|| {
            let _turn = CLIENTS_TURNS.lock().unwrap_or_else(PoisonError::into_inner);
            Self::run(&CLIENTS_LAB, 32, test);
        });
    }

    fn run(place: &'static Place, cpus: u32, test: impl FnOnce(&Self, Site)) {
        // A static is never dropped.
        extern "C" fn clean_up() {
            for lab in [&LAB, &CLIENTS_LAB].into_iter().filter_map(OnceLock::get).flatten() {
                lab.fleet.clean_up();
                let _ = fs::remove_dir_all(lab.internet.path(""));
            }
        }
        let lab = place.get_or_init(|| {
            // SAFETY: the handler is a plain function, and can't unwind.
            unsafe { libc::atexit(clean_up) };
            let internet = Internet::start();
            // Most tests use the root profile, so VMs that were kept warm would only cost time.
            let fleet = Fleet::try_start(cpus, &format!("--pool 0 {}", internet.options()))?;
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
