"""Runs untrusted commands on a Mayfly fleet, each in a microVM of its own."""

from ._async import AsyncClient
from ._errors import Cancelled, ConfigError, Error, Refused, Unavailable
from ._result import Alert, Denial, Outcome, Result
from ._sync import Client
from ._task import Options, Task

__all__ = [
    "Alert",
    "AsyncClient",
    "Cancelled",
    "Client",
    "ConfigError",
    "Denial",
    "Error",
    "Options",
    "Outcome",
    "Refused",
    "Result",
    "Task",
    "Unavailable",
]
