"""`run_code`, on a fleet that has had `mayfly e2b interpreter`."""

import base64
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import ALL_TRAFFIC, NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox
from support import eventually

PATIENT = {"timeout": 3600, "request_timeout": 600}
DRAW = "import random, numpy; [random.random(), numpy.random.rand(), numpy.random.default_rng().random()]"


@pytest.fixture(scope="module")
def box():
    with Sandbox.create(envs={"GIVEN": "at creation"}, **PATIENT) as shared:
        yield shared


@pytest.fixture
def run(box):
    """Runs cells in a context of the test's own."""
    context = box.create_code_context()
    yield lambda code, **options: box.run_code(code, context=context, **options)
    box.remove_code_context(context)


def draw(sandbox, **options):
    return sandbox.run_code(DRAW, **options).results[0].json


def all_differ(*draws):
    numbers = [number for drawn in draws for number in drawn]
    return len(set(numbers)) == len(numbers) == 3 * len(draws)


def test_the_first_cell_finds_the_libraries_loaded_and_the_next_its_variables(box):
    first = box.run_code("import sys; x = 41; {'numpy', 'pandas', 'matplotlib.pyplot'} <= sys.modules.keys()")
    second = box.run_code("x + 1", language="python")
    assert [(cell.text, cell.execution_count) for cell in (first, second)] == [("True", 1), ("42", 2)]


def test_output_streams_while_the_cell_runs(box, run):
    code = """
import os, subprocess, sys, time
print("né")
while not os.path.exists("/tmp/heard"): time.sleep(0.05)
subprocess.run("echo child; echo trouble >&2", shell=True)
!echo magic
sys.stdout.write("unfinished");"""
    cell = run(code, on_stdout=lambda _: box.files.write("/tmp/heard", ""), timeout=120)
    assert ("".join(cell.logs.stdout), cell.logs.stderr) == ("né\nchild\nmagic\nunfinished", ["trouble\n"])
    assert cell.results == [] and cell.error is None


def test_floods_of_both_outputs_at_once_arrive_whole(run):
    logs = run("!yes é | head -n 500000 & yes ü | head -n 500000 >&2; wait", timeout=120).logs
    assert ("".join(logs.stdout), "".join(logs.stderr)) == ("é\n" * 500_000, "ü\n" * 500_000)


def test_an_error_has_its_name_value_and_traceback(run):
    error = run("def halve(n):\n    return n / 0\nhalve(1)").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "return n / 0" in error.traceback and "\x1b" not in error.traceback
    names = [run(code).error.name for code in ("def (", "input()", "exit()", "%nonesuch")]
    assert names == ["SyntaxError", "EOFError", "SystemExit", "UsageError"]
    assert run("halve.__name__").text == "halve"


def test_plots_tables_and_displays_are_results(run):
    [plot] = run("import matplotlib.pyplot as plt; plt.plot([1, 4, 9]); plt.show()").results
    assert base64.b64decode(plot.png).startswith(b"\x89PNG") and not plot.is_main_result
    code = "import pandas as pd; pd.DataFrame({'n': [1.5, None], 'at': pd.to_datetime(['2020-01-02', None])})"
    [table] = run(code).results
    assert table.data == {"n": [1.5, None], "at": ["2020-01-02 00:00:00", None]} and "<table" in table.html
    code = (
        "from IPython.display import *; display(Markdown('*a*'), {'x/y': 1}); display({'x/y': 2}, raw=True)"
    )
    markdown, mapping, own = run(code).results
    assert (markdown.markdown, mapping.json, own.extra) == ("*a*", {"x/y": 1}, {"x/y": 2})


def test_a_cell_may_await_or_run_a_loop_or_a_pool_of_its_own(run):
    assert run("import asyncio\nawait asyncio.sleep(0.01, 1)").text == "1"
    assert run("asyncio.run(asyncio.sleep(0.01, 2))").text == "2"
    code = "import multiprocessing\ndef twice(n): return 2 * n\nwith multiprocessing.Pool(2) as pool:"
    assert run(f"{code} doubled = pool.map(twice, [1, 2])\ndoubled").text == "[2, 4]"


def test_a_cells_variables_hold_for_that_cell(run):
    code = "import os; [os.getenv('GIVEN'), os.getenv('EXTRA')]"
    assert run(code, envs={"GIVEN": "now", "EXTRA": "it's"}).results[0].json == ["now", "it's"]
    assert run(code).results[0].json == ["at creation", None]
    with pytest.raises(SandboxException, match="400.*A=B"):
        run(code, envs={"A=B": ""})


def test_a_cell_imports_what_a_command_has_put_in_the_users_packages(box, run):
    box.commands.run('echo "n = 1" >"$(python3 -m site --user-site)/installed.py"; echo "n = 2" >beside.py')
    assert run("import installed, beside; installed.n + beside.n").text == "3"


def test_contexts_are_apart_and_can_be_listed_restarted_and_removed(box, run):
    other = box.create_code_context(cwd="/tmp")
    assert other in box.list_code_contexts()
    assert box.run_code("import os; mine = os.getcwd(); os.chdir('/'); mine", context=other).text == "/tmp"
    assert run("mine").error.name == "NameError" and run("%pwd").text == "/home/user"
    box.restart_code_context(other)
    assert box.run_code("'mine' in dir(), __import__('os').getcwd()", context=other).text == "(False, '/tmp')"
    box.remove_code_context(other)
    assert other not in box.list_code_contexts()
    with pytest.raises(NotFoundException, match=other.id):
        box.run_code("1", context=other)
    with pytest.raises(SandboxException, match="nonesuch"):
        box.create_code_context(cwd="/nonesuch")


def test_cells_of_one_context_take_turns(run):
    run("import time; count = 0")
    with ThreadPoolExecutor() as pool:
        cells = pool.map(run, ["seen = count; time.sleep(0.1); count = seen + 1; print(count)"] * 4)
    assert sorted("".join(cell.logs.stdout) for cell in cells) == ["1\n", "2\n", "3\n", "4\n"]


def test_another_language_is_refused_by_name(box):
    for call in (
        lambda: box.run_code("1", language="java"),
        lambda: box.create_code_context(language="java"),
    ):
        with pytest.raises(SandboxException, match="'java' is not supported"):
            call()


@pytest.mark.parametrize("wait", ["while True: pass", "!yes", "await asyncio.sleep(1000)", "!sleep 1000"])
def test_a_timeout_interrupts_the_cell_and_keeps_the_variables(run, wait):
    run("import asyncio; kept = 1")
    with pytest.raises(TimeoutException):
        run(wait, timeout=2)
    assert run("kept", timeout=60).text == "1"


def test_a_cell_that_ignores_interrupts_loses_its_kernel(run):
    run("import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN)")
    with pytest.raises(TimeoutException):
        run("time.sleep(1000)", timeout=2)
    cell = run("signal", timeout=60)
    assert cell.error.name == "NameError" and "ignored an interrupt" in cell.logs.stderr[0]


@pytest.mark.parametrize(
    ("code", "fate"),
    [("__import__('os')._exit(7)", "exited with 7"), ("hog = b'x' * (4 << 30)", "lack of memory")],
)
def test_a_dead_kernel_is_reported_and_replaced(box, run, code, fate):
    box.run_code("bystander = 1")
    cell = run(f"print('last words'); {code}")
    assert cell.error.name == "DeadKernelError" and fate in cell.error.value
    assert cell.logs.stdout == ["last words\n"]
    assert run("1 + 1").text == "2" and box.run_code("bystander").text == "1"


def test_clones_contexts_and_forks_draw_their_own_numbers_unless_seeded(box, cleanup):
    def draw_in_a_clone():
        with Sandbox.create(**PATIENT) as clone:
            return draw(clone)

    contexts = [box.create_code_context() for _ in range(2)]
    assert all_differ(
        draw_in_a_clone(), draw_in_a_clone(), *(draw(box, context=context) for context in contexts)
    )

    seeded, restored = contexts
    box.run_code("random.seed(7); numpy.random.seed(7)", context=seeded)
    code = "a, b = random.getstate(), numpy.random.get_state(); random.seed(7); numpy.random.seed(7)"
    box.run_code(f"{code}; random.setstate(a); numpy.random.set_state(b)", context=restored)
    draw(box)
    family = [box, *(cleanup.enter_context(fork) for fork in box.fork(count=2, request_timeout=600))]
    assert all_differ(*map(draw, family), *(draw(one, context=restored) for one in family))
    for one in family:
        assert draw(one, context=seeded)[:2] == [0.32383276483316237, 0.07630828937395717]


def test_a_cell_gets_an_injected_header_before_any_command_has_run(site):
    api = f"api.{site.domain}"
    rules = {api: [{"transform": {"headers": {"X-Team": "notebooks"}}}]}
    with Sandbox.create(
        network={"allow_out": [api], "deny_out": [ALL_TRAFFIC], "rules": rules}, **PATIENT
    ) as box:
        cell = box.run_code(f"import urllib.request; urllib.request.urlopen('https://{api}/').status")
    assert cell.text == "200", cell.error
    assert site.requests()[-1]["headers"]["x-team"] == "notebooks"


def test_the_server_comes_back_after_it_was_killed(box):
    box.commands.run("pkill python3", user="root")
    eventually(lambda: box.commands.run("curl -s 127.0.0.1:49999/health || sleep 1").stdout, seconds=300)
    assert box.run_code("1 + 1").text == "2"
