//! Firecracker on KVM, driven through its API socket.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mayfly_proto::AGENT_VSOCK_PORT;
use mayfly_proto::types::{Isolation, Spec};
use mayfly_proto::wire::{GUEST_MAC, TAP};
use parking_lot::Mutex;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::{
    AGENT_SOCKET, CONTROL_SOCKET, DISK_BYTES_PER_SECOND, Driver, KERNEL_ARGS, file, in_jail,
};
use crate::agent::Agent;
use crate::folder::path_of;
use crate::host;
use crate::jail::{Jail, Program, SOCKETS};
use crate::snapshot::Snapshot;

/// Set to 1 for a test build, which has no seccomp filter.
const UNOFFICIAL: &str = "MAYFLY_UNOFFICIAL_FIRECRACKER";

/// The version that new jails get, which after a rollout is not the one on PATH.
pub struct Release(Mutex<String>);

impl Release {
    pub fn read(&self, program: &Path) -> Result<()> {
        let version = host::firecracker_version(program)?;
        let before = std::mem::replace(&mut *self.0.lock(), version.clone());
        if before != version {
            tracing::info!("a rollout has put {version} in place of {before}");
        }
        Ok(())
    }
}

pub struct Firecracker {
    firecracker: PathBuf,
    jailer: PathBuf,
    release: Arc<Release>,
    unofficial: bool,
}

impl Firecracker {
    pub fn find() -> Result<Self> {
        let firecracker = host::require_program("firecracker")?;
        let unofficial = std::env::var_os(UNOFFICIAL).is_some_and(|value| value == "1");
        if unofficial {
            tracing::warn!("{UNOFFICIAL} is set, so Firecracker may run with no seccomp filter");
        }
        let release = Arc::new(Release(host::firecracker_version(&firecracker)?.into()));
        Ok(Self { firecracker, jailer: host::require_program("jailer")?, release, unofficial })
    }

    /// Firecracker installs its filter as the guest starts.
    async fn check_seccomp(&self, jail: &Jail) -> Result<()> {
        if self.unofficial {
            return Ok(());
        }
        let pid =
            jail.connect(CONTROL_SOCKET).await.peer_cred()?.pid().context("the VMM has no pid")?;
        // It also inherits those that a service manager has put on the worker.
        ensure!(
            host::seccomp_filters(pid)? > host::seccomp_filters("self")?,
            "{} runs with no seccomp filter; use an official release",
            self.version()
        );
        Ok(())
    }
}

#[tonic::async_trait]
impl Driver for Firecracker {
    fn isolation(&self) -> Isolation {
        Isolation::Firecracker
    }

    fn version(&self) -> String {
        self.release.0.lock().clone()
    }

    fn release(&self) -> Option<Arc<Release>> {
        Some(Arc::clone(&self.release))
    }

    fn program(&self) -> Program {
        Program::Firecracker { firecracker: self.firecracker.clone(), jailer: self.jailer.clone() }
    }

    /// The host's page tables for the guest grow with it.
    fn memory_limit_mib(&self, spec: &Spec) -> u64 {
        spec.memory_mib + spec.memory_mib / 64 + 128
    }

    async fn get_ahead(&self, jail: &Jail) -> Result<()> {
        jail.start(vec!["--api-sock".into(), format!("/{SOCKETS}/{CONTROL_SOCKET}")], None).await?;
        jail.connect(CONTROL_SOCKET).await;
        Ok(())
    }

    async fn boot(&self, jail: &Jail, spec: &Spec) -> Result<()> {
        let api = Api::of(jail)?;
        // Tracking lets the snapshot leave out the memory that the guest never touched.
        let machine = json!({"vcpu_count": spec.cpus, "mem_size_mib": spec.memory_mib, "track_dirty_pages": true});
        api.put("machine-config", machine).await?;
        // An asynchronous page fault is a promise of the host's, which a restored guest's new host
        // knows nothing of.
        let boot_args = format!("{KERNEL_ARGS} reboot=k pci=off no-kvmapf");
        let source = json!({
            "kernel_image_path": in_jail(file::KERNEL),
            "initrd_path": in_jail(file::INITRAMFS),
            "boot_args": boot_args,
        });
        api.put("boot-source", source).await?;
        for (name, read_only) in [(file::TEMPLATE, true), (file::DISK, false)] {
            let drive = json!({
                "drive_id": name,
                "path_on_host": in_jail(name),
                "is_root_device": false,
                "is_read_only": read_only,
                "rate_limiter": {"bandwidth": {"size": DISK_BYTES_PER_SECOND, "refill_time": 1000}},
            });
            api.put(&format!("drives/{name}"), drive).await?;
        }
        api.put(
            "network-interfaces/net",
            json!({"iface_id": "net", "host_dev_name": TAP, "guest_mac": GUEST_MAC}),
        )
        .await?;
        api.put("vsock", json!({"guest_cid": 3, "uds_path": format!("/{SOCKETS}/{AGENT_SOCKET}")}))
            .await?;
        api.put(
            "balloon",
            json!({"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true}),
        )
        .await?;
        api.put("actions", json!({"action_type": "InstanceStart"})).await?;
        self.check_seccomp(jail).await
    }

    async fn pause(&self, jail: &Jail, agent: Option<Agent>) -> Result<()> {
        drop(agent);
        Api::of(jail)?.call(Method::PATCH, "vm", json!({"state": "Paused"})).await
    }

    async fn save(&self, jail: &Jail, memory: &str, state: &str) -> Result<()> {
        let files = json!({"snapshot_type": "Diff", "snapshot_path": in_jail(state), "mem_file_path": in_jail(memory)});
        Api::of(jail)?.put("snapshot/create", files).await
    }

    async fn resume(&self, jail: &Jail) -> Result<()> {
        Api::of(jail)?.call(Method::PATCH, "vm", json!({"state": "Resumed"})).await
    }

    async fn restore(&self, jail: &Jail, _: &Spec, _: &Snapshot) -> Result<()> {
        let files = json!({
            "snapshot_path": in_jail(file::STATE),
            "mem_backend": {"backend_type": "File", "backend_path": in_jail(file::MEMORY)},
            "resume_vm": true,
            "track_dirty_pages": true,
        });
        Api::of(jail)?.put("snapshot/load", files).await?;
        self.check_seccomp(jail).await
    }

    async fn dial(&self, jail: &Jail) -> Result<UnixStream> {
        let mut stream = jail.connect(AGENT_SOCKET).await;
        stream.write_all(format!("CONNECT {AGENT_VSOCK_PORT}\n").as_bytes()).await?;
        // The answer is `OK PORT`, and the byte after its newline is the agent's.
        let mut answer = (&mut stream).take(32);
        while answer.read_u8().await? != b'\n' {}
        Ok(stream)
    }
}

struct Api {
    client: reqwest::Client,
    _socket: OwnedFd,
}

impl Api {
    fn of(jail: &Jail) -> Result<Self> {
        let socket = jail.pin(CONTROL_SOCKET)?;
        let client = reqwest::Client::builder()
            .unix_socket(path_of(&socket))
            // Or it would read the host's authorities for every VM.
            .tls_certs_only([])
            .redirect(reqwest::redirect::Policy::none());
        Ok(Self { client: client.build()?, _socket: socket })
    }

    async fn put(&self, path: &str, body: Value) -> Result<()> {
        self.call(Method::PUT, path, body).await
    }

    async fn call(&self, method: Method, path: &str, body: Value) -> Result<()> {
        let request = self.client.request(method, format!("http://firecracker/{path}")).json(&body);
        let mut response =
            request.send().await.with_context(|| format!("Firecracker dropped /{path}"))?;
        ensure!(
            response.status().is_success(),
            "Firecracker refused /{path}: {:.300}",
            String::from_utf8_lossy(&response.chunk().await?.unwrap_or_default())
        );
        Ok(())
    }
}
