//! The list of regions. Changing it needs the `admin` scope.

use std::time::Duration;

use mayfly_proto::id::{RegionName, random_text};
use mayfly_proto::public::{RegionInfo, RegionRequest, RegionTokenRequest};
use mayfly_proto::types::Empty;

use crate::{Client, Error, millis};

impl Client {
    pub async fn list_regions(&self) -> Result<Vec<RegionInfo>, Error> {
        Ok(self.retry(|mut rpc| async move { rpc.list_regions(Empty {}).await }).await?.regions)
    }

    pub async fn create_region_token(
        &self,
        name: &RegionName,
        lifetime: Option<Duration>,
    ) -> Result<String, Error> {
        let (name, lifetime_ms) = (name.to_string(), millis(lifetime));
        let request = &RegionTokenRequest { name, secret: random_text(32), lifetime_ms };
        let made =
            self.retry(|mut rpc| async move { rpc.create_region_token(request.clone()).await });
        Ok(made.await?.token)
    }

    pub async fn remove_region(&self, name: &RegionName) -> Result<(), Error> {
        let request = &RegionRequest { name: name.to_string() };
        self.retry(|mut rpc| async move { rpc.remove_region(request.clone()).await })
            .await
            .map(drop)
    }
}
