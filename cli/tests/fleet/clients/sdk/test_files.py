import io
import os

import pytest
from e2b import FilesystemEventType, FileType, NotFoundException
from support import SCHEME, curl, eventually, output

pytestmark = pytest.mark.oldest


@pytest.mark.tls
def test_bytes_survive_the_way_in_and_out(sandbox, folder):
    data, path = os.urandom(3 << 20), f"{folder}/new/ü &?#.bin"
    assert sandbox.files.write(path, io.BytesIO(data)).path == path
    assert sandbox.files.read(path, format="bytes") == data
    assert b"".join(sandbox.files.read(path, format="stream")) == data
    sandbox.files.write(path, "short", gzip=True)
    assert sandbox.files.read(path, gzip=True) == "short"


def test_a_file_belongs_to_its_writer_and_a_relative_path_to_their_home(sandbox):
    assert sandbox.files.write("mine", "").path == "/home/user/mine"
    assert sandbox.files.write("mine", "", user="root").path == "/root/mine"
    assert output(sandbox, "stat -c %U /home/user/mine /root/mine", user="root") == "user\nroot"


def test_files_are_listed_described_moved_and_removed(sandbox, folder):
    files = sandbox.files
    files.write_files([{"path": f"{folder}/{name}", "data": name} for name in ("a", "sub/b", "sub/deep/c")])
    assert not files.make_dir(f"{folder}/sub")
    listed = {entry.path.removeprefix(folder): entry.type for entry in files.list(folder, depth=2)}
    file, directory = FileType.FILE, FileType.DIR
    assert listed == {"/a": file, "/sub": directory, "/sub/b": file, "/sub/deep": directory}
    info = files.get_info(f"{folder}/sub/b")
    assert (info.name, info.size, info.owner, info.mode) == ("b", 5, "user", 0o644)
    assert files.rename(f"{folder}/a", f"{folder}/z").name == "z"
    files.remove(f"{folder}/sub")
    assert [entry.name for entry in files.list(folder)] == ["z"]


def test_a_missing_file_is_not_found(sandbox, folder):
    assert not sandbox.files.exists(f"{folder}/nonesuch")
    for call in (sandbox.files.read, sandbox.files.get_info, sandbox.files.list):
        with pytest.raises(NotFoundException):
            call(f"{folder}/nonesuch")


@pytest.mark.tls
def test_a_watcher_sees_changes_below_its_folder(sandbox, folder):
    sandbox.files.make_dir(f"{folder}/sub")
    watcher, seen = sandbox.files.watch_dir(folder, recursive=True), set()
    sandbox.commands.run("echo x >sub/file; rm sub/file", cwd=folder)

    def has_seen_all():
        seen.update((event.name, event.type) for event in watcher.get_new_events())
        kinds = FilesystemEventType
        return {("sub/file", kind) for kind in (kinds.CREATE, kinds.WRITE, kinds.REMOVE)} <= seen

    eventually(has_seen_all)
    watcher.stop()


@pytest.mark.tls
def test_a_signed_url_opens_one_file_for_one_purpose_for_a_time(sandbox, folder):
    path, upload = f"{folder}/signed", ("--form", "file=hello;filename=signed")
    assert curl(sandbox.upload_url(path, use_signature_expiration=600), *upload)[0] == 200
    url = sandbox.download_url(path)
    assert curl(url) == (200, "hello")
    # The refusal comes before the upload has ended, and must still reach the caller.
    slow = ("--limit-rate", "50K", "--form", f"file={'x' * 100_000};filename=signed")
    assert curl(url, *slow)[0] == 401
    assert curl(url.replace("signed", "other"))[0] == 401
    # On a plain port, only the signature says which sandbox is meant.
    assert curl(url.split("&signature")[0])[0] == (400 if SCHEME == "http" else 401)
    assert curl(sandbox.download_url(path, use_signature_expiration=-60))[0] == 401
