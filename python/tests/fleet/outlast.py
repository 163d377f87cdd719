"""Prints a line for each result of a map, and then for a run, while its caller takes replicas away."""

import sys
from concurrent.futures import ThreadPoolExecutor

from mayfly import Client, Task

count = int(sys.argv[1])
# Every third goes through the blob store, both ways.
inputs = [f"{number}\n" * (1 if number % 3 else 20_000) for number in range(count)]
with Client() as client, ThreadPoolExecutor() as threads:
    single = threads.submit(client.run, ["sh", "-c", "sleep 10; echo single"])
    for result in client.map(Task(["sh", "-c", "sleep 0.5; cat"], stdin=text) for text in inputs):
        assert result.stdout == inputs[result.index], result
        print(result.id, flush=True)
    print(single.result().stdout, end="")
