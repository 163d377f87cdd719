"""A task as its caller describes it, and as the contract does."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypedDict, Unpack

from . import _units
from ._proto.types_pb2 import PROFILE_ROOT, PROFILE_STRICT, Command, Egress, Spec

Contents = str | bytes | os.PathLike[str]
"""The text, the bytes, or where they are on this machine."""

# The CLI's mark for an id that is a number, so that each reads the other's batches.
_NUMBER = "\x01"


class Options(TypedDict, total=False):
    """As the options of `mayfly run`. None is the same as leaving one out."""

    stdin: Contents | None
    files: Mapping[str, Contents] | None
    output: str | Sequence[str] | None
    env: Mapping[str, str] | None
    cwd: str | None
    user: str | None
    timeout: float | timedelta | str | None
    max_output: int | str | None
    max_processes: int | None

    template: str | None
    cpus: int | None
    memory: str | None
    disk: str | None
    profile: Literal["strict", "root"] | None
    labels: str | Sequence[str] | None
    agent: str | None

    allow: str | Sequence[str] | None
    secrets: str | Sequence[str] | None
    bandwidth: int | str | None
    max_egress: int | str | None
    max_connections: int | None
    max_lookups: int | None
    repeatable: bool | None


class Task:
    """A command for `map`. Its `id` comes back in its result, and is its place in the map by default."""

    __slots__ = ("command", "id", "options")

    def __init__(
        self, command: Sequence[str], *, id: str | int | None = None, **options: Unpack[Options]
    ) -> None:
        if isinstance(command, str | bytes):
            raise TypeError('a command is a list of words; for a shell, write ["sh", "-c", "..."]')
        self.command = list(command)
        self.id = id
        self.options = given(options)

    def __repr__(self) -> str:
        return f"Task({self.command!r}, id={self.id!r})"


def given(options: Options) -> dict[str, Any]:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"there is no option {min(unknown)!r}")
    return {name: value for name, value in options.items() if value is not None}


def over(defaults: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    options = {**defaults, **own}
    for name in ("env", "files"):
        if name in defaults and name in own:
            options[name] = {**defaults[name], **own[name]}
    return options


def encode_id(id: str | int) -> str:
    if isinstance(id, int):
        return f"{_NUMBER}{id:d}"
    if not isinstance(id, str) or id.startswith(_NUMBER):
        raise TypeError("an id is an int, or a str that does not start with U+0001")
    return id


def decode_id(id: str) -> str | int:
    return int(id[1:]) if id.startswith(_NUMBER) else id


def _list(value: str | Iterable[str]) -> list[str]:
    return [value] if isinstance(value, str) else [_text(word) for word in value]


def _words(value: str | Iterable[str]) -> list[str]:
    return [word.strip() for word in ",".join(_list(value)).split(",") if word.strip()]


def _profile(name: str) -> int:
    if name not in ("strict", "root"):
        raise ValueError(f'{name!r} is neither "strict" nor "root"')
    return PROFILE_ROOT if name == "root" else PROFILE_STRICT


def _text(value: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"it takes a str, and was given {type(value).__name__}")
    return value


def _variables(env: Mapping[str, str]) -> dict[str, str]:
    return {_text(name): _text(value) for name, value in dict(env).items()}


# For each option, its field and what makes that field's value.
_Table = Mapping[str, tuple[str, Callable[[Any], object]]]
_COMMAND: _Table = {
    "output": ("outputs", _list),
    "env": ("env", _variables),
    "cwd": ("cwd", _text),
    "user": ("user", _text),
    "timeout": ("timeout_ms", _units.milliseconds),
    "max_output": ("max_output", _units.size),
    "max_processes": ("max_processes", _units.count),
}
_SPEC: _Table = {
    "template": ("template", _text),
    "cpus": ("cpus", _units.count),
    "memory": ("memory_mib", _units.mebibytes),
    "disk": ("disk_mib", _units.mebibytes),
    "profile": ("profile", _profile),
    "labels": ("labels", _list),
    "agent": ("agent", _text),
}
_EGRESS: _Table = {
    "allow": ("allow", _words),
    "secrets": ("secrets", _words),
    "bandwidth": ("bytes_per_second", _units.size),
    "max_egress": ("max_bytes", _units.size),
    "max_connections": ("max_connections", _units.count),
    "max_lookups": ("max_lookups", _units.count),
    "repeatable": ("repeatable", bool),
}


def _fields(table: _Table, options: Mapping[str, Any]) -> dict[str, Any]:
    fields = {}
    for name, value in options.items():
        if name in table:
            field, convert = table[name]
            try:
                fields[field] = convert(value)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{name}: {error}") from None
    return fields


def command_of(argv: Sequence[str], options: Mapping[str, Any]) -> Command:
    if not argv or not all(isinstance(word, str) for word in argv):
        raise ValueError("a command is a list of one or more str")
    return Command(argv=argv, **_fields(_COMMAND, options))


def spec_of(options: Mapping[str, Any]) -> Spec:
    spec, egress = Spec(**_fields(_SPEC, options)), _fields(_EGRESS, options)
    if egress.get("allow"):
        spec.egress.CopyFrom(Egress(**egress))
    elif "allow" not in egress and any(egress[field] for field in egress.keys() - {"repeatable"}):
        raise ValueError("secrets and network limits allow nothing by themselves; name the hosts in `allow`")
    return spec
