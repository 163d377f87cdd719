"""Runs one task for each connection to a Unix socket: stdin comes in, and stdout goes back."""

import asyncio
import sys
from contextlib import closing

from mayfly import AsyncClient

socket, command = sys.argv[1], sys.argv[2:]


async def main() -> None:
    async def run(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            result = await client.run(command, stdin=await reader.read())
            if result.ok:
                writer.write(result.stdout_bytes)
            else:
                print(f"a task ended as {result.outcome}: {result.reason}", file=sys.stderr)

    async with AsyncClient() as client, await asyncio.start_unix_server(run, socket, backlog=4096):
        # It ends with the program that holds its stdin.
        await asyncio.to_thread(sys.stdin.read)


asyncio.run(main())
