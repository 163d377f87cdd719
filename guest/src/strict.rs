//! The `strict` profile: a read-only root, a seccomp filter, and an ordinary user.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rustix::mount::{MountFlags, mount_bind, mount_remount};
use rustix::thread::{self, CapabilitySet};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// Ways into the kernel that ordinary programs do without, and that exploits rely on.
const REFUSED: [(i64, &str); 23] = [
    (libc::SYS_add_key, "add_key"),
    (libc::SYS_bpf, "bpf"),
    (libc::SYS_delete_module, "delete_module"),
    (libc::SYS_finit_module, "finit_module"),
    (libc::SYS_fsconfig, "fsconfig"),
    (libc::SYS_fsmount, "fsmount"),
    (libc::SYS_fsopen, "fsopen"),
    (libc::SYS_init_module, "init_module"),
    (libc::SYS_kexec_file_load, "kexec_file_load"),
    (libc::SYS_kexec_load, "kexec_load"),
    (libc::SYS_keyctl, "keyctl"),
    (libc::SYS_modify_ldt, "modify_ldt"),
    (libc::SYS_mount, "mount"),
    (libc::SYS_move_mount, "move_mount"),
    (libc::SYS_open_by_handle_at, "open_by_handle_at"),
    (libc::SYS_open_tree, "open_tree"),
    (libc::SYS_perf_event_open, "perf_event_open"),
    (libc::SYS_pivot_root, "pivot_root"),
    (libc::SYS_request_key, "request_key"),
    (libc::SYS_setns, "setns"),
    (libc::SYS_umount2, "umount2"),
    (libc::SYS_unshare, "unshare"),
    (libc::SYS_userfaultfd, "userfaultfd"),
];

/// Callers of these fall back to older calls when told that they don't exist. A filter can't see
/// the flags of `clone3`, or what a ring is asked to do.
const ABSENT: [i64; 2] = [libc::SYS_clone3, libc::SYS_io_uring_setup];

const SOCKET_FAMILIES: [i32; 4] = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];

/// Makes the root read-only for the whole VM, apart from some folders.
pub fn seal_root(writable: &[PathBuf]) -> Result<()> {
    for folder in writable {
        mount_bind(folder, folder).with_context(|| format!("keep {folder:?} writable"))?;
    }
    let sealed = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NOATIME;
    mount_remount("/", MountFlags::BIND | sealed, "").context("make the root read-only")
}

/// Everything but the change of user. Leaving uid 0 then empties the capability sets.
pub fn confine() -> Result<()> {
    for capability in CapabilitySet::all().iter_names().map(|(_, capability)| capability) {
        thread::remove_capability_from_bounding_set(capability)?;
    }
    thread::set_no_new_privs(true)?;

    let first_argument = |comparison, value: i32| {
        SeccompCondition::new(0, SeccompCmpArgLen::Dword, comparison, value.cast_unsigned().into())
    };
    let new_user = SeccompCmpOp::MaskedEq(libc::CLONE_NEWUSER.cast_unsigned().into());
    let makes_user_namespace = vec![first_argument(new_user, libc::CLONE_NEWUSER)?];
    let rare_family =
        SOCKET_FAMILIES.iter().map(|&family| first_argument(SeccompCmpOp::Ne, family));
    let mut refused = always(&REFUSED.map(|(call, _)| call));
    refused.insert(libc::SYS_clone, vec![SeccompRule::new(makes_user_namespace)?]);
    refused
        .insert(libc::SYS_socket, vec![SeccompRule::new(rare_family.collect::<Result<_, _>>()?)?]);
    // Logging is what sets off the tripwire.
    fail_with(libc::EPERM, refused, libc::SECCOMP_FILTER_FLAG_LOG)?;
    fail_with(libc::ENOSYS, always(&ABSENT), 0)
}

/// Of a call that the filter may refuse.
pub fn name_of(number: i64) -> Option<&'static str> {
    let by_argument = [
        (libc::SYS_clone, "clone of a user namespace"),
        (libc::SYS_socket, "socket of a rare family"),
    ];
    REFUSED.into_iter().chain(by_argument).find(|&(call, _)| call == number).map(|(_, name)| name)
}

type Rules = BTreeMap<i64, Vec<SeccompRule>>;

fn always(calls: &[i64]) -> Rules {
    calls.iter().map(|&call| (call, Vec::new())).collect()
}

fn fail_with(errno: i32, rules: Rules, flags: libc::c_ulong) -> Result<()> {
    let failure = SeccompAction::Errno(errno.cast_unsigned());
    let arch = std::env::consts::ARCH.try_into()?;
    let program: BpfProgram =
        SeccompFilter::new(rules, SeccompAction::Allow, failure, arch)?.try_into()?;
    let filter = libc::sock_fprog {
        len: program.len().try_into()?,
        filter: program.as_ptr().cast_mut().cast(),
    };
    // SAFETY: the call only reads the filter, whose steps are laid out as the kernel's are.
    let status =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &filter) };
    ensure!(status == 0, "install a seccomp filter: {}", std::io::Error::last_os_error());
    Ok(())
}
