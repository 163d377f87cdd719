"""The event loop that does the work of every `Client`, on a thread of its own."""

import asyncio
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent import futures
from functools import cache
from typing import Any, TypeVar

from ._errors import Error
from ._jobs import CANCEL_SECONDS

T = TypeVar("T")

CLEAN_UP_SECONDS = CANCEL_SECONDS + 1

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
        outcome: futures.Future[T] = futures.Future()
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

    def clean_up(
        self, work: Callable[[], Coroutine[Any, Any, None]], seconds: float = CLEAN_UP_SECONDS
    ) -> None:
        """Waits at most `seconds`, and reports no failure.

        The garbage collector may call this on any thread, holding a lock that the loop needs.
        """
        if os.getpid() == self._pid and not sys.is_finalizing():
            done = asyncio.run_coroutine_threadsafe(work(), self._loop)
            if seconds and threading.current_thread() is not self._thread:
                futures.wait([done], seconds)


_only_loop = cache(Loop)


def loop() -> Loop:
    with _making:
        return _only_loop()
