import atexit
import os
import weakref
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from typing import Self, Unpack

from . import _background
from ._config import Config
from ._fleet import PATIENCE, Fleet
from ._regions import Regions, wish_of
from ._result import Result
from ._session import Session
from ._spool import Spool
from ._task import Options, Task, given


class Client:
    """A handle on one fleet, which threads may share.

    What is left out comes from MAYFLY_URL, MAYFLY_API_KEY, MAYFLY_CA and MAYFLY_REGION. `url` may list
    several replicas, with commas between. `patience` is how many seconds of an outage a call waits out.
    Work runs in `region`, or in the first of several that has room. `spill` allows any other after those.
    """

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
        self._loop = _background.loop()
        # One that is collected has no work under way, so nothing waits for its connections to close.
        weakref.finalize(self, self._loop.clean_up, self._session.close, 0).atexit = False
        _clients.add(self)

    def run(
        self,
        command: Sequence[str],
        *,
        priority: int = 0,
        idempotency_key: str | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """Runs a command in a fresh VM. Ctrl-C cancels it."""
        with closing(Spool()) as spool:
            spool.fill_with_one(Task(command, **options))
            return self._loop.wait(lambda: self._session.run(spool, priority, idempotency_key))

    def map(
        self,
        tasks: Iterable[Task],
        *,
        progress: bool | None = None,
        priority: int = 0,
        idempotency_key: str | None = None,
        **defaults: Unpack[Options],
    ) -> Generator[Result, None, None]:
        """Runs each task in a fresh VM, and yields one result for each, as they finish.

        Nothing starts until the first result is asked for. Ctrl-C, or leaving the loop, cancels what is left.
        A task's own options replace `defaults`, except that `env` and `files` add to them.
        `progress` draws a bar on stderr, which by default it does if that is a terminal.
        """
        with closing(Spool()) as spool:
            spool.fill(tasks, given(defaults))
            groups = self._session.map(spool, priority, idempotency_key, progress)
            try:
                while results := self._loop.wait(lambda: anext(groups, None)):
                    yield from results
            finally:
                self._loop.clean_up(groups.aclose)

    def close(self) -> None:
        """Cancels whatever is still running. So does the end of the program."""
        self._loop.clean_up(self._session.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_clients: weakref.WeakSet[Client] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for client in list(_clients):
        client.close()
