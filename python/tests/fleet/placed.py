"""Prints the region and the output of one run, and with `map`, of tasks whose data goes through blobs."""

import sys

from mayfly import Client, Task

with Client() as client:
    if sys.argv[1] == "map":
        text = "0123456789" * 5000
        results = [
            client.run(["cat"], stdin=text, idempotency_key="placed"),
            *client.map([Task(["cat"], stdin=text + "!")]),
        ]
        assert [result.stdout for result in results] == [text, text + "!"]
        print(*(result.region for result in results))
    else:
        result = client.run(["echo", sys.argv[1]], agent=sys.argv[1])
        print(result.region, result.stdout, end="")
