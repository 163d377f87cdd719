import json
import os
import subprocess
import uuid
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

# On a plain port each running command holds a connection, and the SDK would wait for ever at 200.
os.environ["E2B_MAX_CONNECTIONS"] = "1000"

from e2b import Sandbox

# Emulated VMs on a busy machine are slow to start.
PATIENT = {"timeout": 3600, "request_timeout": 300}


@pytest.fixture(scope="session")
def sandbox():
    """Shared, so no test may end it."""
    with Sandbox.create(envs={"GIVEN": "at creation"}, metadata={"role": "shared"}, **PATIENT) as shared:
        yield shared


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def create(cleanup):
    return lambda template=None, **options: cleanup.enter_context(
        Sandbox.create(template, **PATIENT | options)
    )


@pytest.fixture
def folder(sandbox):
    path = f"/home/user/{uuid.uuid4().hex}"
    sandbox.files.make_dir(path)
    return path


@pytest.fixture(scope="session")
def mayfly():
    def call(*words, input=None, key=None):
        env = os.environ | ({"MAYFLY_API_KEY": key} if key else {})
        ended = subprocess.run(["mayfly", *words], input=input, env=env, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    return call


@pytest.fixture(scope="session")
def tenant(mayfly):
    def make(*options, root=True):
        name = f"t{uuid.uuid4().hex[:8]}"

        def grant(*words):
            mayfly("tenant", "grant", name, *words, "--reason", "tests", "--expires", "2h")

        key = mayfly("tenant", "create", name, *options).strip()
        grant("emulated")
        if root:
            grant("root")
        return SimpleNamespace(name=name, key=key, api_key=f"e2b_{key.encode().hex()}", grant=grant)

    return make


@pytest.fixture(scope="session")
def site():
    """A host in the harness's mock internet."""
    ip = os.environ["MAYFLY_TEST_SITE_IP"]

    def requests():
        events = map(json.loads, Path(os.environ["MAYFLY_TEST_SITE_LOG"]).read_text().splitlines())
        return [event for event in events if event["kind"] == "request" and event["to"] == ip]

    return SimpleNamespace(domain=os.environ["MAYFLY_TEST_SITE"], ip=ip, requests=requests)
