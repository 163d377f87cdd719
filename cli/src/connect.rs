//! The fleet that the environment names.

use anyhow::{Context, Result};
use mayfly_client::{Client, Config};

pub fn client() -> Result<Client> {
    Ok(Client::new(&config()?)?)
}

pub fn config() -> Result<Config> {
    Config::from_env()?.context(
        "MAYFLY_URL is not set; set it to a fleet's URL, or start a local fleet with `mayfly dev` \
         and source its env file",
    )
}
