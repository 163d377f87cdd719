"""How a task ended."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ._archive import gather
from ._proto import types_pb2 as types
from ._proto.public_pb2 import TaskResult
from ._task import decode_id

Outcome = Literal["exited", "signaled", "timeout", "oom", "crashed", "cancelled", "infra_error"]
Isolation = Literal["firecracker", "emulated"]

_OUTCOMES: dict[int, Outcome] = {
    types.OUTCOME_EXITED: "exited",
    types.OUTCOME_SIGNALED: "signaled",
    types.OUTCOME_TIMEOUT: "timeout",
    types.OUTCOME_OOM: "oom",
    types.OUTCOME_CRASHED: "crashed",
    types.OUTCOME_CANCELLED: "cancelled",
}
_ISOLATIONS: dict[int, Isolation] = {
    types.ISOLATION_FIRECRACKER: "firecracker",
    types.ISOLATION_EMULATED: "emulated",
}
_TRIPWIRES = {
    number: name.removeprefix("TRIPWIRE_").lower().replace("_", "-")
    for name, number in types.Tripwire.items()
}


class Denial(NamedTuple):
    target: str
    reason: str


class Alert(NamedTuple):
    tripwire: str
    detail: str


@dataclass(slots=True)
class Result:
    """The fields of `mayfly run --json`. Output, files, reasons, denials and alerts hold a guest's text."""

    id: str | int
    index: int
    """The task's place in its map."""
    outcome: Outcome
    exit_code: int | None
    signal: int | None
    reason: str | None
    stdout_bytes: bytes
    stderr_bytes: bytes
    truncated: bool
    files: dict[str, bytes]
    """Each plain file of `output`, under the path that was asked for."""
    missing_outputs: list[str]
    denied: list[Denial]
    alerts: list[Alert]
    attempts: int
    region: str
    worker: str
    isolation: Isolation | None
    kernel: str
    warm: bool
    queue_ms: float
    start_ms: float
    run_ms: float

    @property
    def ok(self) -> bool:
        return self.outcome == "exited" and self.exit_code == 0

    @property
    def stdout(self) -> str:
        """As UTF-8, with U+FFFD for what is not."""
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


def result_of(task: TaskResult, region: str, stdout: bytes, stderr: bytes, archive: bytes) -> Result:
    run, paths = task.result, task.outputs.paths
    end = run.exit
    files, missing = gather(archive, paths, set(end.missing_outputs)) if paths else ({}, [])
    return Result(
        id=decode_id(run.id),
        index=task.index,
        outcome=_OUTCOMES.get(end.outcome, "infra_error"),
        exit_code=end.exit_code if end.HasField("exit_code") else None,
        signal=end.signal if end.HasField("signal") else None,
        reason=end.reason or None,
        stdout_bytes=stdout,
        stderr_bytes=stderr,
        truncated=end.truncated,
        files=files,
        missing_outputs=missing,
        denied=[Denial(denial.target, denial.reason) for denial in end.denied],
        alerts=[Alert(_TRIPWIRES.get(alert.tripwire, "unknown"), alert.detail) for alert in end.alerts],
        attempts=run.attempts,
        region=region,
        worker=run.worker,
        isolation=_ISOLATIONS.get(run.isolation),
        kernel=run.kernel,
        warm=run.warm,
        queue_ms=run.queue_us / 1000,
        start_ms=run.start_us / 1000,
        run_ms=end.run_us / 1000,
    )
