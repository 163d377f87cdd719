//! Gives any image the few folders and files that commands count on.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mayfly_proto::TASK_DIR;
use mayfly_proto::types::{ImageConfig, Profile};
use rustix::mount::UnmountFlags;

use crate::account::{self, Account};
use crate::boot::Disk;
use crate::strict;

const TMP: &str = "/tmp";
/// The agent writes these.
pub const OWN_FILES: [&str; 4] =
    ["/etc/hostname", "/etc/hosts", "/etc/machine-id", "/etc/resolv.conf"];
/// Containers are overlays, which can't keep their changes on another overlay.
const ON_DISK: [(&str, &str); 2] =
    [("docker", "/var/lib/docker"), ("containerd", "/var/lib/containerd")];

/// What all of a VM's commands share.
pub struct Setting {
    pub profile: Profile,
    /// These three are the image's.
    pub user: String,
    pub workdir: String,
    pub env: BTreeMap<String, String>,
    /// What relative paths start from.
    pub work: PathBuf,
}

/// Runs before the snapshot.
pub fn repair() -> Result<()> {
    for (folder, mode) in [("/etc", 0o755), ("/run", 0o755), (TMP, 0o1777)] {
        if own_folder(folder.as_ref()).is_err() {
            clear_unless(folder, |_| false)?;
            fs::create_dir(folder)?;
            fs::set_permissions(folder, Permissions::from_mode(mode))?;
        }
    }
    for path in OWN_FILES {
        clear_unless(path, Metadata::is_file)?;
        // This copies it to the disk, which each clone would otherwise do.
        File::options().create(true).append(true).open(path)?;
    }
    Ok(())
}

/// Removes what is at `path`, unless it fits. A link is not followed.
pub fn clear_unless(path: &str, fits: impl Fn(&Metadata) -> bool) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(meta) if !fits(&meta) && meta.is_dir() => fs::remove_dir_all(path),
        Ok(meta) if !fits(&meta) => fs::remove_file(path),
        _ => Ok(()),
    }
}

impl Setting {
    /// For the rehearsal before the snapshot, which must leave the guest fit for either profile.
    pub fn provisional() -> Self {
        Self {
            profile: Profile::Strict,
            user: "".into(),
            workdir: "".into(),
            env: BTreeMap::new(),
            work: "/".into(),
        }
    }

    pub fn arrange(profile: Profile, image: ImageConfig, disk: &Disk) -> Result<Self> {
        // If the image's user does not exist, each command that needs it says so.
        let user = account::choose(profile, "", &image.user).ok();
        let work = work_folder(&image.workdir, user.as_ref())?;
        if profile == Profile::Root {
            for (name, target) in ON_DISK {
                let _image_has_no_place_for_it = disk.lend(name, target);
            }
        } else {
            let mut writable = vec![own_folder(TMP.as_ref())?];
            open_up(&writable[0], 0o777)?;
            if let Some(user) = &user {
                let home = image.env.get("HOME").unwrap_or(&user.home);
                let home = make_folder(home.as_ref(), Some(user)).ok();
                for folder in home.into_iter().chain([own_folder(&work)?]) {
                    if !writable.contains(&folder) {
                        give(&folder, user).with_context(|| format!("hand over {folder:?}"))?;
                        writable.push(folder);
                    }
                }
            }
            strict::seal_root(&writable)?;
        }
        let workdir = match &*image.workdir {
            "" => String::new(),
            named => format!("/{}", named.trim_start_matches('/')),
        };
        Ok(Self { profile, user: image.user, workdir, env: image.env, work })
    }
}

/// A build must write to the image's own folders, or its layer would miss what it wrote.
pub fn withdraw_disk() {
    for (_, target) in ON_DISK {
        let _not_there = rustix::mount::unmount(target, UnmountFlags::DETACH);
    }
}

fn work_folder(workdir: &str, user: Option<&Account>) -> Result<PathBuf> {
    let (task, named) = (Path::new(TASK_DIR), Path::new("/").join(workdir));
    if named.parent().is_some()
        && let Ok(real) = make_folder(&named, user)
    {
        // If the image keeps anything in /task, that stays, and no link is made.
        if real != task && !named.starts_with(task) {
            let _ = fs::remove_dir(task);
            let _ = symlink(&named, task);
        }
        return Ok(named);
    }
    if own_folder(task).is_err() {
        clear_unless(TASK_DIR, |_| false)?;
        make_folder(task, user)?;
    }
    Ok(task.into())
}

/// Where `path` leads, if that is a folder of the image, and not the whole of it.
fn own_folder(path: &Path) -> Result<PathBuf> {
    let real = fs::canonicalize(path)?;
    let is_the_kernels = ["/dev", "/proc", "/sys"].iter().any(|top| real.starts_with(top));
    ensure!(real.is_dir() && real.parent().is_some() && !is_the_kernels, "{path:?} is no folder");
    Ok(real)
}

/// Like [`own_folder`], but first makes it for `owner` if it is missing.
fn make_folder(path: &Path, owner: Option<&Account>) -> Result<PathBuf> {
    if !path.exists() {
        fs::create_dir_all(path)?;
        chown(path, owner.map(|it| it.uid), owner.map(|it| it.gid))?;
    }
    own_folder(path)
}

/// Gives the folder itself, and the right to pass through those above it.
fn give(folder: &Path, user: &Account) -> io::Result<()> {
    if fs::metadata(folder)?.uid() != user.uid {
        chown(folder, Some(user.uid), Some(user.gid))?;
    }
    open_up(folder, 0o700)?;
    folder.ancestors().skip(1).try_for_each(|above| open_up(above, 0o111))
}

fn open_up(path: &Path, rights: u32) -> io::Result<()> {
    match fs::metadata(path)?.mode() {
        mode if mode & rights == rights => Ok(()),
        mode => fs::set_permissions(path, Permissions::from_mode(mode | rights)),
    }
}
