"""Forks kernels. Each has a keeper, which is its parent and reports how it ended."""

import gc
import os
import signal
import socket
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from . import wire

READY = b"+"


def serve(server: socket.socket) -> NoReturn:
    """Each message brings a kernel's socket, stdout and stderr."""
    # The server's own process has no use for these libraries.
    from .kernel import Kernel

    kernel = Kernel()
    # A collection would otherwise copy every page that the kernels share.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    server.sendall(READY)
    while fds := socket.recv_fds(server, 1, 3)[1]:
        if os.fork() == 0:
            server.close()
            exit_after(keep, kernel.serve, fds)
        for fd in fds:
            os.close(fd)
    os._exit(0)


def keep(serve_cells: Callable[[socket.socket], None], fds: list[int]) -> None:
    channel = socket.socket(fileno=fds[0])
    channel.set_inheritable(False)
    for number, fd in enumerate(fds[1:], start=1):
        os.dup2(fd, number)
        os.close(fd)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    pid = os.fork()
    if pid == 0:
        os.setsid()
        Path("/proc/self/oom_score_adj").write_text("500")
        exit_after(serve_cells, channel)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    # It may have died in the middle of a line.
    channel.sendall(b"\0\n%s%d\n" % (wire.DIED, code))


def exit_after(work: Callable[..., None], *arguments: object) -> NoReturn:
    """A child must never return into the nursery's loop."""
    try:
        work(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
