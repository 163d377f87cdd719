"""A task's output files. A guest made their archive, so they go into its result and never onto the disk."""

import posixpath
import tarfile
from collections.abc import Collection, Iterator, Sequence

BLOCK = tarfile.BLOCKSIZE
END = bytes(BLOCK)
MAX_NAME_BYTES = 8192


def gather(
    archive: bytes, paths: Sequence[str], incomplete: Collection[int]
) -> tuple[dict[str, bytes], list[str]]:
    """The plain files, and the `paths` that did not come back whole. `paths[n]` is the entry named `n`."""
    asked = {str(index): path for index, path in enumerate(paths)}
    files, arrived = {}, set()
    try:
        for name, contents in _entries(archive):
            index, *steps = name.removesuffix("/").split("/")
            if index not in asked or any(step in ("", ".", "..") for step in steps):
                raise tarfile.TarError("it was not asked for")
            arrived.add(int(index))
            if contents is not None:
                files[posixpath.join(asked[index], *steps)] = contents
    except tarfile.TarError:
        arrived.clear()
    return files, [path for index, path in enumerate(paths) if index not in arrived or index in incomplete]


def _entries(archive: bytes) -> Iterator[tuple[str, bytes | None]]:
    """`tarfile` reads only the headers, since a sparse file or a pax record could cost it any amount."""
    offset, long_name = 0, None
    while (block := archive[offset : offset + BLOCK]) != END:
        try:
            header = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
        except ValueError as error:
            raise tarfile.TarError("a header is malformed") from error
        start = offset + BLOCK
        if not 0 <= header.size <= len(archive) - start:
            raise tarfile.TarError("it is cut short")
        contents = archive[start : start + header.size]
        offset = start + header.size + -header.size % BLOCK
        if header.type == tarfile.GNUTYPE_LONGNAME and header.size <= MAX_NAME_BYTES:
            long_name = contents.partition(b"\0")[0].decode(errors="replace")
        elif header.type in (tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE):
            yield long_name or header.name, contents if header.type == tarfile.REGTYPE else None
            long_name = None
        elif header.type != tarfile.GNUTYPE_LONGLINK:
            raise tarfile.TarError("no agent sends such an entry")
