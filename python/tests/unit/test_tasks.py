import time
import tracemalloc
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest

from mayfly import Task
from mayfly._spool import Spool


def encode(*tasks, **defaults):
    with closing(Spool()) as spool:
        spool.fill(tasks, defaults)
        return spool, [task for part in spool.parts for task in spool.request("", part).tasks]


@pytest.mark.parametrize("timeout", [90, 90.0, "1m30s", "1.5m", "90000ms", timedelta(seconds=90)])
def test_a_duration_may_be_written_in_several_ways(timeout):
    assert encode(Task(["true"], timeout=timeout))[1][0].command.timeout_ms == 90_000


@pytest.mark.parametrize(("text", "mib"), [("512M", 512), ("512MiB", 512), ("1.5gb", 1536), ("1K", 1)])
def test_sizes_are_binary(text, mib):
    assert encode(Task(["true"], memory=text))[0].shapes[0].memory_mib == mib


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"memory": 512}, 'memory: 512 needs a unit, such as "512M"'),
        ({"disk": "0G"}, "disk: '0G' is not a size"),
        ({"timeout": 0}, "timeout: a duration must be 1 ms or more"),
        ({"timeout": "30"}, "timeout: '30' is not a duration"),
        ({"cpus": 0}, "cpus: 0 is not a whole number from 1"),
        ({"profile": "admin"}, "profile: 'admin' is neither"),
        ({"env": {"A": 1}}, "env: it takes a str"),
        ({"files": {"a.py": 1}}, "a.py: it takes a str, bytes or a Path"),
        ({"files": ["a.py"]}, "files: it takes {path: contents}"),
        ({"stdin": Path("/dev/null")}, "stdin: /dev/null is not a plain file"),
        ({"output": [1]}, "output: it takes a str"),
        ({"secrets": ["api"]}, "name the hosts in `allow`"),
        ({"bandwidth": "1M"}, "name the hosts in `allow`"),
    ],
)
def test_a_bad_option_is_named_with_its_task(options, words):
    with pytest.raises(ValueError, match=r"^task 'bad': ") as error:
        encode(Task(["true"]), Task(["true"], id="bad", **options))
    assert words in str(error.value)


def test_other_mistakes_are_named_too():
    with pytest.raises(TypeError, match="no option 'image'"):
        Task(["true"], image="alpine")
    with pytest.raises(TypeError, match="list of words"):
        Task("ls -l")
    with pytest.raises(ValueError, match="one or more str"):
        encode(Task(["sleep", 1]))
    with pytest.raises(TypeError, match="Task objects"):
        encode(["true"])
    with pytest.raises(ValueError, match="two tasks have the id 0"):
        encode(Task(["true"]), Task(["true"], id=0))


def test_a_task_replaces_the_defaults_but_adds_to_env_and_files():
    own = Task(["true"], env={"B": "own"}, files={"b": "2"}, cwd="/tmp", timeout=None, allow=[])
    defaults = {"env": {"A": "1", "B": "2"}, "files": {"a": "1"}, "cwd": "/", "timeout": 5}
    spool, [first, _, last] = encode(
        own, Task(["true"]), Task(["true"]), allow="a.test, b.test:443", secrets="api", **defaults
    )
    assert dict(first.command.env) == {"A": "1", "B": "own"}
    assert [file.path for file in first.inputs.files] == ["a", "b"]
    assert (first.command.cwd, first.command.timeout_ms, last.shape) == ("/tmp", 5000, 1)
    closed, online = spool.shapes
    assert not closed.HasField("egress")
    assert (online.egress.allow, online.egress.secrets) == (["a.test", "b.test:443"], ["api"])


def test_the_smallest_inputs_ride_along_and_equal_large_ones_share_a_blob(tmp_path):
    large = bytes(2 << 20)
    (tmp_path / "large").write_bytes(large)
    files = {"a": "a" * 9000, "b": "b" * 8000, "c": large, "d": tmp_path / "large"}
    spool, [task] = encode(Task(["true"], files=files, stdin=""))
    assert [bool(file.contents.blob) for file in task.inputs.files] == [True, False, True, True]
    assert len(spool.parts[0].blobs) == 2
    assert task.inputs.HasField("stdin")


@pytest.mark.parametrize("pause", [0, 1.1])
def test_each_task_gets_a_folder_and_a_large_file_as_they_were_when_it_was_made(tmp_path, pause):
    def tasks():
        for letter in b"ab":
            (tmp_path / "large").write_bytes(bytes([letter]) * (2 << 20))
            time.sleep(pause)
            yield from [Task(["true"], files={".": tmp_path}, stdin=tmp_path / "large")] * 2

    with closing(Spool()) as spool:
        spool.fill(tasks(), {})
        inputs = [task.inputs for task in spool.request("", spool.parts[0]).tasks]
    for a, same, b, _ in ([one.archive.blob for one in inputs], [one.stdin.blob for one in inputs]):
        assert a == same != b


def test_a_file_past_the_limit_is_refused_before_it_is_read(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(2 << 30)
    with pytest.raises(ValueError, match="limited to 1024 MiB"):
        encode(Task(["true"], stdin=tmp_path / "huge"))


def test_memory_does_not_grow_with_the_inputs():
    tasks = (Task(["true"], stdin=b"%8d" % number * (1000 if number % 2 else 9000)) for number in range(2000))
    with closing(Spool()) as spool:
        tracemalloc.start()
        spool.fill(tasks, {})
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        requests = [spool.request("", part) for part in spool.parts]
    assert peak < 16 << 20
    assert sum(len(request.tasks) for request in requests) == 2000
    assert max(request.ByteSize() for request in requests) < 1.01 * (1 << 20)
