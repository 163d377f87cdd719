"""Scores solutions to HumanEval, each in a VM of its own.

    python examples/human_eval.py HumanEval.jsonl.gz [--samples samples.jsonl] [--limit 20]

Each line of the samples has a `task_id` and a `completion`. With none, it scores the problems' own
solutions, which all pass, and empty bodies, which all fail.
"""

import argparse
import gzip
import itertools
import json
from pathlib import Path

import mayfly

Row = dict[str, str]


def task(problem: Row, completion: str) -> mayfly.Task:
    # The last line tells a pass from a solution that exits before it is checked.
    ending = f"check({problem['entry_point']})\nprint('checked')"
    program = f"{problem['prompt']}{completion}\n{problem['test']}\n{ending}\n"
    return mayfly.Task(["python3", "main.py"], files={"main.py": program})


def score(client: mayfly.Client, name: str, problems: dict[str, Row], samples: list[tuple[str, str]]) -> None:
    tasks = (task(problems[id], completion) for id, completion in samples)
    passed = 0
    for result in client.map(tasks, timeout="1m"):
        id = samples[result.index][0]
        if result.outcome == "infra_error":
            raise SystemExit(f"{id} has no score, since the fleet failed: {result.reason}")
        if result.ok and result.stdout.endswith("checked\n"):
            passed += 1
        else:
            # Quoted, since a guest wrote it.
            print(f"{name}: {id} failed: {(result.stderr.splitlines() or [result.outcome])[-1]!r:.100}")
    print(f"{name}: {passed} of {len(samples)} passed")


def main() -> None:
    parser = argparse.ArgumentParser(description="Scores solutions to HumanEval.")
    parser.add_argument("problems", type=Path)
    parser.add_argument("--samples", type=Path)
    parser.add_argument("--limit", type=int, help="take only the first problems")
    args = parser.parse_args()
    with gzip.open(args.problems, "rt") as lines:
        problems = {row["task_id"]: row for row in map(json.loads, itertools.islice(lines, args.limit))}

    with mayfly.Client() as client:
        if args.samples:
            rows = map(json.loads, args.samples.read_text().splitlines())
            samples = [(row["task_id"], row["completion"]) for row in rows if row["task_id"] in problems]
            score(client, args.samples.stem, problems, samples)
        else:
            score(
                client, "right", problems, [(id, row["canonical_solution"]) for id, row in problems.items()]
            )
            score(client, "empty", problems, [(id, "    pass\n") for id in problems])


if __name__ == "__main__":
    main()
