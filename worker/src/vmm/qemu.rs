//! QEMU's emulated `microvm`, for machines with no usable KVM.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use mayfly_proto::types::{Isolation, Spec};
use mayfly_proto::wire::GUEST_MAC;
use rustix::fs::{MemfdFlags, SealFlags};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::{
    AGENT_SOCKET, CONTROL_SOCKET, DISK_BYTES_PER_SECOND, Driver, KERNEL_ARGS, file, in_jail,
};
use crate::agent::Agent;
use crate::folder::path_of;
use crate::jail::{Jail, Program, SOCKETS};
use crate::snapshot::{Snapshot, sparse};
use crate::{blocking, host};

const MIGRATION_SOCKET: &str = "migration";
/// QEMU tells of at most one change of a port each second, so the news may not come.
const HANG_UP_PATIENCE: Duration = Duration::from_millis(80);
const MAX_LINE_BYTES: u64 = 64 << 10;
const SEALED_SNAPSHOTS_KEPT: usize = 4;

pub struct Qemu {
    program: PathBuf,
    version: String,
    /// By the original's inode and time of writing, since a key that is baked again has other
    /// contents. The most recently used is last.
    sealed: Mutex<VecDeque<((u64, SystemTime), File)>>,
}

impl Qemu {
    pub fn find() -> Result<Self> {
        let program = host::require_program("qemu-system-x86_64")?;
        ensure!(
            program.starts_with("/usr"),
            "{} must be under /usr to run in a jail",
            program.display()
        );
        Ok(Self { version: host::version_of(&program)?, program, sealed: Mutex::default() })
    }

    /// QEMU opens guest memory for writing even to map it privately. A sealed copy allows that
    /// open, and still lets no VMM change what the other clones see.
    async fn sealed_memory(&self, snapshot: &Snapshot) -> Result<File> {
        let mut sealed = self.sealed.lock().await;
        let original = snapshot.memory.metadata()?;
        let original = (original.ino(), original.modified()?);
        let known = sealed.iter().position(|(known, _)| *known == original);
        let memory = match known.and_then(|place| sealed.remove(place)) {
            Some((_, memory)) => memory,
            None => {
                let source = snapshot.memory.try_clone()?;
                blocking(move || {
                    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
                    let copy = File::from(rustix::fs::memfd_create("snapshot", flags)?);
                    sparse::copy(&source, &copy)?;
                    let seals =
                        SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL;
                    rustix::fs::fcntl_add_seals(&copy, seals)?;
                    Ok(copy)
                })
                .await?
            }
        };
        sealed.push_back((original, memory.try_clone()?));
        if sealed.len() > SEALED_SNAPSHOTS_KEPT {
            sealed.pop_front();
        }
        Ok(memory)
    }
}

fn machine(spec: &Spec, memory: &str) -> Vec<String> {
    let Spec { cpus, memory_mib, .. } = spec;
    let (template, disk) = (in_jail(file::TEMPLATE), in_jail(file::DISK));
    // Five-level paging and `rep movsb` are both slow to emulate. With a thread for each vCPU, QEMU
    // can run stale code after the guest kernel has patched itself, and the guest then panics.
    let args = format!(
        "-nodefaults -no-user-config -display none -no-reboot -serial stdio
         -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny
         -accel tcg,thread=single,tb-size=128 -cpu max,-la57,-erms,-fsrm -smp {cpus} -m {memory_mib}
         -machine microvm,memory-backend=ram,rtc=on,suppress-vmdesc=on
         -global virtio-mmio.force-legacy=false -global migration.send-configuration=off
         -object memory-backend-file,id=ram,size={memory_mib}M,{memory}
         -drive if=none,id=template,format=raw,file={template},file.locking=off,readonly=on
         -drive if=none,id=disk,format=raw,file={disk},file.locking=off,cache=unsafe,bps={DISK_BYTES_PER_SECOND}
         -device virtio-blk-device,drive=template -device virtio-blk-device,drive=disk
         -device virtio-net-device,netdev=tap,mac={GUEST_MAC},guest_announce=off
         -device virtio-balloon-device,free-page-reporting=on
         -chardev socket,id=agent,path=/{SOCKETS}/{AGENT_SOCKET},server=on,wait=off
         -device virtio-serial-device,max_ports=2 -device virtserialport,chardev=agent
         -qmp unix:/{SOCKETS}/{CONTROL_SOCKET},server=on,wait=off"
    );
    args.split_whitespace().map(Into::into).collect()
}

#[tonic::async_trait]
impl Driver for Qemu {
    fn isolation(&self) -> Isolation {
        Isolation::Emulated
    }

    fn version(&self) -> String {
        self.version.clone()
    }

    fn program(&self) -> Program {
        Program::Qemu(self.program.clone())
    }

    /// The first clone to write to an empty page also pays for that page of the sealed copy.
    fn memory_limit_mib(&self, spec: &Spec) -> u64 {
        2 * spec.memory_mib + 384
    }

    /// QEMU must know its machine before it starts.
    async fn get_ahead(&self, _: &Jail) -> Result<()> {
        Ok(())
    }

    async fn boot(&self, jail: &Jail, spec: &Spec) -> Result<()> {
        let mut args = machine(spec, &format!("mem-path={},share=on", in_jail(file::MEMORY)));
        // Calibrating the clock fails on a busy host, so the guest is told its rate.
        let tsc_khz = blocking(|| Ok(tsc_khz())).await?;
        // QEMU before 8.0 can leave rubbish in the flags after `cmpxchg16b`. The kernel's allocator
        // would use it all the time, and panic when an interrupt came right behind one.
        let kernel_args = format!(
            "{KERNEL_ARGS} reboot=t tsc=reliable tsc_early_khz={tsc_khz} clearcpuid=cx16 \
             MAYFLY_CHANNEL=serial"
        );
        args.extend([
            "-kernel".into(),
            in_jail(file::KERNEL),
            "-initrd".into(),
            in_jail(file::INITRAMFS),
        ]);
        args.extend(["-append".into(), kernel_args]);
        jail.start(args, None).await
    }

    async fn pause(&self, jail: &Jail, agent: Option<Agent>) -> Result<()> {
        let mut monitor = Monitor::connect(jail).await?;
        // A guest that has not seen the hang-up would miss it, and take seconds to answer the next call.
        if agent.map(drop).is_some() {
            drop(
                timeout(
                    HANG_UP_PATIENCE,
                    monitor.until(|message| message["event"] == "VSERPORT_CHANGE"),
                )
                .await,
            );
        }
        monitor.execute("stop", json!({})).await
    }

    /// A migration would carry all of the memory. This command leaves it out, and needs no Xen.
    async fn save(&self, jail: &Jail, memory: &str, state: &str) -> Result<()> {
        let arguments = json!({"filename": in_jail(state), "live": false});
        Monitor::connect(jail).await?.execute("xen-save-devices-state", arguments).await?;
        // A guest that is being baked writes straight to its file.
        if memory != file::MEMORY {
            let (vmm, to) = (
                jail.inspect(false).await?,
                File::options().write(true).open(jail.private_path(memory))?,
            );
            blocking(move || vmm.copy_written_pages(&to)).await?;
        }
        Ok(())
    }

    async fn resume(&self, jail: &Jail) -> Result<()> {
        Monitor::connect(jail).await?.execute("cont", json!({})).await
    }

    async fn restore(&self, jail: &Jail, spec: &Spec, snapshot: &Snapshot) -> Result<()> {
        let mut args = machine(spec, "mem-path=/proc/self/fd/0,share=off");
        args.extend(["-incoming".into(), format!("unix:/{SOCKETS}/{MIGRATION_SOCKET}")]);
        jail.start(args, Some(self.sealed_memory(snapshot).await?)).await?;
        let mut monitor = Monitor::connect(jail).await?;
        let mut migration = jail.connect(MIGRATION_SOCKET).await;
        migration.write_all(&fs::read(path_of(&snapshot.state))?).await?;
        migration.shutdown().await?;
        monitor.until(|message| message["event"] == "RESUME").await
    }

    async fn dial(&self, jail: &Jail) -> Result<UnixStream> {
        Ok(jail.connect(AGENT_SOCKET).await)
    }
}

/// An emulated guest reads the host's time-stamp counter.
fn tsc_khz() -> u128 {
    let sample = || {
        let tries = (0..16).map(|_| {
            // SAFETY: every x86_64 CPU has this instruction.
            let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
            let (before, time) = (ticks(), Instant::now());
            (ticks() - before, before, time)
        });
        // The tightest pair is one that was not interrupted.
        tries.min().map(|(_, ticks, time)| (ticks, time)).expect("there were tries")
    };
    let (first_ticks, first_time) = sample();
    std::thread::sleep(Duration::from_millis(50));
    let (ticks, time) = sample();
    u128::from(ticks - first_ticks) * 1_000_000 / (time - first_time).as_nanos()
}

/// QEMU's control socket, which speaks lines of JSON.
struct Monitor(BufReader<UnixStream>);

impl Monitor {
    async fn connect(jail: &Jail) -> Result<Self> {
        let mut monitor = Self(BufReader::new(jail.connect(CONTROL_SOCKET).await));
        monitor.execute("qmp_capabilities", json!({})).await?;
        Ok(monitor)
    }

    async fn execute(&mut self, command: &str, arguments: Value) -> Result<()> {
        let request = json!({"execute": command, "arguments": arguments}).to_string();
        self.0.write_all(request.as_bytes()).await?;
        self.until(|message| message.get("return").is_some())
            .await
            .with_context(|| format!("QEMU failed at {command}"))
    }

    async fn until(&mut self, is_awaited: fn(&Value) -> bool) -> Result<()> {
        loop {
            let mut line = String::new();
            ensure!(
                (&mut self.0).take(MAX_LINE_BYTES).read_line(&mut line).await? > 0,
                "QEMU hung up"
            );
            let message: Value = serde_json::from_str(&line)?;
            ensure!(message.get("error").is_none(), "QEMU said {:.300}", message.to_string());
            if is_awaited(&message) {
                return Ok(());
            }
        }
    }
}
