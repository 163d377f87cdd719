//! What the worker keeps of quarantined VMs: one tar archive each, as `TENANT/ID.tar`.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use mayfly_proto::durable;
use mayfly_proto::fleet::EvidenceOf;
use mayfly_proto::id::{SandboxId, TenantName};
use mayfly_proto::limits::MAX_EVIDENCE;
use mayfly_proto::types::Evidence;

use crate::blobs::digest_of;
use crate::folder::Folder;
use crate::host;
use crate::jail::Inspection;
use crate::snapshot::sparse;

pub struct Locker(Folder);

pub struct Scene {
    pub of: EvidenceOf,
    pub about: serde_json::Value,
    /// Missing if the VMM has died.
    pub vmm: Option<Inspection>,
    pub disk: File,
    pub is_automatic: bool,
}

impl Locker {
    pub fn new(folder: Folder) -> Self {
        Self(folder)
    }

    fn path(&self, EvidenceOf { tenant, id }: &EvidenceOf) -> Result<PathBuf> {
        let file = format!("{}.tar", id.parse::<SandboxId>()?);
        // An assignment from before the schedulers were upgraded names no tenant.
        let untold = self.0.join("_").join(&file);
        Ok(if tenant.is_empty() || untold.exists() {
            untold
        } else {
            self.0.join(tenant.parse::<TenantName>()?.as_str()).join(file)
        })
    }

    pub fn keep(&self, Scene { of, about, vmm, disk, is_automatic }: Scene) -> Result<Evidence> {
        let path = self.path(&of)?;
        let home = path.with_file_name("");
        let folder = durable::make_private_folder(&home)?;
        // One at a time, so that the checks of room hold.
        folder.lock()?;
        let check_room = || {
            ensure!(!host::is_short_of_disk(&home), "the worker's disk is nearly full");
            Ok(())
        };
        check_room()?;
        let draft = path.with_file_name("draft");
        let _left_by_a_crash = fs::remove_file(&draft);
        ensure!(
            !is_automatic || fs::read_dir(&home)?.count() < MAX_EVIDENCE,
            "the worker already keeps {MAX_EVIDENCE} of the tenant's VMs"
        );
        let write = || {
            let mut archive = tar::Builder::new(
                File::options().read(true).write(true).create_new(true).open(&draft)?,
            );
            // Neither the jail's uid nor a mode that lets anyone write goes into it.
            archive.mode(tar::HeaderMode::Deterministic);
            let (about, mut header) = (serde_json::to_vec_pretty(&about)?, tar::Header::new_gnu());
            header.set_size(about.len() as u64);
            header.set_mode(0o600);
            header.set_mtime(mayfly_proto::unix_time().as_secs());
            archive.append_data(&mut header, "about.json", about.as_slice())?;
            if let Some(vmm) = &vmm {
                let mut memory = tempfile::tempfile_in(&home)?;
                vmm.copy_memory(&memory)?;
                memory.rewind()?;
                archive.append_file("memory", &mut memory)?;
            }
            // The holes of a preallocated file come and go with the page cache, and tar refuses that.
            let mut steady = tempfile::tempfile_in(&home)?;
            sparse::copy(&disk, &steady)?;
            steady.rewind()?;
            archive.append_file("disk", &mut steady)?;
            let file = archive.into_inner()?;
            check_room()?;
            file.sync_all()?;
            let evidence = Evidence { bytes: file.metadata()?.len(), digest: digest_of(&file)? };
            fs::rename(&draft, &path)?;
            folder.sync_all()?;
            Ok(evidence)
        };
        write().inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    pub fn open(&self, of: &EvidenceOf) -> Result<File> {
        Ok(File::open(self.path(of)?)?)
    }

    pub fn delete(&self, of: &EvidenceOf) -> Result<()> {
        Ok(fs::remove_file(self.path(of)?).or_else(|error: io::Error| {
            if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) }
        })?)
    }
}
