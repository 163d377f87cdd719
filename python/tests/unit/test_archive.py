import io
import random
import tarfile

import pytest

from mayfly._archive import gather


def entry(name, data=b"", kind=tarfile.REGTYPE, **fields):
    header = tarfile.TarInfo(name)
    header.type, header.size = kind, len(data)
    for field, value in fields.items():
        setattr(header, field, value)
    return header.tobuf(tarfile.GNU_FORMAT) + data + bytes(-len(data) % 512)


def test_plain_files_come_under_the_paths_that_were_asked_for_and_links_are_left_out():
    long = "n" * 200
    archive = (
        entry("0", b"one")
        + entry("1", kind=tarfile.DIRTYPE)
        + entry("1/link", kind=tarfile.SYMTYPE, linkname=f"/{long}")
        + entry(f"1/deep/{long}", b"\xff")
        + entry("1/empty")
        + bytes(1024)
    )
    files, missing = gather(archive, ["/tmp/a", "out/", "absent"], [])
    assert files == {"/tmp/a": b"one", f"out/deep/{long}": b"\xff", "out/empty": b""}
    assert missing == ["absent"]
    assert gather(archive, ["a", "b"], [1])[1] == ["b"]


@pytest.mark.parametrize(
    "bad",
    [
        entry("0/../up", b"x"),
        entry("0//etc/passwd", b"x"),
        entry("/0/a", b"x"),
        entry("1/a", b"x"),
        entry("-1", b"x"),
        entry("0/" + "a/" * 5000 + "a", b"x"),
        entry("0/a", b"x" * 2000)[:1000],
        entry("0/a", size=-512),
        entry("0/a", size=1 << 50),
        entry("0/a", kind=tarfile.GNUTYPE_SPARSE),
        entry("0/a", kind=tarfile.LNKTYPE, linkname="0/good"),
        entry("0/a", b"30 GNU.sparse.realsize=999999\n", kind=tarfile.XHDTYPE) + entry("0/a"),
        b"no header" * 100,
    ],
    ids=lambda _: "",
)
def test_a_bad_entry_yields_no_file_and_makes_the_output_missing(bad):
    assert gather(entry("0/good", b"y") + bad + bytes(512), ["out"], []) == ({"out/good": b"y"}, ["out"])


def test_an_archive_that_is_cut_between_entries_is_not_whole():
    assert gather(entry("0/good", b"y"), ["out"], []) == ({"out/good": b"y"}, ["out"])


def test_no_damage_raises_or_names_a_place_outside_the_output():
    chance = random.Random(1)
    whole = entry("0/a", b"text") + entry("0/" + "b" * 120, b"more") + bytes(1024)
    outcomes = set()
    for _ in range(3000):
        archive = io.BytesIO(whole)
        start = chance.choice([0, 1024, 2048])
        block = archive.getbuffer()[start : start + 512]
        for _ in range(3):
            block[chance.choice([0, 1, 2, 3, 124, 130, 134, 156, 345, 390])] = chance.choice(
                b"\0\xff./-07LSx"
            )
        # With a right checksum, so that the damage gets past it.
        block[148:156] = b" " * 8
        block[148:156] = b"%06o\0 " % sum(block)
        files, missing = gather(archive.getvalue(), ["out"], [])
        assert all(name.split("/")[0] == "out" and ".." not in name.split("/") for name in files)
        outcomes.add(bool(missing))
    assert outcomes == {False, True}
