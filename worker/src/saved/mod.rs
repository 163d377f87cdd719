//! VMs at rest. Memory and disk are each a base and a chain of patches in the blob store.
//!
//! ```text
//! a baked snapshot ─► base, stored once ─► + what one VM changed ─► + what its copy changed ─► ...
//! ```

mod parcel;
mod patch;

use std::collections::HashMap;
use std::fs::{File, Permissions};
use std::io::BufReader;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_proto::id::random_text;
use mayfly_proto::limits::{MAX_IMAGE_BYTES, MIB};
use mayfly_proto::types::{Bundle, Saved, Spec};
use parking_lot::Mutex;
use tempfile::NamedTempFile;
use tokio::time::timeout;

pub use self::parcel::{Packer, Parcel};
use crate::blocking;
use crate::cache::{Cache, Keep, Parts};
use crate::link::Schedulers;
use crate::snapshot::{Snapshot, sparse};

/// A longer chain is stored anew as one patch.
const MAX_PATCHES: usize = 32;
const MAX_STATE_BYTES: u64 = 64 * MIB;
/// For each blob. A VM must not stand still for as long as an outage lasts.
const UPLOAD_LIMIT: Duration = Duration::from_secs(180);
const UPLOADS_AT_ONCE: usize = 4;

/// A stopped VM's files, each beside the one that it was restored from.
pub struct Remains {
    /// It has holes where the guest has not written.
    pub memory: (File, File),
    pub disk: (File, File),
    pub state: File,
    /// If it is an image that no other worker can make.
    pub root: Option<File>,
}

/// A saved VM, with those of its blobs that the store may lack.
pub struct Packed {
    pub saved: Saved,
    parcels: Vec<Parcel>,
}

/// Locked while it is being packed.
type Base = Arc<Mutex<Option<Bundle>>>;

pub struct Depot {
    pub cache: Arc<Cache>,
    /// Files that many VMs start from, by inode and time of writing.
    bases: Mutex<HashMap<(u64, SystemTime), Base>>,
}

fn key_of(patches: &[Bundle]) -> String {
    Vec::from_iter(patches.iter().map(|patch| patch.blobs.join(" "))).join(" + ") + " applied"
}

pub fn unpack(parts: Parts) -> Result<BufReader<zstd::Decoder<'static, BufReader<Parts>>>> {
    Ok(BufReader::with_capacity(128 << 10, zstd::Decoder::new(parts)?))
}

impl Depot {
    pub fn new(cache: Arc<Cache>) -> Arc<Self> {
        Arc::new(Self { cache, bases: Mutex::default() })
    }

    fn pack_patch(&self, new: &File, old: Option<&File>) -> Result<Parcel> {
        Parcel::pack(&self.cache, |packer| patch::write(new, old, packer))
    }

    /// The same file always gives the same blobs, so the store takes it only once.
    fn pack_base(&self, file: &File) -> Result<Parcel> {
        let meta = file.metadata()?;
        let known =
            Arc::clone(self.bases.lock().entry((meta.ino(), meta.modified()?)).or_default());
        let mut known = known.lock();
        let parcel = known
            .take()
            .and_then(|bundle| Parcel::find(&self.cache, bundle))
            .map_or_else(|| self.pack_patch(file, None), Ok)?;
        *known = Some(parcel.bundle.clone());
        Ok(parcel)
    }

    /// Comes before a VM is stopped, so that it does not wait for this the first time.
    pub fn pack_bases(&self, files: &[File]) -> Result<()> {
        files.iter().try_for_each(|file| self.pack_base(file).map(drop))
    }

    /// `saved` is what the VM was restored from, and has no patches if that was baked.
    pub fn pack(
        &self,
        mut saved: Saved,
        remains: Remains,
        commands: impl FnOnce(&mut Packer) -> Result<()>,
    ) -> Result<Packed> {
        let (mut parcels, mut new_bytes) = (Vec::new(), 0);
        let mut keep = |parcel: Parcel, is_new: bool| {
            new_bytes += if is_new { parcel.bundle.bytes } else { 0 };
            let bundle = parcel.bundle.clone();
            parcels.push(parcel);
            bundle
        };
        for (patches, (new, old)) in
            [(&mut saved.memory, remains.memory), (&mut saved.disk, remains.disk)]
        {
            if patches.is_empty() || patches.len() >= MAX_PATCHES {
                *patches = vec![keep(self.pack_base(&old)?, false)];
            }
            patches.push(keep(self.pack_patch(&new, Some(&old))?, true));
        }
        if let Some(root) = remains.root.filter(|_| saved.root.is_none()) {
            saved.root = Some(keep(self.pack_base(&root)?, false));
        }
        saved.state = Some(keep(self.pack_patch(&remains.state, None)?, true));
        saved.commands = Some(keep(Parcel::pack(&self.cache, commands)?, true));
        Ok(Packed { saved: Saved { new_bytes, ..saved }, parcels })
    }

    /// The file that the patches make. Copies of one VM share it, and its pages.
    async fn assemble(
        &self,
        patches: &[Bundle],
        most: u64,
        schedulers: &Schedulers,
    ) -> Result<File> {
        let make = |file: File| async move {
            let mut done = (1..patches.len())
                .rev()
                .find_map(|count| Some((count, self.cache.find(&key_of(&patches[..count]))?)));
            if done.is_none() && patches.len() > 1 {
                // Other VMs will come from the same base.
                done = Some((1, Box::pin(self.assemble(&patches[..1], most, schedulers)).await?));
            }
            let rest = self
                .cache
                .fetch(&patches[done.as_ref().map_or(0, |(count, _)| *count)..], schedulers)
                .await?;
            blocking(move || {
                done.map_or(Ok(()), |(_, start)| sparse::copy(&start, &file))?;
                rest.into_iter().try_for_each(|parts| patch::apply(unpack(parts)?, &file, most))
            })
            .await
        };
        self.cache.find_or_make(&key_of(patches), Keep::UntilRestart, make).await
    }

    pub async fn snapshot_of(
        &self,
        saved: &Saved,
        spec: &Spec,
        schedulers: &Schedulers,
    ) -> Result<Snapshot> {
        let files = tokio::try_join!(
            self.assemble(&saved.memory, spec.memory_mib * MIB, schedulers),
            self.assemble(saved.state.as_slice(), MAX_STATE_BYTES, schedulers),
            self.assemble(&saved.disk, spec.disk_mib * MIB, schedulers),
        );
        let (memory, state, disk) = files.context("can't assemble the saved VM")?;
        Ok(Snapshot { memory, state, disk, baked: None })
    }

    /// A snapshot that `bake` makes anew from the saved VM's disk.
    pub async fn reboot(
        &self,
        saved: &Saved,
        spec: &Spec,
        schedulers: &Schedulers,
        bake: impl AsyncFnOnce(&Snapshot) -> Result<()>,
    ) -> Result<Snapshot> {
        let source = self.assemble(&saved.disk, spec.disk_mib * MIB, schedulers).await?;
        let drafts = [self.cache.draft()?, self.cache.draft()?, self.cache.draft()?];
        // The VMM has a uid of its own. The folder keeps all others out.
        let share = |draft: &NamedTempFile| {
            draft
                .as_file()
                .set_permissions(Permissions::from_mode(0o666))
                .and_then(|()| draft.reopen())
        };
        let [memory, state, disk] = drafts.each_ref().map(share);
        let disk = blocking(move || {
            let disk = disk?;
            sparse::copy(&source, &disk)?;
            Ok(disk)
        })
        .await?;
        bake(&Snapshot { memory: memory?, state: state?, disk, baked: None }).await?;
        let [memory, state, disk] =
            drafts.map(|draft| self.cache.add(&random_text(26), draft, Keep::UntilRestart));
        Ok(Snapshot { memory: memory?, state: state?, disk: disk?, baked: None })
    }

    pub async fn root_of(&self, root: &Bundle, schedulers: &Schedulers) -> Result<File> {
        self.assemble(std::slice::from_ref(root), MAX_IMAGE_BYTES, schedulers)
            .await
            .context("can't assemble the saved VM's root")
    }
}

impl Packed {
    pub async fn store(self, schedulers: &Schedulers) -> Result<Saved> {
        let blobs = Vec::from_iter(
            self.parcels
                .into_iter()
                .flat_map(|parcel| parcel.bundle.blobs.into_iter().zip(parcel.files)),
        );
        let upload = |(digest, file): (String, File)| async move {
            timeout(UPLOAD_LIMIT, schedulers.upload(&digest, &file))
                .await
                .context("the blob store does not answer")?
        };
        stream::iter(blobs)
            .map(upload)
            .buffer_unordered(UPLOADS_AT_ONCE)
            .try_collect::<()>()
            .await?;
        Ok(self.saved)
    }
}
