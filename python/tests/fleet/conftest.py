"""These need the variables of a `mayfly dev` fleet, and `mayfly` on PATH."""

import json
import subprocess
import time

import pytest

import mayfly


class Cli:
    def __call__(self, *words, input=None):
        command = ["mayfly", *words]
        return subprocess.run(
            command, input=input, stdout=subprocess.PIPE, text=True, check=True
        ).stdout.strip()

    def rows(self, *words):
        return json.loads(self(*words, "--json"))

    def last_batch(self):
        return self.rows("batch", "status")[-1]

    def tasks(self):
        return [row for row in self.rows("sandbox", "list") if row["kind"] == "task"]

    def wait(self, holds):
        deadline = time.monotonic() + 90
        while not holds():
            assert time.monotonic() < deadline, "gave up waiting"
            time.sleep(0.1)


@pytest.fixture
def cli():
    return Cli()


@pytest.fixture
def client():
    with mayfly.Client() as client:
        yield client
