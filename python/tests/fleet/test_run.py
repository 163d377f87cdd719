import asyncio
import hashlib
import json
import os
import random
import subprocess
from pathlib import Path

import pytest

from mayfly import AsyncClient, Client, Error, Refused, Unavailable


def shell(script):
    return ["sh", "-c", script]


def test_inputs_reach_the_command_and_its_outputs_come_back(client, tmp_path):
    tool = tmp_path / "bin/tool"
    tool.parent.mkdir()
    tool.write_text("#!/bin/sh\necho from a folder")
    tool.chmod(0o755)
    script = r"""cat - /task/a.txt; echo $GREETING $PWD; /task/repo/bin/tool; printf '\377' >&2
        mkdir -p out/deep; cp /task/a.txt out/deep/b; ln -s /etc/passwd out/link; exit 3"""
    result = client.run(
        shell(script),
        stdin="é\n",
        files={"a.txt": b"file\n", "repo": tmp_path},
        env={"GREETING": "hello"},
        cwd="/tmp",
        output=["/tmp/out", "absent"],
    )
    assert (result.outcome, result.exit_code, result.signal, result.ok) == ("exited", 3, None, False)
    assert result.stdout == "é\nfile\nhello /tmp\nfrom a folder\n"
    assert (result.stderr, result.stderr_bytes) == ("\ufffd", b"\xff")
    assert (result.files, result.missing_outputs) == ({"/tmp/out/deep/b": b"file\n"}, ["absent"])
    assert (result.attempts, result.worker) == (1, "worker-1")
    assert result.isolation in ("emulated", "firecracker")
    assert result.run_ms > 0


def test_large_inputs_and_outputs_are_exact(client, tmp_path):
    stdin, file = (random.Random(seed).randbytes(5 << 20) for seed in (1, 2))
    (tmp_path / "file").write_bytes(file)
    result = client.run(["cat"], stdin=stdin, files={"file": tmp_path / "file"}, output="file")
    digests = [
        hashlib.sha256(data).digest() for data in (result.stdout_bytes, result.files["file"], stdin, file)
    ]
    assert digests[:2] == digests[2:]
    assert result.ok
    assert not result.truncated


def test_a_repeated_key_finds_the_first_task(client):
    command, key = ["cat", "/proc/sys/kernel/random/uuid"], os.urandom(8).hex()
    first, second = (client.run(command, idempotency_key=key) for _ in range(2))
    assert first.ok
    assert (first.id, first.stdout) == (second.id, second.stdout)


def test_a_secret_is_added_on_the_way_to_an_allowed_host_and_others_are_denied(client, cli):
    domain = os.environ["MAYFLY_TEST_SITE"]
    cli("secret", "set", "from-python", "--host", f"api.{domain}", input="a-token")
    script = f"id -u; curl -sS https://api.{domain}/python; curl -s https://www.{domain}/"
    result = client.run(shell(script), profile="root", allow=f"api.{domain}", secrets="from-python")
    assert result.stdout == "0\nhello\n"
    assert {denial.target for denial in result.denied} == {f"www.{domain}"}
    heard = map(json.loads, Path(os.environ["MAYFLY_TEST_SITE_LOG"]).read_text().splitlines())
    [request] = [event for event in heard if event.get("path") == "/python"]
    assert request["headers"]["authorization"] == "Bearer a-token"


def test_a_refusal_comes_in_the_fleets_words(client):
    with pytest.raises(Refused, match="no-such-template"):
        client.run(["true"], template="no-such-template")
    with pytest.raises(Refused, match="memory in MiB must be from 128"):
        client.run(["true"], memory="1M")
    for stdin in (b"", bytes(32 << 20)):
        with Client(api_key="mf_wrong") as stranger, pytest.raises(Refused) as error:
            stranger.run(["true"], stdin=stdin)
        assert error.value.code == "UNAUTHENTICATED"
    client.close()
    with pytest.raises(Error, match="closed"):
        client.run(["true"])


def test_async_calls_overlap():
    async def both():
        async with AsyncClient() as client:
            return await asyncio.gather(client.run(["echo", "a"]), client.run(["sleep", "60"], timeout=0.2))

    first, second = asyncio.run(both())
    assert (first.stdout, second.outcome, second.exit_code) == ("a\n", "timeout", None)


def test_tls_is_checked_against_the_given_authority(tmp_path, cli):
    new = "openssl req -x509 -days 1 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=fleet"
    for name in ("right", "wrong"):
        words = f"{new} -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem".split()
        subprocess.run(words, cwd=tmp_path, check=True, capture_output=True)
    ports, tls = "--listen 127.0.0.1:0 --fleet-listen 127.0.0.1:0", "--tls-cert right.pem --tls-key right.key"
    words = f"mayfly scheduler --lifeline --dir data --name s1 {ports} {tls}".split()
    log = tmp_path / "log"
    with log.open("w") as stderr, subprocess.Popen(words, cwd=tmp_path, stdin=subprocess.PIPE, stderr=stderr):
        cli.wait(lambda: "serving users on " in log.read_text())
        url = "https://" + log.read_text().partition("serving users on ")[2].partition(",")[0]
        with (
            Client(url, "mf_wrong", ca=tmp_path / "right.pem") as client,
            pytest.raises(Refused, match="key"),
        ):
            client.run(["true"])
        for ca in (tmp_path / "wrong.pem", None):
            with Client(url, "mf_wrong", ca=ca) as client, pytest.raises(Unavailable, match=r"(?i)verify"):
                client.run(["true"])
