//! Moves bytes between two sockets, without copying them where it can.

use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read};
use std::net::Shutdown;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::pipe::{SpliceFlags, splice};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep_until, timeout};

use super::flow::{Direction, Flow};

pub const MAX_STEP: usize = 512 << 10;

/// How long a pipe waits for a full socket. After that its bytes are copied out, as pipes are scarce.
const PIPE_PATIENCE: Duration = Duration::from_millis(20);
const MAX_SPARE_PIPES: usize = 32;

/// All are empty, so no connection sees another's bytes. One that a failure leaves bytes in is dropped.
static SPARE_PIPES: Mutex<Vec<Pipe>> = Mutex::new(Vec::new());

struct Pipe(PipeReader, PipeWriter);

impl Pipe {
    fn take() -> io::Result<Self> {
        if let Some(spare) = SPARE_PIPES.lock().pop() {
            return Ok(spare);
        }
        let (reader, writer) = io::pipe()?;
        let _only_slower = rustix::pipe::fcntl_setpipe_size(&writer, MAX_STEP);
        Ok(Self(reader, writer))
    }

    fn give_back(self) {
        let mut spares = SPARE_PIPES.lock();
        if spares.len() < MAX_SPARE_PIPES {
            spares.push(self);
        }
    }

    /// `left` is how much it holds.
    async fn empty_into(mut self, to: &TcpStream, mut left: usize) -> io::Result<()> {
        let spliced = timeout(PIPE_PATIENCE, async {
            while left > 0 {
                let send = || Ok(splice(&self.0, None, to, None, left, SpliceFlags::NONBLOCK)?);
                left -= to.async_io(Interest::WRITABLE, send).await?;
            }
            io::Result::Ok(())
        });
        spliced.await.unwrap_or(Ok(()))?;
        let mut rest = vec![0; left];
        self.0.read_exact(&mut rest)?;
        self.give_back();
        write_all(to, &rest).await
    }
}

/// Closing the socket, as the worker's death does, then drops what it has yet to send, and the peer
/// sees a reset, which it can't take for a whole transfer.
pub fn make_abrupt(socket: &TcpStream) -> io::Result<()> {
    SockRef::from(socket).set_linger(Some(Duration::ZERO))
}

pub fn make_gentle(socket: &TcpStream) -> io::Result<()> {
    SockRef::from(socket).set_linger(None)
}

fn finish(socket: &TcpStream) -> io::Result<()> {
    SockRef::from(socket).shutdown(Shutdown::Write)
}

/// Does `read` once there is something to read, and it is the connection's turn.
async fn in_turn<T>(
    flow: &Flow,
    direction: Direction,
    from: &TcpStream,
    mut read: impl FnMut() -> io::Result<T>,
) -> io::Result<(T, Option<Arc<()>>)> {
    loop {
        from.readable().await?;
        // Readiness does not count against the task's share of its thread.
        tokio::task::coop::consume_budget().await;
        let backlog = (direction == Direction::Out).then(|| Arc::clone(&flow.gate.backlog));
        flow.gate.meter.bandwidth.turn().await;
        match from.try_io(Interest::READABLE, &mut read) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            read => return Ok((read?, backlog)),
        }
    }
}

/// A receiver that has gone ends only this direction, since its last words may be on their way.
pub async fn to_the_end(
    flow: &Flow,
    direction: Direction,
    from: &TcpStream,
    to: &TcpStream,
) -> io::Result<()> {
    pass(flow, direction, from, to, u64::MAX).await?;
    let _already_gone = finish(to);
    Ok(())
}

/// Says whether all `count` bytes were passed on.
pub async fn pass(
    flow: &Flow,
    direction: Direction,
    from: &TcpStream,
    to: &TcpStream,
    mut count: u64,
) -> io::Result<bool> {
    while count > 0 {
        let step = || {
            let most = flow.step().min(count.try_into().unwrap_or(usize::MAX));
            let pipe = Pipe::take()?;
            match splice(from, None, &pipe.1, None, most, SpliceFlags::NONBLOCK) {
                Ok(moved) => flow.spend(direction, moved).map(|()| (pipe, moved)),
                Err(error) => {
                    pipe.give_back();
                    Err(error.into())
                }
            }
        };
        let ((pipe, moved), _backlog) = in_turn(flow, direction, from, step).await?;
        if pipe.empty_into(to, moved).await.is_err() || moved == 0 {
            return Ok(false);
        }
        count -= moved as u64;
    }
    Ok(true)
}

pub async fn write_all(to: &TcpStream, mut data: &[u8]) -> io::Result<()> {
    while !data.is_empty() {
        to.writable().await?;
        match to.try_write(data) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            written => data = &data[written?..],
        }
    }
    Ok(())
}

/// Adds to `buffer` what the guest sends next, and says whether there was any.
pub async fn read_more(flow: &Flow, guest: &TcpStream, buffer: &mut Vec<u8>) -> io::Result<bool> {
    let read = || {
        let mut piece = [0; 16 << 10];
        let most = flow.step().min(piece.len());
        let count = rustix::io::read(guest, &mut piece[..most])?;
        buffer.extend(&piece[..count]);
        Ok(count)
    };
    let (count, _) = in_turn(flow, Direction::Out, guest, read).await?;
    flow.spend(Direction::Out, count)?;
    Ok(count > 0)
}

/// A socket for a library to use, which ends as the relay's do. The guest's is also metered.
pub struct Socket {
    stream: TcpStream,
    flow: Option<Arc<Flow>>,
    /// By direction.
    waits: [Option<Pin<Box<Sleep>>>; 2],
}

impl Socket {
    pub fn new(stream: TcpStream, flow: Option<Arc<Flow>>) -> Self {
        Self { stream, flow, waits: [None, None] }
    }

    /// Ready with the most bytes to move now.
    fn poll_turn(&mut self, direction: Direction, context: &mut Context<'_>) -> Poll<usize> {
        let Some(flow) = &self.flow else { return Poll::Ready(usize::MAX) };
        while let Some(until) = flow.gate.meter.bandwidth.busy_until() {
            ready!(
                self.waits[direction as usize]
                    .insert(Box::pin(sleep_until(until)))
                    .as_mut()
                    .poll(context)
            );
        }
        Poll::Ready(flow.step())
    }

    fn spend(&self, direction: Direction, count: usize) -> io::Result<()> {
        self.flow.as_ref().map_or(Ok(()), |flow| flow.spend(direction, count))
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let most = ready!(self.poll_turn(Direction::Out, context)).min(buffer.remaining());
        let mut part = ReadBuf::new(buffer.initialize_unfilled_to(most));
        ready!(Pin::new(&mut self.stream).poll_read(context, &mut part))?;
        let count = part.filled().len();
        Poll::Ready(self.spend(Direction::Out, count).map(|()| buffer.advance(count)))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let most = ready!(self.poll_turn(Direction::In, context)).min(data.len());
        let count = ready!(Pin::new(&mut self.stream).poll_write(context, &data[..most]))?;
        Poll::Ready(self.spend(Direction::In, count).map(|()| count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(make_gentle(&self.stream).and_then(|()| finish(&self.stream)))
    }
}
