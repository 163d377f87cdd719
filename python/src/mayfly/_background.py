"""The event loop that does the work of every `Client`, on a thread of its own."""

import asyncio
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cache
from typing import TypeVar

from ._errors import Error

T = TypeVar("T")

_making = threading.Lock()


class Loop:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="mayfly", daemon=True)
        self._thread.start()

    def wait(self, work: Callable[[], Awaitable[T]]) -> T:
        """If the wait is interrupted, so is the work, which is then given time to clean up."""
        if os.getpid() != self._pid:
            raise Error('gRPC does not survive a fork; start processes with the "spawn" method')
        outcome: Future[T] = Future()
        started: list[asyncio.Task[None]] = []

        async def carry_out() -> None:
            try:
                outcome.set_result(await work())
            except BaseException as error:
                outcome.set_exception(error)

        def start() -> None:
            started.append(self._loop.create_task(carry_out()))

        async def stop() -> None:
            for task in started:
                task.cancel()
                await asyncio.wait([task])

        try:
            self._loop.call_soon_threadsafe(start)
            outcome.exception()
        except BaseException:
            asyncio.run_coroutine_threadsafe(stop(), self._loop).result()
            raise
        return outcome.result()

    def clean_up(self, work: Callable[[], Awaitable[None]]) -> None:
        """For finalizers, which may run on the loop's own thread, or once that thread is gone."""
        if threading.current_thread() is self._thread:
            asyncio.ensure_future(work(), loop=self._loop)  # noqa: RUF006
        elif os.getpid() == self._pid and not sys.is_finalizing():
            self.wait(work)


_only_loop = cache(Loop)


def loop() -> Loop:
    with _making:
        return _only_loop()
