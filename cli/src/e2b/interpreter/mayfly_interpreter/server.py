"""The HTTP API. It listens on loopback, and the gateway has checked each caller's token."""

import asyncio
import base64
import json
import os
import socket
from contextlib import suppress
from typing import Any

from tornado.iostream import StreamClosedError
from tornado.web import Application, HTTPError, RequestHandler

from . import wire
from .context import Context

PORT = 49999
DEFAULT_CWD = "/home/user"
MAX_CONTEXTS = 64
MAX_BODY_BYTES = 16 << 20
MAX_HEAD_BYTES = 4 << 20


class Refusal(HTTPError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(status)
        self.message = message


class Contexts:
    def __init__(self, nursery: socket.socket) -> None:
        self.nursery = nursery
        self.by_id: dict[str, Context] = {}
        self.default_id = ""

    def add(self, cwd: str) -> Context:
        if len(self.by_id) >= MAX_CONTEXTS:
            raise Refusal(409, f"a sandbox may have {MAX_CONTEXTS} contexts; remove one first")
        context = Context(self.nursery, cwd)
        self.by_id[context.id] = context
        return context

    def find(self, context_id: str) -> Context:
        if context_id in self.by_id:
            return self.by_id[context_id]
        if context_id != "default":
            raise Refusal(404, f"the context {context_id!r} was not found")
        if self.default_id not in self.by_id:
            self.default_id = self.add(DEFAULT_CWD).id
        return self.by_id[self.default_id]


def checked_env(env: object) -> dict[str, str]:
    if not isinstance(env, dict):
        raise Refusal(400, "variables must come as an object")
    for name, value in env.items():
        if not name or "=" in name or not isinstance(value, str) or not is_c_string(name + value):
            raise Refusal(400, f"the variable {name!r} must be text with no NUL, and no = in its name")
    return env


def is_c_string(text: str) -> bool:
    return b"\0" not in text.encode(errors="ignore") and text.encode(errors="ignore").decode() == text


class Handler(RequestHandler):
    def initialize(self, contexts: Contexts) -> None:
        self.contexts = contexts

    def fields(self, **kinds: type) -> dict[str, Any]:
        """Those of the body that are not null. Any language in it is Python."""
        try:
            given = {
                name: value for name, value in json.loads(self.request.body).items() if value is not None
            }
        except (ValueError, AttributeError):
            raise Refusal(400, "the body must be a JSON object") from None
        for name, value in given.items():
            if name not in kinds:
                raise Refusal(400, f"the option {name!r} is not supported")
            if not isinstance(value, kinds[name]):
                raise Refusal(400, f"{name} must be a {kinds[name].__name__}")
        if (language := given.get("language") or "python").lower() != "python":
            raise Refusal(400, f"the language {language!r} is not supported; this interpreter runs Python")
        return given

    def reply(self, value: object) -> None:
        self.set_header("Content-Type", "application/json")
        self.write(wire.line(value))

    def write_error(self, status_code: int, **details: Any) -> None:
        error = details["exc_info"][1]
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.write(error.message if isinstance(error, Refusal) else str(error))


class Health(Handler):
    def get(self) -> None:
        self.reply("OK")


class Execute(Handler):
    running: asyncio.Task[None] | None = None

    async def post(self) -> None:
        given = self.fields(code=str, context_id=str, language=str, env_vars=dict)
        if "code" not in given:
            raise Refusal(400, "the code is missing")
        # The gateway sends them, since the server is older than its sandbox.
        sandbox_env = json.loads(base64.b64decode(self.request.headers.get("Mayfly-Env", "")) or "{}")
        cell = wire.Cell(
            code=given["code"],
            cell_env=checked_env(given.get("env_vars", {})),
            sandbox_env=checked_env(sandbox_env),
        )
        context = self.contexts.find(given.get("context_id") or "default")
        self.set_header("Content-Type", "application/x-ndjson")
        self.sending = asyncio.Lock()
        self.running = asyncio.create_task(context.run(cell, self.send))
        # A cell may wait long for its turn, and clients soon give up on a head.
        await self.send(b"")
        with suppress(asyncio.CancelledError):
            await self.running
            self.write(wire.END)

    async def send(self, event: bytes) -> None:
        # Of two flushes at once, Tornado would never end the first.
        async with self.sending:
            self.write(event)
            with suppress(StreamClosedError):
                await self.flush()

    def on_connection_close(self) -> None:
        if self.running:
            self.running.cancel()


class AllContexts(Handler):
    def get(self) -> None:
        self.reply([context.listed() for context in self.contexts.by_id.values()])

    def post(self) -> None:
        cwd = os.path.join(DEFAULT_CWD, self.fields(language=str, cwd=str).get("cwd") or ".")
        if not os.path.isdir(cwd):
            raise Refusal(400, f"the cwd {cwd!r} is not a folder")
        self.reply(self.contexts.add(os.path.normpath(cwd)).listed())


class OneContext(Handler):
    def delete(self, context_id: str) -> None:
        self.contexts.by_id.pop(self.contexts.find(context_id).id).remove()


class Restart(Handler):
    def post(self, context_id: str) -> None:
        self.contexts.find(context_id).restart()


async def serve(nursery: socket.socket) -> None:
    """Returns if the nursery dies."""
    if not nursery.recv(1):
        return
    contexts = Contexts(nursery)
    await contexts.find("default").prepare().is_idle.wait()
    routes = {
        "/health": Health,
        "/execute": Execute,
        "/contexts": AllContexts,
        "/contexts/([^/]+)": OneContext,
        "/contexts/([^/]+)/restart": Restart,
    }
    application = Application([(path, handler, {"contexts": contexts}) for path, handler in routes.items()])
    application.listen(PORT, "127.0.0.1", max_body_size=MAX_BODY_BYTES, max_header_size=MAX_HEAD_BYTES)
    has_died = asyncio.Event()
    asyncio.get_running_loop().add_reader(nursery, has_died.set)
    await has_died.wait()
