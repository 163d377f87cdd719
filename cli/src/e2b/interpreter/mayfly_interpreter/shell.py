"""IPython, with its results and errors turned into events."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from IPython.core.async_helpers import get_asyncio_loop
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.formatters import DisplayFormatter
from IPython.core.history import HistoryManager
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from . import results, wire


class MainResult(DisplayHook):
    shell: "Shell"

    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: results.Bundle, md_dict: object = None) -> None:
        self.shell.send(results.event(format_dict, is_main=True))


class Displays(DisplayPublisher):
    shell: "Shell"

    def publish(self, data: results.Bundle, *_: object, **__: object) -> None:
        self.shell.send(results.event(data, is_main=False))

    def clear_output(self, wait: bool = False) -> None:
        """What was sent can't be taken back."""


class Shell(InteractiveShell):
    send: Callable[[bytes], None] = staticmethod(lambda _: None)
    has_reported_error = False
    display_formatter: DisplayFormatter
    history_manager: HistoryManager
    # `!command` then writes to the kernel's own stdout and stderr, with no terminal between.
    system = InteractiveShell.system_raw

    @classmethod
    def make(cls) -> "Shell":
        config = Config()
        config.HistoryManager.enabled = False
        shell: Shell = cls.instance(
            config=config,
            colors="nocolor",
            displayhook_class=MainResult,
            display_pub_class=Displays,
            loop_runner=run_to_end,
            separate_in="",
        )
        results.add_formatters(shell.display_formatter)
        shell.enable_matplotlib("inline")
        return shell

    def execute(self, code: str) -> None:
        self.has_reported_error = False
        result = self.run_cell(code, store_history=True)
        error = result.error_before_exec or result.error_in_exec
        # Some errors, such as an unknown magic, get no traceback.
        if error is not None and not self.has_reported_error:
            self._showtraceback(type(error), error, [])
        # It would otherwise keep every plot.
        self.history_manager.outputs.clear()

    def _showtraceback(self, etype: type[BaseException], evalue: BaseException, stb: list[str]) -> None:
        self.has_reported_error = True
        self.send(wire.error(etype.__name__, str(evalue), self.InteractiveTB.stb2text(stb)))

    @contextmanager
    def _tee(self, channel: str) -> Iterator[None]:
        """IPython's own keeps all that a cell prints in memory."""
        yield

    def enable_gui(self, gui: str | None = None) -> None:
        """Inline plots need no event loop."""

    def ask_exit(self) -> NoReturn:
        raise SystemExit


def run_to_end(cell: Coroutine[Any, Any, object]) -> object:
    """Runs a cell that awaits. One that was interrupted must not wake up during the next."""
    loop: asyncio.AbstractEventLoop = get_asyncio_loop()
    task = loop.create_task(cell)
    try:
        return loop.run_until_complete(task)
    except KeyboardInterrupt:
        task.cancel()
        return loop.run_until_complete(task)
