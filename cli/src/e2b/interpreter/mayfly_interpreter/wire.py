"""What passes between a context and its kernel: lines of JSON.

A kernel first sends its pid. It answers each cell with events, as the client will get them, and then END.
Once it has died, its keeper sends DIED and the exit code.
"""

import json
from typing import TypedDict

MAX_EVENT_BYTES = 64 << 20
END = b'{"type": "end_of_execution"}\n'
DIED = b"died "


class Cell(TypedDict):
    code: str
    # The first holds for this cell alone.
    cell_env: dict[str, str]
    sandbox_env: dict[str, str]


def line(value: object) -> bytes:
    return json.dumps(value, allow_nan=False).encode() + b"\n"


def error(name: str, value: str, traceback: str = "") -> bytes:
    return line({"type": "error", "name": name, "value": value, "traceback": traceback})
