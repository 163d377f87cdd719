"""Runs one context's cells, in a process of its own."""

import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from typing import cast

from . import wire
from .randomness import Randomness
from .shell import Shell

# What these import and cache is then in the snapshot.
REHEARSAL = [
    "import numpy, pandas, matplotlib.pyplot",
    "pandas.DataFrame({'x': numpy.arange(3.0)})",
    "matplotlib.pyplot.plot([0, 1]); matplotlib.pyplot.title('warm')",
]


class Kernel:
    def __init__(self) -> None:
        self.randomness = Randomness()
        self.shell = Shell.make()
        self.sandbox_env: dict[str, str] = {}
        self.sending = threading.Lock()
        self.is_interruptible = False
        for code in REHEARSAL:
            self.shell.run_cell(code).raise_error()
        self.shell.run_cell("raise ValueError('tracebacks are slow at first')")
        self.shell.reset()

    def serve(self, channel: socket.socket) -> None:
        self.channel, self.pid = channel, os.getpid()
        self.shell.send = self.send
        signal.signal(signal.SIGINT, self.interrupt)
        for stream in (sys.stdout, sys.stderr):
            cast(TextIOWrapper, stream).reconfigure(line_buffering=True, write_through=False)
        sys.path[0], sys.argv = "", [""]
        requests = channel.makefile("rb")
        self.send(wire.line(self.pid))
        os.chdir(json.loads(requests.readline()))
        for request in requests:
            self.run(json.loads(request))
            if os.getpid() != self.pid:
                # The cell has forked, and this is its child.
                return
            self.send(wire.END)

    def run(self, cell: wire.Cell) -> None:
        self.randomness.diverge()
        # What an earlier cell has assigned stays.
        os.environ.update(cell["sandbox_env"].items() - self.sandbox_env.items())
        self.sandbox_env = cell["sandbox_env"]
        self.send(wire.line({"type": "number_of_executions", "execution_count": self.shell.execution_count}))
        with variables(cell["cell_env"]):
            try:
                self.is_interruptible = True
                self.shell.execute(cell["code"])
                self.is_interruptible = False
            except KeyboardInterrupt:
                self.is_interruptible = False
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream and not stream.closed:
                stream.flush()

    def interrupt(self, *_: object) -> None:
        # Half an event would garble the next. The context repeats a signal that had no effect.
        if self.is_interruptible and not self.sending.locked():
            raise KeyboardInterrupt

    def send(self, event: bytes) -> None:
        if len(event) > wire.MAX_EVENT_BYTES:
            event = wire.error("ResultTooLarge", f"a result may take {wire.MAX_EVENT_BYTES >> 20} MiB")
        # The events of a cell's child processes would be mixed up with ours.
        if os.getpid() == self.pid:
            with self.sending:
                self.channel.sendall(event)


@contextmanager
def variables(env: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in env if name in os.environ}
    os.environ.update(env)
    yield
    for name in env:
        os.environ.pop(name, None)
    os.environ.update(before)
