"""What tasks read. Whatever is too large to ride with its task waits on disk, and is sent once."""

import os
import posixpath
import shutil
import stat
import tarfile
import tempfile
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from blake3 import blake3

from ._proto.types_pb2 import BlobPiece, Inputs, Payload
from ._task import Contents
from ._units import MIB

INLINE_BYTES = 16 << 10
PIECE_BYTES = 256 << 10
BLOB_BYTES = 1024 * MIB
# A file's times are coarse, so they would not show a change that follows another this closely.
SETTLING_NS = 1_000_000_000

Span = tuple[int, int]
"""Where something starts in a `Scratch`, and where it ends."""


class Scratch:
    """Bytes that are set aside: in memory at first, and then in a file with no name."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(4 * MIB)  # noqa: SIM115

    def append(self, write: Callable[[IO[bytes]], object]) -> Span:
        start = self._file.seek(0, os.SEEK_END)
        write(self._file)
        return start, self._file.tell()

    def drop(self, last: Span) -> None:
        self._file.truncate(last[0])

    def read(self, span: Span) -> Iterator[bytes]:
        start, end = span
        for offset in range(start, end, PIECE_BYTES):
            self._file.seek(offset)
            yield self._file.read(min(PIECE_BYTES, end - offset))

    def close(self) -> None:
        self._file.close()


class Blobs:
    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._spans: dict[str, Span] = {}
        self._copied: dict[Hashable, str] = {}
        # Those of a map's default files, which are not looked at again for each task.
        self.shared: list[Contents] = []

    def fill(self, inputs: Inputs, options: Mapping[str, Any]) -> list[str]:
        """Returns the digests of the blobs that `inputs` then names."""
        payloads: list[tuple[Payload, bytes | str]] = []
        if "stdin" in options:
            payloads.append((inputs.stdin, self._load("stdin", options["stdin"])))
        files, folders, watched = options.get("files", {}), [], []
        if not isinstance(files, Mapping):
            raise TypeError("files: it takes {path: contents}")
        for path, contents in files.items():
            if isinstance(contents, os.PathLike) and os.path.isdir(contents):
                folder = Path(contents).absolute()
                folders.append((path, folder))
                if contents not in self.shared:
                    watched += [folder.stat(), *map(os.lstat, folder.rglob("*"))]
            else:
                payloads.append((inputs.files.add(path=path).contents, self._load(path, contents)))
        if folders:
            archive = self._copy(tuple(folders), watched, lambda to: _pack(folders, to))
            payloads.append((inputs.archive, archive))

        digests, room = [], INLINE_BYTES
        for payload, contents in sorted(payloads, key=lambda pair: len(pair[1])):
            if isinstance(contents, bytes) and len(contents) <= room:
                payload.data = contents
                room -= len(contents)
            else:
                payload.blob = self._keep(contents) if isinstance(contents, bytes) else contents
                digests.append(payload.blob)
        return digests

    def pieces(self, digest: str) -> Iterator[BlobPiece]:
        yield BlobPiece(digest=digest)
        for data in self._scratch.read(self._spans[digest]):
            yield BlobPiece(data=data)

    def _load(self, name: str, contents: Contents) -> bytes | str:
        """The bytes or, for a large file, the digest of its blob."""
        if isinstance(contents, str):
            return contents.encode()
        if isinstance(contents, bytes):
            return contents
        if not isinstance(contents, os.PathLike):
            raise TypeError(f"{name}: it takes a str, bytes or a Path, not {type(contents).__name__}")
        with open(contents, "rb") as file:
            about = os.fstat(file.fileno())
            if not stat.S_ISREG(about.st_mode):
                raise ValueError(f"{name}: {contents} is not a plain file")
            _check_size(about.st_size)
            if about.st_size <= MIB:
                return file.read()
            return self._copy(None, [about], lambda to: shutil.copyfileobj(file, to))

    def _keep(self, data: bytes) -> str:
        _check_size(len(data))
        digest = blake3(data).hexdigest()
        if digest not in self._spans:
            self._spans[digest] = self._scratch.append(lambda to: to.write(data))
        return digest

    def _copy(
        self, places: Hashable, sources: list[os.stat_result], write: Callable[[IO[bytes]], object]
    ) -> str:
        """What has been copied before is read again only if its sources may have changed."""
        versions = [(one.st_dev, one.st_ino, one.st_size, one.st_ctime_ns) for one in sources]
        key = places, blake3(repr(versions).encode()).digest()
        if key in self._copied:
            return self._copied[key]
        has_settled = all(one.st_ctime_ns < time.time_ns() - SETTLING_NS for one in sources)
        span, hasher = self._scratch.append(write), blake3()
        _check_size(span[1] - span[0])
        for data in self._scratch.read(span):
            hasher.update(data)
        digest = hasher.hexdigest()
        if self._spans.setdefault(digest, span) != span:
            self._scratch.drop(span)
        if has_settled:
            self._copied[key] = digest
        return digest


def _check_size(size: int) -> None:
    if size > BLOB_BYTES:
        raise ValueError(f"a task's stdin, each file, and its folders are limited to {BLOB_BYTES // MIB} MiB")


def _pack(folders: Iterable[tuple[str, Path]], to: IO[bytes]) -> None:
    """Only what each folder holds, since the mode of a place such as /tmp is not a copy's to change."""

    def check(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        _check_size(archive.offset + entry.size)
        return None if entry.isdev() else entry

    with tarfile.open(fileobj=to, mode="w|", format=tarfile.GNU_FORMAT) as archive:
        for path, folder in folders:
            for child in sorted(folder.iterdir()):
                archive.add(
                    child, posixpath.normpath(posixpath.join("/task", path, child.name)), filter=check
                )
