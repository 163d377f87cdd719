//! All that an unprivileged worker can ask of root, apart from `installer::Request`.
//!
//! A request is one packet of JSON. Files travel beside it as descriptors, so root never follows a
//! path that the worker controls.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, anyhow};
use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const MAX_PACKET: usize = 16 << 10;
const MAX_FDS: usize = 8;

/// Where a VMM finds the files that were shared with it.
pub const FILES: &str = "files";
/// Where a VMM may make sockets.
pub const SOCKETS: &str = "sockets";

#[derive(Deserialize, Serialize)]
pub enum HelperRequest {
    /// Comes with the socket that the keeper is to listen on, and the file for its [`Ending`].
    Make { name: String },
    /// Kills the jail's processes. Fails while they are still dying.
    Remove { name: String },
    /// Removes what all of the worker's jails had in common.
    Dismantle,
}

#[derive(Deserialize, Serialize)]
pub enum KeeperRequest {
    /// Answered with the [`SOCKETS`] folder and the keeper's pidfd.
    Open,
    /// Comes with one file for each name.
    Furnish { files: Vec<(String, Access)>, limits: Option<Limits> },
    /// May come with the guest's memory, as the VMM's stdin.
    Start { args: Vec<String> },
    /// Answered with the [`FILES`] folder.
    Files,
    /// Answered with the sockets that hear the guest.
    Listen,
    /// Answered with the files of an `Inspection`. It may first stop the VMM for good.
    Inspect { freeze: bool },
    /// Changes that part of its limits.
    Share { cpus: u32, share: Share },
    /// Ends the VMM, and so has its [`Ending`] written.
    Kill,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
pub enum Access {
    Read,
    Write,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Limits {
    pub cpus: u32,
    pub memory_mib: u64,
    pub largest_file_mib: u64,
    pub share: Share,
}

/// A VM's claim on the host's CPUs.
#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
pub enum Share {
    Full,
    /// A quarter of one vCPU's when they are contended, for work that no user waits for.
    Background,
    /// A tenth of one CPU at most.
    Trickle,
}

/// How a VMM ended.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Ending {
    pub code: Option<i32>,
    pub signal: Option<i32>,
    /// It went past its own memory limit, which is not the same as the host running out.
    pub overran_memory: bool,
    /// The last of what the guest printed on its console.
    pub console: String,
    /// The last of what the VMM or its keeper had to say.
    pub complaint: String,
}

#[derive(Debug, thiserror::Error)]
#[error("there was no answer")]
pub struct NoAnswer;

pub fn socket_pair() -> Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub fn call(
    socket: impl AsFd,
    request: &impl Serialize,
    fds: &[BorrowedFd],
) -> Result<Vec<OwnedFd>> {
    send(&socket, request, fds)?;
    await_reply(socket)
}

pub fn await_reply(socket: impl AsFd) -> Result<Vec<OwnedFd>> {
    let (reply, fds): (Result<(), String>, _) = receive(socket)?.ok_or(NoAnswer)?;
    reply.map(|()| fds).map_err(|error| anyhow!(error))
}

pub fn reply(socket: impl AsFd, result: Result<Vec<OwnedFd>>) -> Result<()> {
    let fds: Vec<_> = result.iter().flatten().map(AsFd::as_fd).collect();
    send(socket, &result.as_ref().map(drop).map_err(|error| format!("{error:#}")), &fds)
}

fn send(socket: impl AsFd, message: &impl Serialize, fds: &[BorrowedFd]) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(fds));
    let packet = serde_json::to_vec(message)?;
    retry_on_intr(|| {
        sendmsg(&socket, &[IoSlice::new(&packet)], &mut control, SendFlags::NOSIGNAL)
    })?;
    Ok(())
}

/// `None` once the other side has gone.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> Result<Option<(T, Vec<OwnedFd>)>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut packet = [0; MAX_PACKET];
    let received = retry_on_intr(|| {
        recvmsg(&socket, &mut [IoSliceMut::new(&mut packet)], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    match &packet[..received.bytes] {
        [] => Ok(None),
        packet => Ok(Some((serde_json::from_slice(packet)?, fds))),
    }
}

/// Refuses a name that could be more than one step of a path.
pub fn plain(name: &str) -> Result<&str> {
    let is_plain = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric());
    is_plain.then_some(name).with_context(|| format!("{name:?} is not a plain name"))
}
