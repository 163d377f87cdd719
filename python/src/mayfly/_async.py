import asyncio
import os
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing, closing
from typing import Self, Unpack

from ._config import Config
from ._fleet import PATIENCE, Fleet
from ._regions import Regions, wish_of
from ._result import Result
from ._session import Session
from ._spool import Spool
from ._task import Options, Task, given


class AsyncClient:
    """`Client`, for asyncio. It belongs to the event loop that first uses it."""

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        ca: str | os.PathLike[str] | None = None,
        patience: float = PATIENCE,
        region: str | Sequence[str] | None = None,
        spill: bool = False,
    ) -> None:
        self._session = Session(Regions(Fleet(Config(url, api_key, ca), patience), wish_of(region, spill)))

    async def run(
        self,
        command: Sequence[str],
        *,
        priority: int = 0,
        idempotency_key: str | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """As `Client.run`. Cancelling the call cancels the command."""
        with closing(Spool()) as spool:
            await asyncio.to_thread(spool.fill_with_one, Task(command, **options))
            return await self._session.run(spool, priority, idempotency_key)

    async def map(
        self,
        tasks: Iterable[Task],
        *,
        progress: bool | None = None,
        priority: int = 0,
        idempotency_key: str | None = None,
        **defaults: Unpack[Options],
    ) -> AsyncGenerator[Result, None]:
        """As `Client.map`. `tasks` is read on another thread."""
        with closing(Spool()) as spool:
            await asyncio.to_thread(spool.fill, tasks, given(defaults))
            async with aclosing(self._session.map(spool, priority, idempotency_key, progress)) as groups:
                async for results in groups:
                    for result in results:
                        yield result

    async def close(self) -> None:
        """Cancels whatever is still running."""
        await self._session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
