//! Several local fleets, each a region.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use mayfly_client::{Client, Config};
use mayfly_proto::durable;
use mayfly_proto::id::RegionName;

use super::{Fleet, Shape};

pub fn region_dir(dir: &Path, region: &RegionName) -> PathBuf {
    dir.join(format!("region-{region}"))
}

impl Fleet {
    /// Returns once they are ready, and see each other. The first is the home.
    pub async fn start_regions(
        &mut self,
        shape: &Shape,
        names: &[RegionName],
    ) -> Result<Vec<Config>> {
        let mut configs = Vec::new();
        for (place, name) in names.iter().enumerate() {
            ensure!(!names[..place].contains(name), "the region {name} is named twice");
            durable::make_private_folder(&region_dir(&self.dir, name))?;
            self.region = Some(name.clone());
            configs.push(self.start_one(shape, configs.first()).await?);
        }
        for config in &configs {
            let client = Client::new(config)?;
            let is_linked = async || {
                let regions = client.list_regions().await?;
                let sees = |name: &RegionName| {
                    regions.iter().any(|one| one.name == name.as_str() && one.has_leader)
                };
                Ok(names.iter().all(sees))
            };
            self.wait_until(is_linked).await?;
        }
        Ok(configs)
    }

    /// The token that founds the region that is being started, unless the home has it already.
    pub(super) async fn charter(&mut self, home: &Config) -> Result<Option<String>> {
        let (home, name) = (Client::new(home)?, self.region.clone().expect("it has a home"));
        let invite = async {
            if home.list_regions().await?.iter().any(|listed| listed.name == name.as_str()) {
                return Ok(None);
            }
            Ok(Some(home.create_region_token(&name, None).await?))
        };
        self.unless_a_node_fails(invite).await?
    }
}
