"""A context, which outlives its kernels, and the server's end of one kernel."""

import asyncio
import codecs
import os
import signal
import socket
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress

from . import wire

# Takes events. While it waits, so does the cell.
Sink = Callable[[bytes], Awaitable[None]]

PIPE_BYTES = 1 << 20
INTERRUPTS = 5
INTERRUPT_PAUSE_SECONDS = 2


async def discard(_: bytes) -> None:
    pass


def printed(stream: str, text: str) -> bytes:
    return wire.line({"type": stream, "text": text, "timestamp": time.time_ns()})


class Output:
    """A kernel's stdout or stderr, which its subprocesses share."""

    def __init__(self, name: str, sink: Sink) -> None:
        self.name, self.sink = name, sink
        self.fd, self.kernel_fd = os.pipe()
        os.set_blocking(self.fd, False)
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.turn = asyncio.Lock()

    async def pass_on(self) -> bool:
        """Passes on all that has been written so far. False at the end of the pipe."""
        async with self.turn:
            try:
                data = os.read(self.fd, PIPE_BYTES)
            except BlockingIOError:
                return True
            if text := self.decoder.decode(data):
                await self.sink(printed(self.name, text))
            return bool(data)

    async def follow(self) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        while await self.pass_on():
            readable.clear()
            loop.add_reader(self.fd, readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(self.fd)


class KernelLink:
    """Its own task sees the kernel through, from its start to its end, whatever callers give up."""

    def __init__(self, nursery: socket.socket, cwd: str) -> None:
        self.sink: Sink = discard
        self.outputs = [Output(name, self.emit) for name in ("stdout", "stderr")]
        self.is_idle = asyncio.Event()
        self.pid: int | None = None
        # Why it is dead, or about to be.
        self.fate = ""
        ours, theirs = socket.socketpair()
        fds = [theirs.detach(), *(output.kernel_fd for output in self.outputs)]
        socket.send_fds(nursery, [b"+"], fds)
        for fd in fds:
            os.close(fd)
        self.listener = asyncio.create_task(self.listen(ours, cwd))

    async def emit(self, event: bytes) -> None:
        await self.sink(event)

    async def listen(self, channel: socket.socket, cwd: str) -> None:
        reader, self.writer = await asyncio.open_connection(sock=channel, limit=wire.MAX_EVENT_BYTES)
        self.writer.write(wire.line(cwd))
        followers = [asyncio.create_task(output.follow()) for output in self.outputs]
        ending = "went away"
        with suppress(ConnectionError):
            while event := await reader.readline():
                for output in self.outputs:
                    await output.pass_on()
                if event.startswith(wire.DIED):
                    ending = describe(int(event.removeprefix(wire.DIED)))
                    break
                if self.pid is None and event.rstrip().isdigit():
                    self.pid = int(event)
                    if self.fate:
                        self.signal(signal.SIGKILL)
                    else:
                        self.is_idle.set()
                elif event == wire.END:
                    self.is_idle.set()
                elif event.endswith(b"}\n"):
                    await self.emit(event)
        self.kill(ending)
        self.writer.close()
        for follower in followers:
            follower.cancel()
        await asyncio.wait(followers)
        for output in self.outputs:
            os.close(output.fd)
        self.is_idle.set()

    async def run(self, cell: wire.Cell, sink: Sink) -> None:
        """If it is cancelled, it returns only once the cell has stopped."""
        await self.is_idle.wait()
        if self.fate:
            return
        self.sink = sink
        self.is_idle.clear()
        self.writer.write(wire.line(cell))
        try:
            await self.is_idle.wait()
        finally:
            self.sink = discard
            await self.interrupt()

    async def interrupt(self) -> None:
        for _ in range(INTERRUPTS):
            if self.is_idle.is_set():
                return
            self.signal(signal.SIGINT)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.is_idle.wait(), INTERRUPT_PAUSE_SECONDS)
        if not self.is_idle.is_set():
            self.kill("ignored an interrupt, and was killed")

    def kill(self, fate: str) -> None:
        if not self.fate:
            self.fate = fate
            self.signal(signal.SIGKILL)

    def signal(self, number: int) -> None:
        if self.pid is not None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)


def describe(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with {exit_code}"
    hint = ", perhaps for lack of memory" if exit_code == -signal.SIGKILL else ""
    return f"was killed by signal {-exit_code}{hint}"


class Context:
    def __init__(self, nursery: socket.socket, cwd: str) -> None:
        self.id, self.nursery, self.cwd = str(uuid.uuid4()), nursery, cwd
        self.kernel: KernelLink | None = None
        self.is_removed = False
        self.turn = asyncio.Lock()

    def listed(self) -> dict[str, str]:
        return {"id": self.id, "language": "python", "cwd": self.cwd}

    def prepare(self) -> KernelLink:
        self.kernel = self.kernel or KernelLink(self.nursery, self.cwd)
        return self.kernel

    async def run(self, cell: wire.Cell, sink: Sink) -> None:
        async with self.turn:
            if self.kernel and (fate := self.kernel.fate):
                self.kernel = None
                await sink(printed("stderr", f"The last kernel {fate}, so its variables are gone.\n"))
            kernel = self.prepare()
            if self.is_removed:
                kernel.kill("was removed")
            await kernel.run(cell, sink)
            if kernel.fate:
                self.kernel = None
                await sink(wire.error("DeadKernelError", f"the kernel {kernel.fate}; its variables are gone"))

    def restart(self) -> None:
        """The next cell gets a new kernel."""
        if self.kernel:
            self.kernel.kill("was removed" if self.is_removed else "was restarted")
            self.kernel = None

    def remove(self) -> None:
        self.is_removed = True
        self.restart()
