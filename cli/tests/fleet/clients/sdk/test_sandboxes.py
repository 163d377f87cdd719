import uuid
from datetime import UTC, datetime

import e2b
import pytest
from e2b import NotFoundException, Sandbox, SandboxQuery, SandboxState
from support import curl, eventually, output, port_url, serve


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds()


def listed(**query):
    pages, found = Sandbox.list(SandboxQuery(**query), limit=1), []
    while pages.has_next:
        found.append([info.sandbox_id for info in pages.next_items()])
    return found


@pytest.mark.oldest
@pytest.mark.tls
def test_a_sandbox_is_described_extended_and_killed(create):
    metadata = {"job": f"a&b={uuid.uuid4()} é%20"}
    sandbox = create(metadata=metadata, timeout=1000)
    info = sandbox.get_info()
    assert (info.metadata, info.state, info.template_id) == (metadata, SandboxState.RUNNING, "base")
    assert (info.cpu_count, info.memory_mb) == (1, 512)
    assert listed(metadata=metadata) == [[sandbox.sandbox_id]]

    assert output(Sandbox.connect(sandbox.sandbox_id, timeout=10), "echo same") == "same"
    assert 800 < seconds_left(sandbox) <= 1000
    sandbox.connect(timeout=2000)
    assert 1800 < seconds_left(sandbox) <= 2000
    sandbox.set_timeout(500)
    assert 300 < seconds_left(sandbox) <= 500

    assert sandbox.is_running() and sandbox.kill()
    assert not sandbox.is_running() and not sandbox.kill()
    with pytest.raises(NotFoundException):
        Sandbox.connect(sandbox.sandbox_id)
    with pytest.raises(e2b.TimeoutException, match="not found"):
        sandbox.commands.run("true")


def test_a_list_comes_in_pages_and_a_timeout_kills(create):
    metadata = {"job": str(uuid.uuid4())}
    first, second = create(metadata=metadata), create(metadata=metadata)
    assert sorted(listed(metadata=metadata)) == sorted([[first.sandbox_id], [second.sandbox_id]])
    first.set_timeout(1)
    eventually(lambda: not first.is_running())
    assert listed(metadata=metadata) == [[second.sandbox_id]]


@pytest.mark.oldest
def test_metrics_are_the_guests_own(sandbox):
    latest = eventually(sandbox.get_metrics)[-1]
    assert latest.cpu_count == 1 and 0 <= latest.cpu_used_pct <= 100
    assert 0 < latest.mem_used < latest.mem_total <= 512 << 20
    assert 0 <= latest.disk_used < latest.disk_total <= 2 << 30


@pytest.mark.oldest
def test_a_pause_keeps_processes(create):
    metadata = {"job": str(uuid.uuid4())}
    sandbox = create(metadata=metadata)
    waiter = sandbox.commands.run("read -r word; echo $word", background=True, stdin=True, timeout=0)
    waiter.disconnect()
    sandbox.pause()
    assert not sandbox.is_running()
    assert listed(metadata=metadata, state=[SandboxState.PAUSED]) == [[sandbox.sandbox_id]]
    waiter = sandbox.connect().commands.connect(waiter.pid)
    sandbox.commands.send_stdin(waiter.pid, "awake\n")
    assert waiter.wait().stdout == "awake\n"


def test_a_sandbox_pauses_at_its_timeout_and_wakes_on_use(create):
    sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    serve(sandbox, 8000)
    for use in (lambda: output(sandbox, "echo up") == "up", lambda: curl(port_url(sandbox, 8000))[0] == 200):
        sandbox.set_timeout(1)
        eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED)
        assert use()


@pytest.mark.oldest
def test_a_snapshot_starts_sandboxes_until_it_is_deleted(sandbox, folder, create):
    sandbox.files.write(f"{folder}/state", "before")
    snapshot = sandbox.create_snapshot().snapshot_id
    sandbox.files.write(f"{folder}/state", "after")
    assert snapshot in [one.snapshot_id for one in sandbox.list_snapshots().next_items()]
    assert create(snapshot).files.read(f"{folder}/state") == "before"
    assert Sandbox.delete_snapshot(snapshot) and not Sandbox.delete_snapshot(snapshot)
    with pytest.raises(e2b.SandboxException, match="404"):
        create(snapshot)


def test_forks_start_alike_and_go_their_own_ways(sandbox, folder, cleanup):
    sandbox.files.write(f"{folder}/state", "shared")
    forks = [cleanup.enter_context(fork) for fork in sandbox.fork(count=2)]
    forks[0].files.write(f"{folder}/state", "changed")
    states = [output(one, f'echo "$(<{folder}/state) $GIVEN"') for one in (*forks, sandbox)]
    assert states == ["changed at creation", "shared at creation", "shared at creation"]
