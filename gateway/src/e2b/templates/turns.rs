//! A bounded queue for work that costs the gateway itself, of which no tenant can take all.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tonic::Status;

#[derive(Clone, Copy)]
pub struct Share {
    pub at_once: usize,
    /// With those that wait.
    pub in_all: usize,
}

pub struct Turns {
    what: &'static str,
    of_tenant: Share,
    of_gateway: Share,
    /// Each place holds one reference to this, and one to its tenant's.
    all: Arc<Semaphore>,
    tenants: Mutex<HashMap<String, Weak<Semaphore>>>,
}

pub struct Place {
    tenant: Arc<Semaphore>,
    all: Arc<Semaphore>,
}

impl Turns {
    pub fn new(what: &'static str, of_tenant: Share, of_gateway: Share) -> Self {
        let all = Arc::new(Semaphore::new(of_gateway.at_once));
        Self { what, of_tenant, of_gateway, all, tenants: Mutex::default() }
    }

    pub fn join(&self, tenant: &str) -> Result<Place, Status> {
        let mut tenants = self.tenants.lock();
        tenants.retain(|_, own| own.strong_count() > 0);
        let own = tenants.get(tenant).and_then(Weak::upgrade);
        let own = own.unwrap_or_else(|| Arc::new(Semaphore::new(self.of_tenant.at_once)));
        for (held, Share { in_all, .. }, whose) in
            [(&own, self.of_tenant, "tenant"), (&self.all, self.of_gateway, "gateway")]
        {
            if Arc::strong_count(held) > in_all {
                return Err(Status::resource_exhausted(format!(
                    "the {whose} has its maximum number of concurrent {}, {in_all}; try again later",
                    self.what
                )));
            }
        }
        tenants.insert(tenant.into(), Arc::downgrade(&own));
        Ok(Place { tenant: own, all: self.all.clone() })
    }
}

impl Place {
    /// For work that takes its turns itself, in this order.
    pub fn semaphores(self) -> Vec<Arc<Semaphore>> {
        vec![self.tenant, self.all]
    }

    /// The tenant's comes first, so that its backlog is not ahead of other tenants.
    pub async fn turn(&self) -> [SemaphorePermit<'_>; 2] {
        [self.tenant.acquire().await, self.all.acquire().await]
            .map(|permit| permit.expect("nothing closes it"))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn work_waits_for_a_turn_and_is_refused_only_past_the_queue() {
        let shares = (Share { at_once: 1, in_all: 2 }, Share { at_once: 2, in_all: 4 });
        let turns = Turns::new("builds", shares.0, shares.1);
        let refusal = |tenant| turns.join(tenant).err().unwrap().message().to_owned();
        let [first, second, other] = ["a", "a", "b"].map(|tenant| turns.join(tenant).unwrap());
        assert!(refusal("a").starts_with("the tenant has"));
        let third = turns.join("c").unwrap();
        assert!(refusal("d").starts_with("the gateway has"));

        let running = first.turn().now_or_never().unwrap();
        assert!(second.turn().now_or_never().is_none());
        let _also_running = other.turn().now_or_never().unwrap();
        assert!(third.turn().now_or_never().is_none());
        drop(running);
        drop(first);
        assert!(second.turn().now_or_never().is_some() && turns.join("a").is_ok());
    }
}
