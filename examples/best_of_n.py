"""Best of N by fork: set a sandbox up once, try each candidate in a copy of it, and go on with the best.

    python examples/best_of_n.py

A copy has its original's files and running processes, and nothing that a candidate does reaches another.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from e2b import Sandbox

TESTS = """
from solution import median
cases = [([1], 1), ([3, 1, 2], 2), ([1, 2, 3, 4], 2.5), ([4, 1], 2.5)]
print(sum(median(numbers) == expected for numbers, expected in cases))
"""

# These stand in for a model's samples.
CANDIDATES = [
    "def median(xs): return xs[len(xs) // 2]",
    "def median(xs): return (sorted(xs)[len(xs) // 2] + sorted(xs)[~(len(xs) // 2)]) / 2",
    "def median(xs): return sorted(xs)[len(xs) // 2]",
]


def score(copy: Sandbox, candidate: str) -> int:
    copy.files.write("solution.py", candidate)
    last_line = copy.commands.run("python3 tests.py | tail -n 1").stdout.strip()
    return int(last_line) if last_line.isdecimal() else 0


def main() -> None:
    with ExitStack() as sandboxes:
        original = sandboxes.enter_context(Sandbox.create())
        # Whatever is slow goes here: cloning, installing, starting a database.
        original.files.write("tests.py", TESTS)

        forks = original.fork(count=len(CANDIDATES))
        copies = [sandboxes.enter_context(fork) for fork in forks if isinstance(fork, Sandbox)]
        if len(copies) < len(forks):
            raise SystemExit(f"a fork failed: {forks}")
        with ThreadPoolExecutor(len(copies)) as threads:
            scores = list(threads.map(score, copies, CANDIDATES))

        best = copies[scores.index(max(scores))]
        print("tests passed:", *scores)
        print("the best copy holds:", best.files.read("solution.py"))
        print(
            "the original holds:", *(entry.name for entry in original.files.list(".") if ".py" in entry.name)
        )


if __name__ == "__main__":
    main()
