"""Calls to a fleet, and the one policy for trying again: which failures, on which replica, for how long."""

import asyncio
import copy
import io
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import grpc
from blake3 import blake3
from google.protobuf.message import Message

from ._config import FROZEN_SECONDS, Config
from ._errors import Error, Refused, Unavailable
from ._inputs import Blobs
from ._proto.public_pb2 import BatchResultsRequest, BlobRequest, ResultPage
from ._proto.types_pb2 import BlobPiece, Empty

T = TypeVar("T")
Reply = TypeVar("Reply", bound=Message)

SERVICE = "/mayfly.public.v1.Mayfly/"
BLOBS_AT_ONCE = 4
FIRST_PAUSE = 0.01
LONGEST_PAUSE = 0.2
# Outlasts an election or a node's restart.
PATIENCE = 30.0
# Where nothing has ever listened, the URL is more likely wrong than the fleet restarting.
PATIENCE_BEFORE_CONTACT = 1.0
# For a region that can't be reached, while this client has nothing under way that it could lose.
PATIENCE_BEFORE_SERVICE = 3.0
# On a request for new work: serve this only if there is no region to choose. On the refusal: there is.
UNPLACED = "mayfly-unplaced"
# On a refusal: the call was not sent on, since its region can't be reached.
UNSENT = "mayfly-unsent"
# A stream that is cut short shows as any of the last three.
TRANSIENT = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.UNKNOWN,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
}


class Unplaced(Error):
    """The fleet has several regions, and has admitted nothing."""


@dataclass
class _Contact:
    # They belong to an event loop, so the first call opens them.
    channels: list[grpc.aio.Channel] = field(default_factory=list)
    last_good: int = 0
    is_made: bool = False
    # A call has been answered, or may have been delivered.
    has_served: bool = False


class Fleet:
    def __init__(self, config: Config, patience: float) -> None:
        self._config = config
        self._patience = patience
        self._metadata: tuple[tuple[str, str], ...] = config.metadata
        self._contact = _Contact()

    def marked(self, header: str, value: str) -> Self:
        """The same connections, with this header on every call."""
        other = copy.copy(self)
        other._metadata = (*self._config.metadata, (header, value))
        return other

    async def call(self, method: str, request: Message, reply: type[Reply], waits: bool = False) -> Reply:
        """The call must be safe to repeat. One that `waits` may see many outages before its answer."""
        data = request.SerializeToString()

        async def attempt(channel: grpc.aio.Channel) -> Reply:
            call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(SERVICE + method)
            return reply.FromString(await call(data, metadata=self._metadata))

        return await self._retry(attempt, waits)

    async def put_blobs(self, blobs: Blobs, digests: Iterable[str]) -> None:
        async def put(digest: str) -> None:
            async def attempt(channel: grpc.aio.Channel) -> None:
                call = channel.stream_unary(
                    SERVICE + "PutBlob", BlobPiece.SerializeToString, Empty.FromString
                )
                await call(blobs.pieces(digest), metadata=self._metadata)

            await self._retry(attempt)

        async def put_the_rest() -> None:
            for digest in unsent:
                await put(digest)

        unsent = iter(digests)
        await together(put_the_rest() for _ in range(BLOBS_AT_ONCE))

    async def get_blob(self, digest: str) -> bytes:
        async def attempt(channel: grpc.aio.Channel) -> bytes:
            data, hasher = io.BytesIO(), blake3()
            async for piece in self._stream(channel, "GetBlob", BlobRequest(digest=digest), BlobPiece):
                data.write(piece.data)
                hasher.update(piece.data)
            if hasher.hexdigest() != digest:
                raise Error(f"the blob {digest} does not match its digest")
            return data.getvalue()

        return await self._retry(attempt)

    async def pages(self, batch: str) -> AsyncGenerator[ResultPage, None]:
        """Each result once, over as many connections as it takes: every replica has them in one order."""
        request = BatchResultsRequest(id=batch, follow=True)
        stream: grpc.aio.UnaryStreamCall[Message, ResultPage] | None = None

        async def attempt(channel: grpc.aio.Channel) -> ResultPage:
            nonlocal stream
            stream = stream or self._stream(channel, "BatchResults", request, ResultPage)
            try:
                if not isinstance(page := await stream.read(), ResultPage):
                    raise ConnectionError("the results broke off")
            except (grpc.aio.AioRpcError, ConnectionError):
                stream = None
                raise
            return page

        try:
            while True:
                page = await self._retry(attempt)
                request.cursor += len(page.results)
                yield page
                if request.cursor >= page.batch.tasks:
                    return
        finally:
            if stream:
                stream.cancel()

    async def close(self) -> None:
        for channel in self._contact.channels:
            await channel.close(None)

    def _stream(
        self, channel: grpc.aio.Channel, method: str, request: Message, reply: type[Reply]
    ) -> "grpc.aio.UnaryStreamCall[Message, Reply]":
        call = channel.unary_stream(SERVICE + method, type(request).SerializeToString, reply.FromString)
        return call(request, metadata=self._metadata)

    async def _retry(self, attempt: Callable[[grpc.aio.Channel], Awaitable[T]], waits: bool = False) -> T:
        contact = self._contact
        channels = contact.channels = contact.channels or self._config.open_channels()
        current, failures, failing_since, pause = contact.last_good, 0, 0.0, FIRST_PAUSE
        while True:
            channel, began = channels[current], time.monotonic()
            try:
                reply = await attempt(channel)
            except grpc.aio.AioRpcError as error:
                if error.trailing_metadata().get(UNPLACED):
                    contact.last_good = current
                    raise Unplaced from None
                if error.code() not in TRANSIENT:
                    raise _refusal(error) from None
                cause, is_unsent = error.details(), bool(error.trailing_metadata().get(UNSENT))
            except ConnectionError as error:
                cause, is_unsent = str(error), False
            else:
                contact.last_good, contact.is_made, contact.has_served = current, True, True
                return reply

            now = time.monotonic()
            contact.is_made |= channel.get_state() == grpc.ChannelConnectivity.READY
            contact.has_served |= contact.is_made and not is_unsent
            # A wait that outlived the pings had a live replica, so this is a new outage.
            if not failures or (waits and now - began > 2 * FROZEN_SECONDS):
                failures, failing_since, pause = 0, now, FIRST_PAUSE
            failures += 1
            patience = self._patience if contact.is_made else PATIENCE_BEFORE_CONTACT
            if is_unsent and not contact.has_served:
                patience = min(patience, PATIENCE_BEFORE_SERVICE)
            if now - failing_since >= patience and failures >= len(channels):
                raise self._unavailable(cause, patience)
            current = (current + 1) % len(channels)
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _unavailable(self, cause: str | None, patience: float) -> Unavailable:
        urls = ", ".join(self._config.urls)
        if self._contact.is_made:
            return Unavailable(f"the fleet at {urls} is still unavailable after {patience:g} s: {cause}")
        return Unavailable(
            f"can't connect to {urls}: {cause}; check MAYFLY_URL and MAYFLY_CA, and that the fleet is running"
        )


def _refusal(error: grpc.aio.AioRpcError) -> Refused:
    refusal = Refused(error.details() or error.code().name)
    refusal.code = error.code().name
    if shape := error.trailing_metadata().get("shape"):
        refusal.shape = int(shape)
    return refusal


async def together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The first failure cancels the rest, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(one) for one in work]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
