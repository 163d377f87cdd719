//! VMs at rest. Memory and disk are each a base and a chain of patches in the blob store.
//!
//! ```text
//! a baked snapshot ─► base, stored once ─► + what one VM changed ─► + what its copy changed ─► ...
//! ```

mod kept;
mod parcel;
mod patch;

use std::collections::HashMap;
use std::fs::{File, Permissions};
use std::io::{BufReader, Write};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_proto::id::random_text;
use mayfly_proto::limits::{MAX_IMAGE_BYTES, MIB};
use mayfly_proto::types::{Bundle, Saved, Spec};
use parking_lot::Mutex;
use tempfile::NamedTempFile;
use tokio::time::timeout;

pub use self::kept::{Kept, Unstored};
use self::parcel::Parcel;
use crate::blocking;
use crate::cache::{Cache, Keep, Parts};
use crate::link::Schedulers;
use crate::snapshot::{Snapshot, sparse};

/// A longer chain is stored anew as one patch.
const MAX_PATCHES: usize = 32;
/// One that has been forgotten is only packed again.
const MAX_BASES: usize = 4096;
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
    pub unstored: Unstored,
}

/// A saved VM, with those of its blobs that the store may lack.
pub struct Packed {
    pub saved: Saved,
    /// Each with whether it is new, and not one that other VMs have too.
    parcels: Vec<(Parcel, bool)>,
}

/// Locked while it is being packed.
type Base = Arc<Mutex<Option<Bundle>>>;

pub struct Depot {
    pub cache: Arc<Cache>,
    /// Files that many VMs start from, by inode, time of writing, and whether all of it is meant.
    bases: Mutex<HashMap<(u64, SystemTime, bool), Base>>,
    /// By number, each with how many of its copies have yet to start.
    kept: Mutex<HashMap<u64, (Arc<Kept>, u32)>>,
}

fn key_of(patches: &[Bundle]) -> String {
    Vec::from_iter(patches.iter().map(|patch| patch.blobs.join(" "))).join(" + ") + " applied"
}

fn enclose(parcels: &mut Vec<(Parcel, bool)>, parcel: Parcel, is_new: bool) -> Bundle {
    let bundle = parcel.bundle.clone();
    parcels.push((parcel, is_new));
    bundle
}

pub fn unpack(parts: Parts) -> Result<BufReader<zstd::Decoder<'static, BufReader<Parts>>>> {
    Ok(BufReader::with_capacity(128 << 10, zstd::Decoder::new(parts)?))
}

impl Depot {
    pub fn new(cache: Arc<Cache>) -> Arc<Self> {
        Arc::new(Self { cache, bases: Mutex::default(), kept: Mutex::default() })
    }

    fn pack_patch(&self, new: &File, old: Option<&File>) -> Result<Parcel> {
        Parcel::pack(&self.cache, |packer| patch::write(new, old, packer))
    }

    /// The same file always gives the same blobs, so the store takes it only once.
    fn pack_base(&self, file: &File, only: Option<&[Range<u64>]>) -> Result<Parcel> {
        let (meta, mut bases) = (file.metadata()?, self.bases.lock());
        if bases.len() >= MAX_BASES {
            bases.clear();
        }
        let key = (meta.ino(), meta.modified()?, only.is_none());
        let known = Arc::clone(bases.entry(key).or_default());
        drop(bases);
        let mut known = known.lock();
        let pack = || match only {
            Some(parts) => Parcel::pack(&self.cache, |to| patch::write_parts(file, parts, to)),
            None => self.pack_patch(file, None),
        };
        let parcel = known
            .take()
            .and_then(|bundle| Parcel::find(&self.cache, bundle))
            .map_or_else(pack, Ok)?;
        *known = Some(parcel.bundle.clone());
        Ok(parcel)
    }

    /// Comes before a VM is stopped, so that it does not wait for this the first time.
    pub async fn pack_bases(self: &Arc<Self>, files: Vec<File>) -> Result<()> {
        let pack = |file: File| {
            let depot = Arc::clone(self);
            blocking(move || depot.pack_base(&file, None).map(drop))
        };
        try_join_all(files.into_iter().map(pack)).await.map(drop)
    }

    /// `saved` is what the VM was restored from, and has no patches if that was baked.
    fn pack_origin(&self, mut saved: Saved, remains: &Remains) -> Result<Packed> {
        let mut parcels = Vec::new();
        let mut base = |file| {
            let parcel = self.pack_base(file, None)?;
            anyhow::Ok(enclose(&mut parcels, parcel, false))
        };
        for (patches, (_, old)) in
            [(&mut saved.memory, &remains.memory), (&mut saved.disk, &remains.disk)]
        {
            if patches.is_empty() {
                patches.push(base(old)?);
            }
        }
        if let Some(root) = remains.root.as_ref().filter(|_| saved.root.is_none()) {
            saved.root = Some(base(root)?);
        }
        Ok(Packed { saved, parcels })
    }

    pub fn pack(
        &self,
        saved: Saved,
        remains: Remains,
        commands: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<Packed> {
        let Packed { mut saved, mut parcels } = self.pack_origin(saved, &remains)?;
        let mut add = |parcel, is_new| enclose(&mut parcels, parcel, is_new);
        for (patches, (new, old), unstored) in [
            (&mut saved.memory, remains.memory, remains.unstored.memory.ranges()),
            (&mut saved.disk, remains.disk, remains.unstored.disk.ranges()),
        ] {
            if patches.len() >= MAX_PATCHES {
                *patches = vec![add(self.pack_base(&old, None)?, false)];
            } else if !unstored.is_empty() {
                patches.push(add(self.pack_base(&old, Some(&unstored))?, false));
            }
            patches.push(add(self.pack_patch(&new, Some(&old))?, true));
        }
        saved.state = Some(add(self.pack_patch(&remains.state, None)?, true));
        saved.commands = Some(add(Parcel::pack(&self.cache, |packer| commands(packer))?, true));
        let new = parcels.iter().filter(|(_, is_new)| *is_new);
        saved.new_bytes = new.map(|(parcel, _)| parcel.bundle.bytes).sum();
        Ok(Packed { saved, parcels })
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
        let blobs = Vec::from_iter(self.parcels.into_iter().flat_map(|(parcel, is_new)| {
            parcel.bundle.blobs.into_iter().zip(parcel.files).map(move |blob| (blob, is_new))
        }));
        let upload = |((digest, file), is_new): ((String, File), bool)| async move {
            // Megabytes would be on their way before the store could say that it has them.
            let upload = async {
                if is_new || !schedulers.has(&digest).await? {
                    schedulers.upload(&digest, &file).await?;
                }
                anyhow::Ok(())
            };
            timeout(UPLOAD_LIMIT, upload).await.context("the blob store does not answer")?
        };
        stream::iter(blobs)
            .map(upload)
            .buffer_unordered(UPLOADS_AT_ONCE)
            .try_collect::<()>()
            .await?;
        Ok(self.saved)
    }
}
