//! The baselines for sandboxes, on VMs with no fleet around them.
//!
//! This is a process of its own, since setting up gives up root.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use mayfly_proto::flow::{MAX_CHUNK, WINDOW};
use mayfly_proto::guest::host_frame::Frame;
use mayfly_proto::guest::{HostFrame, Start};
use mayfly_proto::id::CommandId;
use mayfly_proto::limits::MIB;
use mayfly_proto::types::{Ack, Chunk, Command, Empty, Isolation, Profile, Spec, Stream};
use mayfly_worker::agent::Line;
use mayfly_worker::factory::{Factory, Vm};
use mayfly_worker::jail::{Access, FILES, Jail, Limits, Share};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::transfer::BYTES;
use super::{dirty, medians, shell, timed};
use crate::by_hand;

pub const FULL_MEMORY_MIB: u64 = 2048;
pub const FULL_DIRTY_MIB: u64 = 50;

/// Takes `size` bytes, answers with one, and sends as many back. A first byte of 1 has them go to a
/// file and come from it. Its parent ends once it listens.
const VSOCK_SERVER: &str = "
import os, socket, sys
size, block = int(sys.argv[1]), memoryview(bytearray(1 << 16))
server = socket.socket(socket.AF_VSOCK)
server.bind((socket.VMADDR_CID_ANY, 2000))
server.listen()
if os.fork():
    sys.exit()
while True:
    peer, left = server.accept()[0], size
    file = peer.recv(1)[0] and open('file', 'w+b', 0)
    while left:
        count = peer.recv_into(block)
        left -= count
        if file:
            file.write(block[:count])
    peer.sendall(b'.')
    if file:
        file.seek(0)
    for _ in range(size // len(block)):
        if file:
            file.readinto(block)
        peer.sendall(block)
    if file:
        file.close()
        os.remove('file')
    peer.close()
";

/// The name of each channel, with its ms in and then out. The barest comes first.
///
/// - `vsock` is a connection to a process in the guest, with no agent or framing. QEMU has none.
/// - `agent` is a command's stdin and stdout, straight at the agent.
/// - They drop what comes in, and send zeros. With `-file` they write a file and read it, as a copy must.
pub type Channels = Vec<(String, [f64; 2])>;

/// In ms, from `PUT /snapshot/create` to its answer, for a VM that is already paused.
pub async fn print_snapshot(factory: &Factory) -> Result<()> {
    println!("{}", medians(async || full_snapshot(factory).await).await?[0]);
    Ok(())
}

pub async fn print_channels(factory: &Factory) -> Result<()> {
    let is_firecracker = factory.driver.isolation() == Isolation::Firecracker;
    // The strict profile may open no vsock.
    let spec = Spec { profile: Profile::Root.into(), ..Spec::default() }.resolved()?;
    let vm = by_hand::exercised(factory, &spec).await?;
    let mut channels = Channels::new();
    let name = |channel, has_file| format!("{channel}{}", if has_file { "-file" } else { "" });
    if is_firecracker {
        let argv = ["python3", "-c", VSOCK_SERVER, &BYTES.to_string()].map(Into::into).into();
        stream(&vm, Command { argv, ..Command::default() }).await?;
        for has_file in [false, true] {
            let times = medians(async || over_vsock(&vm.jail, has_file).await).await?;
            channels.push((name("vsock", has_file), times));
        }
    }
    for has_file in [false, true] {
        let times = medians(async || at_agent(&vm, has_file).await).await?;
        channels.push((name("agent", has_file), times));
    }
    println!("{}", serde_json::to_string(&channels)?);
    Ok(())
}

async fn at_agent(vm: &Vm, has_file: bool) -> Result<[Duration; 2]> {
    let (to, from) = if has_file { ("file", "file") } else { ("/dev/null", "/dev/zero") };
    let sink = Command { stream_stdin: true, ..shell(&format!("exec cat >{to}")) };
    let count = BYTES / MAX_CHUNK;
    let source = shell(&format!("exec dd if={from} bs={MAX_CHUNK} count={count} status=none"));
    let times = [timed(stream(vm, sink)).await?.1, timed(stream(vm, source)).await?.1];
    stream(vm, shell("rm -f file")).await.and(Ok(times))
}

/// Runs a command, feeding it if it takes input, and dropping what it prints.
async fn stream(vm: &Vm, command: Command) -> Result<()> {
    let size = if command.stream_stdin { BYTES as u64 } else { 0 };
    let start = Start {
        id: CommandId::random().to_string(),
        command: Some(command.resolved()?),
        ..Start::default()
    };
    let Line { to_guest, mut from_guest } = vm.agent.start(start).await?;
    let send = |frame| to_guest.send(HostFrame { frame: Some(frame) });
    let (block, mut sent, mut taken, mut acked) = (Bytes::from(vec![1; MAX_CHUNK]), 0, 0, 0);
    loop {
        while sent < size && sent - taken < WINDOW {
            let chunk = Chunk::new(Stream::Stdin, sent, block.clone());
            sent = chunk.next_offset();
            send(Frame::Input(Chunk { end: sent == size, ..chunk })).await?;
        }
        let frame = from_guest.message().await?.context("the agent hung up")?;
        taken = frame.input_acks.iter().map(|ack| ack.offset).fold(taken, u64::max);
        if let Some(exit) = frame.exit {
            ensure!(exit.exit_code == Some(0), "a command has failed: {exit:?}");
            return Ok(send(Frame::Release(Empty {})).await?);
        }
        let printed = frame.output.iter().rfind(|chunk| chunk.stream() == Stream::Stdout);
        if let Some(offset) =
            printed.map(Chunk::next_offset).filter(|offset| offset - acked >= WINDOW / 4)
        {
            acked = offset;
            send(Frame::OutputAck(Ack { stream: Stream::Stdout.into(), offset })).await?;
        }
    }
}

/// Sends a request on one of Firecracker's sockets, and checks the first line of its answer.
async fn ask(
    jail: &Jail,
    socket: &str,
    request: &str,
    expected: &str,
) -> Result<BufReader<UnixStream>> {
    let (mut stream, mut answer) = (BufReader::new(jail.connect(socket).await), String::new());
    stream.write_all(request.as_bytes()).await?;
    stream.read_line(&mut answer).await?;
    ensure!(answer.starts_with(expected), "Firecracker answered {request:?} with {answer:?}");
    Ok(stream)
}

async fn over_vsock(jail: &Jail, has_file: bool) -> Result<[Duration; 2]> {
    let (mut peer, mut data) = (ask(jail, "agent", "CONNECT 2000\n", "OK").await?, vec![1; BYTES]);
    peer.write_u8(has_file.into()).await?;
    let began = Instant::now();
    peer.write_all(&data).await?;
    peer.read_u8().await?;
    let inward = began.elapsed();
    let (_, outward) = timed(peer.read_exact(&mut data)).await?;
    // It hangs up once it has cleared up, which must not slow the next sample.
    peer.read_to_end(&mut data).await?;
    Ok([inward, outward])
}

async fn full_snapshot(factory: &Factory) -> Result<[Duration; 1]> {
    let spec = Spec { memory_mib: FULL_MEMORY_MIB, ..Spec::default() }.resolved()?;
    let vm = by_hand::exercised(factory, &spec).await?;
    stream(&vm, dirty(FULL_DIRTY_MIB)).await?;
    let Vm { jail, agent, .. } = vm;
    // Room for the page cache of both files, so that the jail's limit does not slow it.
    let limits = Limits {
        cpus: spec.cpus,
        memory_mib: 3 * FULL_MEMORY_MIB,
        largest_file_mib: spec.disk_mib,
        share: Share::Full,
    };
    for (name, length) in [("full", FULL_MEMORY_MIB * MIB), ("fullstate", 0)] {
        let file = File::create_new(jail.private_path(name))?;
        file.set_permissions(Permissions::from_mode(0o666))?;
        file.set_len(length)?;
        jail.furnish(&[(name, &file, Access::Write)], Some(limits)).await?;
    }
    factory.driver.pause(&jail, Some(agent)).await?;
    let body = json!({
        "snapshot_type": "Full",
        "snapshot_path": format!("/{FILES}/fullstate"),
        "mem_file_path": format!("/{FILES}/full"),
    });
    let body = body.to_string();
    let request =
        format!("PUT /snapshot/create HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let (_, took) = timed(ask(&jail, "control", &request, "HTTP/1.1 204")).await?;
    jail.destroy().await;
    Ok([took])
}
