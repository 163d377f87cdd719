"""The work that a client has under way. Each job is a task of its own, so it can outlast its caller for
long enough to cancel what is left."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from ._errors import Cancelled, Error
from ._jobs import run_batch, run_task
from ._regions import Regions
from ._result import Result
from ._spool import Spool

T = TypeVar("T")


class Session:
    def __init__(self, regions: Regions) -> None:
        self._regions = regions
        self._jobs: set[asyncio.Task[Any]] = set()
        self._closed = False

    async def run(self, spool: Spool, priority: int, key: str | None) -> Result:
        job = self._start(run_task(self._regions, spool, priority, key))
        try:
            await asyncio.wait([job])
            return _outcome(job)
        finally:
            await _stop(job)

    async def map(
        self, spool: Spool, priority: int, key: str | None, progress: bool | None
    ) -> AsyncGenerator[list[Result], None]:
        if not spool.count:
            return
        queue: asyncio.Queue[list[Result] | None] = asyncio.Queue()

        async def deliver(results: list[Result]) -> None:
            queue.put_nowait(results)
            await queue.join()

        job = self._start(run_batch(self._regions, spool, priority, key, progress, deliver))
        job.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while results := await queue.get():
                queue.task_done()
                yield results
            _outcome(job)
        finally:
            await _stop(job)

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*map(_stop, self._jobs))
        await self._regions.fleet.close()

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        if self._closed:
            work.close()
            raise Error("the client is closed")
        job = asyncio.create_task(work)
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        return job


def _outcome(job: asyncio.Task[T]) -> T:
    if job.cancelled():
        raise Cancelled("the client was closed")
    return job.result()


async def _stop(job: asyncio.Task[Any]) -> None:
    if not job.cancelling():
        job.cancel()
    await asyncio.wait([job])
    # Whoever stops a job has no use for its failure, which asyncio would otherwise log.
    with suppress(asyncio.CancelledError):
        job.exception()
