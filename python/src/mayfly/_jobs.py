"""One task or one batch, from its submission to its results.

submit ─► send the tasks, and take results ─► done
   │          │ interrupted, or refused
   └──────────┴─► cancel what is left
"""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress

from tqdm.auto import tqdm

from ._errors import Cancelled, Error, Refused, Unavailable
from ._fleet import BLOBS_AT_ONCE, Fleet, together
from ._proto.public_pb2 import (
    Batch,
    BatchRequest,
    CreateBatchRequest,
    NewTask,
    SandboxRequest,
    SubmitTaskRequest,
    TaskResult,
)
from ._proto.types_pb2 import CommandRef, Empty
from ._regions import Placing, Regions, region_of
from ._result import Result, result_of
from ._spool import Spool

Deliver = Callable[[list[Result]], Awaitable[None]]

# Outlasts an election, and leaving a frozen replica.
CANCEL_SECONDS = 10
log = logging.getLogger("mayfly")


async def run_task(regions: Regions, spool: Spool, priority: int, key: str | None) -> Result:
    [part] = spool.parts
    [task] = spool.request("", part).tasks
    new = NewTask(
        idempotency_key=key or _fresh_key(), spec=spool.shapes[0], command=task.command, priority=priority
    )
    request = SubmitTaskRequest(task=new, inputs=task.inputs)
    placing = Placing(regions, spool, new.idempotency_key, is_lasting=bool(key))

    async def submit() -> str:
        return (await placing.attempt(lambda fleet: fleet.call("SubmitTask", request, SandboxRequest))).id

    async def cancel(id: str) -> None:
        await regions.fleet.call("Cancel", CommandRef(sandbox_id=id, command_id="main"), Empty)

    await placing.attempt(lambda fleet: fleet.put_blobs(spool.blobs, part.blobs))
    async with _submitted(submit, cancel) as id:
        ended = await regions.fleet.call("AwaitTask", SandboxRequest(id=id), TaskResult, waits=True)
    return await _fetch(regions.near(id), region_of(id), ended)


async def run_batch(
    regions: Regions, spool: Spool, priority: int, key: str | None, progress: bool | None, deliver: Deliver
) -> None:
    request = CreateBatchRequest(
        idempotency_key=key or _fresh_key(),
        only_by_key=True,
        shapes=spool.shapes,
        tasks=spool.count,
        priority=priority,
        content=spool.digest(),
    )
    placing = Placing(regions, spool, request.idempotency_key, is_lasting=bool(key))

    async def submit() -> str:
        try:
            return (await placing.attempt(lambda fleet: fleet.call("CreateBatch", request, Batch))).id
        except Refused as refusal:
            if refusal.shape is not None:
                refusal.args = (f"task {spool.first_of_shape[refusal.shape]!r}: {refusal}",)
            raise

    async def cancel(id: str) -> None:
        await regions.fleet.call("CancelBatch", BatchRequest(id=id), Batch)

    async with _submitted(submit, cancel) as id:
        fleet = regions.near(id)
        await together([_upload(fleet, spool, id), _follow(fleet, id, spool.count, progress, deliver)])


def _fresh_key() -> str:
    """It starts with the time, since ids that sort by age are cheaper for the fleet to index."""
    return f"{int(time.time()) & 0xFFFFFF:06x}@{secrets.token_hex(16)}"


@asynccontextmanager
async def _submitted(
    submit: Callable[[], Awaitable[str]], cancel: Callable[[str], Awaitable[None]]
) -> AsyncIterator[str]:
    id = None
    try:
        id = await submit()
        yield id
    except Unavailable as error:
        if id:
            error.args = (f"{error}; {id} is not cancelled",)
        raise
    except (Exception, asyncio.CancelledError) as error:
        if id or isinstance(error, asyncio.CancelledError):
            await _withdraw(id, submit, cancel)
        raise


async def _withdraw(
    id: str | None, submit: Callable[[], Awaitable[str]], cancel: Callable[[str], Awaitable[None]]
) -> None:
    deadline = asyncio.get_running_loop().time() + CANCEL_SECONDS
    try:
        while True:
            # A loop that is shutting down cancels this again, and the work would be left running.
            with suppress(asyncio.CancelledError):
                async with asyncio.timeout_at(deadline):
                    # A submission that was interrupted may have arrived. Repeating it finds its id.
                    id = id or await submit()
                    return await cancel(id)
    except (Error, TimeoutError) as error:
        if id or not isinstance(error, Refused):
            log.warning(
                "could not cancel %s: %s", id or "a request", str(error) or "the fleet did not answer"
            )


async def _upload(fleet: Fleet, spool: Spool, id: str) -> None:
    received, sent = 0, set[str]()
    for part in spool.parts:
        if part.first < received:
            continue
        # Not sooner, since the fleet soon deletes a blob that no task names.
        await fleet.put_blobs(spool.blobs, part.blobs - sent)
        sent |= part.blobs
        batch = await fleet.call("AddTasks", spool.request(id, part), Batch)
        if batch.cancelled:
            return
        received = batch.received


async def _follow(fleet: Fleet, id: str, total: int, progress: bool | None, deliver: Deliver) -> None:
    batch = Batch()
    with tqdm(total=total, unit="task", disable=None if progress is None else not progress) as bar:
        async with aclosing(fleet.pages(id)) as pages:
            async for page in pages:
                if page.batch.stuck and not batch.stuck:
                    log.warning("the batch %s is stuck: %s", id, page.batch.stuck)
                batch = page.batch
                bar.set_postfix(dict(sorted(batch.outcomes.items())), refresh=False)
                bar.update(len(page.results))
                await _deliver_page(fleet, region_of(id), page.results, deliver)
    if batch.cancelled:
        raise Cancelled(f"the batch {id} was cancelled")


async def _deliver_page(fleet: Fleet, region: str, tasks: Sequence[TaskResult], deliver: Deliver) -> None:
    ready, large = [], []
    for task in tasks:
        outputs = task.outputs
        stdout, stderr, files = outputs.stdout, outputs.stderr, outputs.files
        if stdout.blob or stderr.blob or files.blob:
            large.append(task)
        else:
            ready.append(result_of(task, region, stdout.data, stderr.data, files.data))
    if ready:
        await deliver(ready)
    for start in range(0, len(large), BLOBS_AT_ONCE):
        some = large[start : start + BLOBS_AT_ONCE]
        await deliver(await together(_fetch(fleet, region, task) for task in some))


async def _fetch(fleet: Fleet, region: str, task: TaskResult) -> Result:
    payloads = task.outputs.stdout, task.outputs.stderr, task.outputs.files
    outputs = [await fleet.get_blob(one.blob) if one.blob else one.data for one in payloads]
    return await asyncio.to_thread(result_of, task, region, *outputs)
