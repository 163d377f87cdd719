import asyncio
import json
import os
import signal
import subprocess
import sys

import pytest

from mayfly import AsyncClient, Cancelled, Client, Refused, Task

QUICK_AND_ENDLESS = [Task(["true"]), Task(["sleep", "600"])]


def assert_cancelled(cli):
    assert cli.last_batch()["state"] in ("cancelling", "cancelled")
    cli.wait(lambda: cli.last_batch()["running"] == 0)


def test_each_task_gets_its_own_result_under_a_progress_bar(client, cli, capfd):
    tasks = [
        Task(["sh", "-c", "echo $A $B; cat shared"], env={"B": "own"}),
        Task(["cat"], id="large", stdin=b"x" * 100_000),
        Task(["sh", "-c", "seq 1000; kill -9 $$"], id=7, max_output=4),
    ]
    results = client.map(iter(tasks), env={"A": "a", "B": "b"}, files={"shared": "text"}, progress=True)
    found = sorted((one.index, one.id, one.stdout, one.signal, one.truncated) for one in results)
    assert found == [
        (0, 0, "a own\ntext", None, False),
        (1, "large", "x" * 100_000, None, False),
        (2, 7, "1\n2\n", 9, True),
    ]
    bar = capfd.readouterr().err.splitlines()[-1]
    assert "3/3" in bar
    assert "exited=2, signaled=1" in bar
    printed = cli("batch", "results", cli.last_batch()["id"])
    assert {json.loads(line)["id"] for line in printed.splitlines()} == {0, "large", 7}
    assert list(client.map([])) == []


def test_a_repeated_key_replays_the_results_and_refuses_other_tasks(client):
    tasks, key = (
        [Task(["cat", "/proc/sys/kernel/random/uuid"], env={"A": "1", "B": "2"})],
        os.urandom(8).hex(),
    )
    first, second = (list(client.map(tasks, idempotency_key=key)) for _ in range(2))
    assert first[0].ok
    assert first == second
    with pytest.raises(Refused, match="key"):
        list(client.map([Task(["true"])], idempotency_key=key))


def test_a_refusal_names_its_task_and_leaves_nothing_waiting(client, cli):
    with pytest.raises(Refused, match=r"^task 'b': .*no-such-template"):
        list(client.map([Task(["true"]), Task(["true"], id="b", template="no-such-template")]))
    with pytest.raises(Refused, match=r"bad-path.*can't name a file"):
        list(client.map([Task(["true"], id="bad-path", files={"../up": ""})]))
    assert_cancelled(cli)


def test_leaving_the_loop_cancels_the_rest(client, cli):
    for result in client.map(QUICK_AND_ENDLESS):
        assert result.ok
        break
    assert_cancelled(cli)


def test_closing_the_client_cancels_a_map_that_is_still_held(cli):
    with Client() as client:
        results = client.map(QUICK_AND_ENDLESS)
        assert next(results).ok
    assert_cancelled(cli)
    with pytest.raises(Cancelled, match="closed"):
        next(results)


def test_a_batch_that_someone_else_cancels_gives_its_results_and_then_an_error(client, cli):
    results = client.map(QUICK_AND_ENDLESS)
    assert next(results).ok
    cli("batch", "cancel", cli.last_batch()["id"])
    assert next(results).outcome == "cancelled"
    with pytest.raises(Cancelled, match="was cancelled"):
        next(results)


@pytest.mark.parametrize("closes", [True, False])
def test_leaving_an_async_loop_cancels_the_rest(cli, closes):
    async def first():
        client = AsyncClient()
        async for result in client.map(QUICK_AND_ENDLESS):
            assert result.ok
            break
        if closes:
            await client.close()

    asyncio.run(first())
    assert_cancelled(cli)


PROGRAMS = {
    "map": "results = Client().map([Task(['sleep', '600'])]); next(results)",
    "held map": "held = Client().map([Task(['true']), Task(['sleep', '600'])]); next(held); sleep(600)",
    "async map": "asyncio.run(anext(AsyncClient().map([Task(['sleep', '600'])])))",
    "run": "Client().run(['sleep', '600'])",
    "async run": "asyncio.run(AsyncClient().run(['sleep', '600']))",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_ctrl_c_cancels_what_is_left(cli, name):
    def is_busy():
        batches = cli.rows("batch", "status")
        return cli.tasks() or any(one["running"] == 1 and one["done"] == one["tasks"] - 1 for one in batches)

    # A suite that runs in the background inherits an ignored SIGINT.
    prelude = """import asyncio, signal; from time import sleep; from mayfly import *
signal.signal(signal.SIGINT, signal.default_int_handler)\n"""
    with subprocess.Popen(
        [sys.executable, "-c", prelude + PROGRAMS[name]], stderr=subprocess.PIPE
    ) as program:
        try:
            cli.wait(is_busy)
        finally:
            program.send_signal(signal.SIGINT)
        assert program.communicate(timeout=30)[1].endswith(b"KeyboardInterrupt\n")
    cli.wait(lambda: not is_busy())
