//! Connections from the worker: vsock under Firecracker, and a virtio serial port under QEMU.

use std::fs::{self, File};
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use mayfly_proto::{AGENT_GREETING, AGENT_VSOCK_PORT};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::sync::oneshot;
use tokio_vsock::{VMADDR_CID_ANY, VMADDR_CID_HOST, VsockAddr, VsockListener};
use tonic::transport::server::Connected;

type Connections = BoxStream<'static, io::Result<Connection>>;

/// The worker names the channel on the kernel's command line, which becomes PID 1's environment.
pub fn connections() -> io::Result<Connections> {
    match std::env::var("MAYFLY_CHANNEL").as_deref() {
        Ok("serial") => Ok(serial()),
        _ => vsock(),
    }
}

fn vsock() -> io::Result<Connections> {
    let listener = VsockListener::bind(VsockAddr::new(VMADDR_CID_ANY, AGENT_VSOCK_PORT))?;
    Ok(Box::pin(stream::unfold(listener, |listener| async {
        loop {
            let Ok((mut socket, peer)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(10)).await;
                continue;
            };
            if peer.cid() == VMADDR_CID_HOST
                && AsyncWriteExt::write_all(&mut socket, AGENT_GREETING).await.is_ok()
            {
                return Some((Ok(Connection(Box::pin(socket))), listener));
            }
        }
    })))
}

/// A port carries one connection at a time. Reopening it discards what the last one left, and the
/// worker says nothing until it is greeted, so no byte crosses from one connection to the next.
fn serial() -> Connections {
    Box::pin(stream::unfold(oneshot::channel::<()>().1, |last_closed| async {
        let _ = last_closed.await;
        let (open, closed) = oneshot::channel();
        let port = tokio::task::spawn_blocking(greet_on_port).await.ok()?;
        // SAFETY: a file's descriptor stays open, and the same, for as long as it is held.
        let port = port.and_then(|port| Ok(unsafe { AsyncFd::register(port) }?));
        Some((port.map(|port| Connection(Box::pin(SerialPort { port, _open: open }))), closed))
    }))
}

/// Blocks until a worker is connected.
fn greet_on_port() -> io::Result<File> {
    let device = loop {
        let port = fs::read_dir("/sys/class/virtio-ports")?.next().transpose()?;
        match port.map(|port| std::path::Path::new("/dev").join(port.file_name())) {
            Some(device) if device.exists() => break device,
            _ => std::thread::sleep(Duration::from_millis(10)),
        }
    };
    let mut port = File::options().read(true).write(true).open(device)?;
    port.write_all(AGENT_GREETING)?;
    rustix::io::ioctl_fionbio(&port, true)?;
    Ok(port)
}

/// Ends for good at the first hang-up, even if another worker has connected since.
struct SerialPort {
    port: AsyncFd<File>,
    _open: oneshot::Sender<()>,
}

impl AsyncRead for SerialPort {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            let mut guard = ready!(self.port.poll_read_ready(context))?;
            if guard.ready().is_read_closed() {
                return Poll::Ready(Ok(()));
            }
            // SAFETY: no byte of it is made uninitialized.
            let space = unsafe { buffer.unfilled_mut() };
            if let Ok(read) = guard.try_io(|port| read_pages(port.get_ref(), space)) {
                let count = read?;
                // SAFETY: the kernel has just filled that many.
                unsafe { buffer.assume_init(count) };
                buffer.advance(count);
                return Poll::Ready(Ok(()));
            }
        }
    }
}

/// The driver gives at most a page for each part of a read, and the kernel stops at a short part.
fn read_pages(port: &File, space: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
    let mut pages = space.chunks_mut(4096);
    let parts: [_; 32] = std::array::from_fn(|_| {
        let page = pages.next().unwrap_or_default();
        libc::iovec { iov_base: page.as_mut_ptr().cast(), iov_len: page.len() }
    });
    // SAFETY: there are that many parts, and each lies in `space` or is empty.
    let count = unsafe { libc::readv(port.as_raw_fd(), parts.as_ptr(), 32) };
    count.try_into().map_err(|_| io::Error::last_os_error())
}

impl AsyncWrite for SerialPort {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            let mut guard = ready!(self.port.poll_write_ready(context))?;
            if guard.ready().is_write_closed() {
                return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
            }
            if let Ok(written) = guard.try_io(|port| port.get_ref().write(data)) {
                return Poll::Ready(written);
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

trait Duplex: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Duplex for T {}

pub struct Connection(Pin<Box<dyn Duplex>>);

impl Connected for Connection {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.0.as_mut().poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.0.as_mut().poll_write(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.as_mut().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.as_mut().poll_shutdown(context)
    }
}
