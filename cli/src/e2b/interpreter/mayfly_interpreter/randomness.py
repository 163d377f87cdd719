"""Keeps copies of one kernel from drawing the same numbers, unless a cell has asked for just that."""

import functools
import os
import pickle
import random
import ssl
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import numpy.random


class Generator:
    """A module's global generator, and whether user code has chosen its state."""

    def __init__(self, module: ModuleType, get_state: str, set_state: str) -> None:
        self.seed_afresh: Callable[[], None] = module.seed
        self.is_chosen = False
        # Libraries save the state, seed, and put it back. That chooses nothing.
        self.saved_by_chance = b""
        after(module, "seed", self.note_seed)
        after(module, get_state, self.note_save)
        after(module, set_state, self.note_restore)

    def note_seed(self, seed: object, _: object) -> None:
        self.is_chosen = seed is not None

    def note_save(self, _: object, state: object) -> None:
        if not self.is_chosen:
            self.saved_by_chance = pickle.dumps(state)

    def note_restore(self, state: object, _: object) -> None:
        self.is_chosen = pickle.dumps(state) != self.saved_by_chance


def after(module: ModuleType, name: str, note: Callable[[object, object], None]) -> None:
    """Has a function of the module report its first argument and its result."""
    original = getattr(module, name)

    @functools.wraps(original)
    def noted(*arguments: object, **named: object) -> object:
        result = original(*arguments, **named)
        note(next(iter([*arguments, *named.values()]), None), result)
        return result

    # Pickle finds a function by these.
    noted.__module__, noted.__qualname__ = module.__name__, name
    setattr(module, name, noted)


class Randomness:
    def __init__(self) -> None:
        self.generators = [
            Generator(random, "getstate", "setstate"),
            Generator(numpy.random, "get_state", "set_state"),
        ]
        self.boot_id = ""

    def diverge(self) -> None:
        """Reseeds before a kernel's first cell, and before its first in each copy of the VM."""
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        if boot_id == self.boot_id:
            return
        self.boot_id = boot_id
        ssl.RAND_add(os.urandom(32), 32)
        for generator in self.generators:
            if not generator.is_chosen:
                generator.seed_afresh()
