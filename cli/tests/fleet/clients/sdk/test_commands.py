import asyncio
import hashlib
import os

import pytest
from e2b import AsyncSandbox, CommandExitException, NotFoundException, PtySize, SandboxException
from e2b import TimeoutException as Timeout
from support import eventually, output


@pytest.mark.oldest
@pytest.mark.tls
def test_a_command_streams_both_outputs_and_its_exit_code(sandbox):
    streamed = []
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run("echo né; echo oops >&2; exit 3", on_stdout=streamed.append)
    assert (failure.value.exit_code, failure.value.stdout, failure.value.stderr) == (3, "né\n", "oops\n")
    assert streamed == ["né\n"]


@pytest.mark.oldest
def test_a_command_has_its_user_folder_and_variables(sandbox):
    script = 'echo "$(whoami) $PWD $HOME $GIVEN"'
    assert output(sandbox, f"{script}; sudo whoami") == "user /home/user /home/user at creation\nroot"
    assert output(sandbox, script, user="root", cwd="/etc", envs={"GIVEN": "now"}) == "root /etc /root now"


@pytest.mark.parametrize("options", [{"user": "nonesuch"}, {"cwd": "/nonesuch"}])
def test_a_missing_user_or_folder_is_named(sandbox, options):
    with pytest.raises(Exception, match="nonesuch"):
        sandbox.commands.run("true", **options)


@pytest.mark.oldest
@pytest.mark.tls
def test_a_command_outlives_its_connection_and_is_found_by_its_pid(sandbox):
    started = sandbox.commands.run('read -r word; echo "$$ got $word"', background=True, stdin=True)
    started.disconnect()
    [listed] = [process for process in sandbox.commands.list() if process.pid == started.pid]
    assert "got $word" in listed.args[-1]
    again = sandbox.commands.connect(started.pid)
    sandbox.commands.send_stdin(started.pid, "it\n")
    assert again.wait().stdout == f"{started.pid} got it\n"


@pytest.mark.oldest
def test_a_killed_command_is_gone(sandbox):
    sleeper = sandbox.commands.run("sleep 1000", background=True)
    assert sleeper.kill()
    with pytest.raises(CommandExitException):
        sleeper.wait()
    assert not sandbox.commands.kill(sleeper.pid)
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(sleeper.pid)


def test_a_timeout_ends_the_process(sandbox):
    with pytest.raises(Timeout):
        sandbox.commands.run("sleep 4321", timeout=2)
    eventually(lambda: output(sandbox, "pgrep -fc 'sleep 432[1]' || true") == "0")


def test_a_daemon_outlives_the_command_that_started_it(sandbox):
    pid = output(sandbox, "nohup sleep 1000 >/dev/null 2>&1 & echo $!")
    assert output(sandbox, f"kill {pid} && echo alive") == "alive"


@pytest.mark.oldest
@pytest.mark.tls
def test_a_terminal_takes_input_and_a_new_size(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), envs={"WORD": "typed"})
    sandbox.pty.resize(terminal.pid, PtySize(rows=33, cols=101))
    sandbox.pty.send_stdin(terminal.pid, b"echo $WORD $(stty size); exit\n")
    shown = []
    assert terminal.wait(on_pty=shown.append).exit_code == 0
    assert b"typed 33 101\r\n" in b"".join(shown)


def test_50_mib_of_stdin_arrive_whole(sandbox):
    data = os.urandom(50 << 20)
    summer = sandbox.commands.run("md5sum", background=True, stdin=True, timeout=300)
    sandbox.commands.send_stdin(summer.pid, data, request_timeout=300)
    sandbox.commands.close_stdin(summer.pid)
    assert summer.wait().stdout.split()[0] == hashlib.md5(data).hexdigest()


def test_a_command_line_of_1_mib_runs(sandbox):
    text = os.urandom(1 << 19).hex()
    assert output(sandbox, f"printf %s {text} | md5sum").split()[0] == hashlib.md5(text.encode()).hexdigest()


def test_a_command_line_past_the_limit_is_refused(sandbox):
    with pytest.raises(SandboxException, match="(?i)large|long|at most"):
        sandbox.commands.run(": " + "x" * (64 << 20))


def test_300_commands_run_at_once(create):
    count, sandbox = 300, create()

    async def crowd():
        same = await AsyncSandbox.connect(sandbox.sandbox_id, request_timeout=300)
        # None can end before all have started.
        script = "read -r word; echo $word {}"
        options = {"background": True, "stdin": True, "timeout": 500}
        handles = await asyncio.gather(
            *(same.commands.run(script.format(n), **options) for n in range(count))
        )
        assert len(await same.commands.list()) == count
        await asyncio.gather(*(same.commands.send_stdin(handle.pid, "go\n") for handle in handles))
        return [(await handle.wait()).stdout for handle in handles]

    assert asyncio.run(crowd()) == [f"go {n}\n" for n in range(count)]
