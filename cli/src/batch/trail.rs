//! The region in which a batch was started, kept in the user's cache until the batch is closed.
//!
//! A region that is cut off can't say that it has a batch, and repeating the command would
//! otherwise run the same tasks in another.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use mayfly_proto::id::digest;
use mayfly_proto::public::CreateBatchRequest;
use mayfly_proto::wish::region_named_by;
use mayfly_worker::host::cache_dir;

use crate::connect;

pub struct Trail {
    name: String,
}

impl Trail {
    pub fn of(request: &CreateBatchRequest) -> Result<Self> {
        let CreateBatchRequest { content, idempotency_key, .. } = request;
        let key = connect::config()?.key;
        Ok(Self { name: digest(format!("{key}/{content}/{idempotency_key}")) })
    }

    fn file(&self) -> Result<PathBuf> {
        Ok(cache_dir()?.join("batches").join(&self.name))
    }

    /// Empty if there is none.
    pub fn region(&self) -> String {
        self.file().ok().and_then(|file| fs::read_to_string(file).ok()).unwrap_or_default()
    }

    pub fn leave(&self, batch: &str) -> Result<()> {
        let file = self.file()?;
        fs::create_dir_all(file.parent().expect("it is in a folder"))
            .and_then(|()| fs::write(&file, region_named_by(batch)))
            .with_context(|| format!("can't write {}", file.display()))
    }

    /// One that stays behind only has its region asked first.
    pub fn erase(self) {
        drop(self.file().map(fs::remove_file));
    }
}
