import filecmp
from pathlib import Path

import pytest

import mayfly


def pytest_sessionstart():
    source, installed = Path(__file__).parents[1] / "src/mayfly", Path(mayfly.__file__).parent
    names = [path.name for path in source.glob("*.py")]
    if filecmp.cmpfiles(source, installed, names, shallow=False)[0] != names:
        pytest.exit(f"{installed} is not this checkout's client; run python/check", returncode=1)
