"""Sizes and durations as the CLI takes them. Zero is refused, as the wire takes it for "the default"."""

import math
import re
from datetime import timedelta

MIB = 1 << 20
_NUMBER = r"(\d+(?:\.\d+)?)"
_SIZE = re.compile(rf"{_NUMBER} ?(?:([KMGT])I?)?B?")
_SPAN = re.compile(rf"{_NUMBER} ?(ms|s|m|h|d) ?")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def count(value: int) -> int:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{value!r} is not a whole number from 1")
    return value


def size(value: int | str) -> int:
    """In bytes. Every unit is a power of 1024."""
    if not isinstance(value, str):
        return count(value)
    if not (found := _SIZE.fullmatch(value.upper())) or not float(found[1]):
        raise ValueError(f'{value!r} is not a size; write one like "512M" or "2G"')
    return math.ceil(float(found[1]) * (1 << 10 * " KMGT".index(found[2] or " ")))


def mebibytes(value: str) -> int:
    if not isinstance(value, str) or value[-1:].isdigit():
        raise ValueError(f'{value!r} needs a unit, such as "{value}M" or "{value}G"')
    return math.ceil(size(value) / MIB)


def milliseconds(value: float | timedelta | str) -> int:
    """A number counts seconds."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, str):
        if _SPAN.sub("", value):
            raise ValueError(f'{value!r} is not a duration; give seconds, or write one like "1m30s"')
        value = sum(float(number) * _SECONDS[unit] for number, unit in _SPAN.findall(value))
    if not 0.001 <= value < math.inf:
        raise ValueError("a duration must be 1 ms or more, and finite")
    return round(value * 1000)
