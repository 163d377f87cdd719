import asyncio
import os
import socket

from . import nursery, server


def main() -> None:
    ours, theirs = socket.socketpair()
    # The nursery must have no event loop or client for its kernels to inherit.
    if os.fork() == 0:
        ours.close()
        nursery.serve(theirs)
    theirs.close()
    asyncio.run(server.serve(ours))


main()
