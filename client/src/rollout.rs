//! Kernels and releases of Firecracker, and the rollouts that change them. All need the `admin` scope.

use std::time::Duration;

use mayfly_proto::public::steer_rollout_request::Action;
use mayfly_proto::public::{
    RevokeRequest, Rollout, RolloutPlan, RolloutRequest, StartRolloutRequest, SteerRolloutRequest,
    Version, VersionRequest,
};
use mayfly_proto::types::{Empty, Package, Revocation};

use crate::calls::or_fresh;
use crate::{Client, Error, millis};

impl Client {
    /// Its bundle comes from [`Self::put_bundle`].
    pub async fn add_package(&self, package: &Package) -> Result<(), Error> {
        self.retry(|mut rpc| async move { rpc.add_package(package.clone()).await }).await.map(drop)
    }

    pub async fn remove_package(&self, version: &str) -> Result<(), Error> {
        let request = &VersionRequest { version: version.into() };
        self.retry(|mut rpc| async move { rpc.remove_package(request.clone()).await })
            .await
            .map(drop)
    }

    pub async fn list_versions(&self) -> Result<Vec<Version>, Error> {
        Ok(self.retry(|mut rpc| async move { rpc.list_versions(Empty {}).await }).await?.versions)
    }

    pub async fn revoke(
        &self,
        revocation: Revocation,
        deadline: Duration,
    ) -> Result<Revocation, Error> {
        let request =
            &RevokeRequest { revocation: Some(revocation), deadline_ms: millis(Some(deadline)) };
        self.retry(|mut rpc| async move { rpc.revoke(request.clone()).await }).await
    }

    /// It goes through the regions in order. With none, it goes through all.
    pub async fn start_rollout(
        &self,
        plan: RolloutPlan,
        regions: Vec<String>,
        dry_run: bool,
    ) -> Result<Rollout, Error> {
        let request = &StartRolloutRequest {
            idempotency_key: or_fresh(None),
            plan: Some(plan),
            dry_run,
            regions,
        };
        self.retry(|mut rpc| async move { rpc.start_rollout(request.clone()).await }).await
    }

    /// With an empty id, the latest.
    pub async fn get_rollout(&self, id: &str) -> Result<Rollout, Error> {
        let request = &RolloutRequest { id: id.into() };
        self.retry(|mut rpc| async move { rpc.get_rollout(request.clone()).await }).await
    }

    pub async fn steer_rollout(&self, id: &str, action: Action) -> Result<Rollout, Error> {
        let request = &SteerRolloutRequest { id: id.into(), action: action.into() };
        self.retry(|mut rpc| async move { rpc.steer_rollout(request.clone()).await }).await
    }
}
