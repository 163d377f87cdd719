"""Maps the tasks of work.rs, checks every result, and prints how many seconds that took."""

import asyncio
import sys
import time

from blake3 import blake3

from mayfly import AsyncClient, Client, Result, Task

kind, count = sys.argv[1], int(sys.argv[2])
seen = bytearray(count)


def input_of(number: int) -> bytes:
    return blake3(number.to_bytes(8, "little")).digest(256)


def check(result: Result) -> None:
    number = result.index
    if seen[number] or result.id != f"task-{number}" or result.stdout != blake3(input_of(number)).hexdigest():
        sys.exit(f"task {number} has a wrong result, or two: {result}")
    seen[number] = True


async def map_async() -> None:
    async with AsyncClient() as client:
        async for result in client.map(tasks, progress=False):
            check(result)


tasks = (
    Task(["b3sum", "--no-names"], id=f"task-{number}", stdin=input_of(number)) for number in range(count)
)
began = time.perf_counter()
if kind == "async":
    asyncio.run(map_async())
else:
    with Client() as client:
        for result in client.map(tasks, progress=False):
            check(result)
if not all(seen):
    sys.exit("a task has no result")
print(time.perf_counter() - began)
