import os
import threading
import time

import pytest

from mayfly import Client, Error, _background

# Nothing here gets as far as connecting.
FLEET = ("http://127.0.0.1:1", "key")


def test_collecting_a_client_does_not_wait_for_the_loop():
    client, held = Client(*FLEET), threading.Event()

    async def need_what_the_collecting_thread_holds():
        held.wait(5)

    _background.loop().clean_up(need_what_the_collecting_thread_holds, 0)
    began = time.monotonic()
    del client
    held.set()
    assert time.monotonic() - began < 2


def test_a_forked_process_gets_an_error_and_does_not_hang(monkeypatch):
    with Client(*FLEET) as client, monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 0)
        with pytest.raises(Error, match="spawn"):
            client.run(["true"])
