"""A map's tasks, checked and encoded. A batch must know their count and their kinds of VM at its start."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from blake3 import blake3

from ._inputs import Blobs, Scratch, Span
from ._proto.public_pb2 import AddTasksRequest, BatchTask
from ._proto.types_pb2 import Spec
from ._task import Task, command_of, encode_id, over, spec_of
from ._units import MIB

MAX_TASKS = 10_000_000
# A request is one log entry, and small ones wait behind it.
REQUEST_TASKS = 4096
REQUEST_BYTES = MIB


@dataclass
class Part:
    """The tasks of one request."""

    first: int
    blobs: set[str] = field(default_factory=set)
    span: Span = (0, 0)


class Spool:
    def __init__(self) -> None:
        self._scratch = Scratch()
        self._hasher = blake3()
        self._shape_numbers: dict[bytes, int] = {}
        self.blobs = Blobs(self._scratch)
        self.count = 0
        self.parts: list[Part] = []
        self.shapes: list[Spec] = []
        self.first_of_shape: list[str | int] = []

    def fill(self, tasks: Iterable[Task], defaults: Mapping[str, Any]) -> None:
        self.blobs.shared = list(dict(defaults.get("files", {})).values())
        ids: set[str | int] = set()
        part, request, size = Part(0), AddTasksRequest(), 0
        for task in tasks:
            if not isinstance(task, Task):
                raise TypeError(f"map takes Task objects, and was given {type(task).__name__}")
            if self.count == MAX_TASKS:
                raise ValueError(f"a map has at most {MAX_TASKS:,} tasks")
            id = self.count if task.id is None else task.id
            try:
                encoded, blobs = self._encode(id, task, over(defaults, task.options))
            except (TypeError, ValueError) as error:
                raise ValueError(f"task {id!r}: {error}") from None
            if id in ids:
                raise ValueError(f"two tasks have the id {id!r}")
            ids.add(id)
            more = encoded.ByteSize()
            if self.count - part.first == REQUEST_TASKS or (size and size + more > REQUEST_BYTES):
                self._set_aside(part, request)
                part, request, size = Part(self.count), AddTasksRequest(), 0
            request.tasks.append(encoded)
            part.blobs.update(blobs)
            size += more
            self.count += 1
        self._set_aside(part, request)

    def fill_with_one(self, task: Task) -> None:
        # The default of `mayfly run`. A batch's is lower.
        encoded, blobs = self._encode(0, task, over({"max_output": "128M"}, task.options))
        self._set_aside(Part(0, set(blobs)), AddTasksRequest(tasks=[encoded]))

    def digest(self) -> str:
        return self._hasher.hexdigest()

    def request(self, batch: str, part: Part) -> AddTasksRequest:
        request = AddTasksRequest.FromString(b"".join(self._scratch.read(part.span)))
        request.id, request.first = batch, part.first
        return request

    def close(self) -> None:
        self._scratch.close()

    def _encode(self, id: str | int, task: Task, options: Mapping[str, Any]) -> tuple[BatchTask, list[str]]:
        spec = spec_of(options)
        shape = self._shape_numbers.setdefault(spec.SerializeToString(), len(self.shapes))
        if shape == len(self.shapes):
            self.shapes.append(spec)
            self.first_of_shape.append(id)
        encoded = BatchTask(id=encode_id(id), shape=shape, command=command_of(task.command, options))
        return encoded, self.blobs.fill(encoded.inputs, options)

    def _set_aside(self, part: Part, request: AddTasksRequest) -> None:
        data = request.SerializeToString(deterministic=True)
        self._hasher.update(data)
        part.span = self._scratch.append(lambda to: to.write(data))
        self.parts.append(part)
