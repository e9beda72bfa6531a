"""Folders up and down, and forks."""

import asyncio
import contextlib
import http.server
import os
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import HOST, WAIT_TIMEOUT, refused

import stockade

END = bytes(1024)


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def outside(tmp_path):
    """A folder that no download may change."""
    (folder := tmp_path / "outside").mkdir()
    (folder / "canary").write_text("safe")
    yield folder
    assert os.listdir(folder) == ["canary"] and tree(folder) == {"canary": b"safe"}


def test_a_folder_goes_up_and_comes_down(devbox, tmp_path, outside):
    source = tmp_path / "source"
    (source / "a/empty").mkdir(parents=True)
    for name in ("a/é\n.txt", os.fsdecode(b"caf\xe9"), "a/" + "long" * 60, "run"):
        (source / name).write_bytes(os.fsencode(name))
    (source / "big").write_bytes(os.urandom(1_000_001))
    (source / "nothing").touch()
    (source / "run").chmod(0o4755)
    expected = tree(source)
    (source / "link").symlink_to(outside)
    os.mkfifo(source / "fifo")
    devbox.upload(source, "new/place")
    assert devbox.exec("readlink link; ls link/ fifo", cwd="new/place").stdout == f"{outside}\n"
    assert devbox.download("new/place", copy := tmp_path / "made/copy") == ["link"]
    assert tree(copy) == expected and (copy / "a/empty").is_dir()
    assert (copy / "run").stat().st_mode & 0o7700 == 0o700
    devbox.upload(source / "a")
    assert devbox.read_file("é\n.txt") == "a/é\n.txt".encode()


def test_a_download_has_only_regular_files_and_follows_no_link(devbox, tmp_path, outside):
    (folder := tmp_path / "folder").mkdir()
    (folder / "soft").symlink_to(outside / "canary")
    (folder / "hard").hardlink_to(outside / "canary")
    os.mkfifo(folder / "pipe")
    made = f"tee soft hard pipe <<<new; ln soft twin; mkfifo fifo; ln -s {outside} link; chmod 4777 hard"
    assert devbox.exec(f"{made}; printf x | dd of=sparse bs=1 seek=1M; truncate -s 2M sparse").ok
    assert devbox.download(".", folder) == ["fifo", "link"]
    sparse = bytes(1 << 20) + b"x" + bytes((1 << 20) - 1)
    assert tree(folder) == dict.fromkeys(["soft", "hard", "pipe", "twin"], b"new\n") | {"sparse": sparse}
    (folder / "sub").symlink_to(outside)
    devbox.write_file("sub/canary", "changed")
    assert refused(lambda: devbox.download(".", folder)).code == "not_a_folder"


def test_the_limit_counts_holes_and_hard_links(devbox, tmp_path):
    assert devbox.exec("mkdir holes links; truncate -s 1T holes/a; cd links; echo 12345 >a; ln a b").ok
    assert refused(lambda: devbox.download("holes", tmp_path)).field == "limit"
    assert refused(lambda: devbox.download("links", tmp_path, limit=11)).code == "too_large"
    assert os.listdir(tmp_path) == ["a"]
    assert devbox.download("links", tmp_path, limit=12) == []


def test_bad_folders_are_explained(devbox, tmp_path):
    (file := tmp_path / "file").touch()
    for code, call in [
        ("not_found", lambda: devbox.upload(tmp_path / "missing", "new")),
        ("not_a_folder", lambda: devbox.upload(file)),
        ("invalid_request", lambda: devbox.upload(None)),
        ("permission_denied", lambda: devbox.upload(tmp_path, "/usr/new")),
        ("not_found", lambda: devbox.download("missing", tmp_path / "new")),
        ("not_a_folder", lambda: devbox.download(".", file)),
        ("invalid_request", lambda: devbox.download(".", "")),
        ("invalid_request", lambda: devbox.download(".", tmp_path, limit="1GiB")),
    ]:
        assert refused(call).code == code
    assert devbox.list_dir() == [] and os.listdir(tmp_path) == ["file"]


def test_an_upload_that_does_not_fit_changes_nothing(devbox_client, tmp_path):
    (tmp_path / "a").touch()
    (tmp_path / "big").write_bytes(bytes(24 << 20))
    with devbox_client.sandbox(policy="default", limits={"disk": "4MiB"}) as sandbox:
        assert refused(lambda: sandbox.upload(tmp_path)).code == "too_large"
        assert sandbox.list_dir() == []


def test_threads_move_folders_at_once(devbox, tmp_path):
    def round_trip(name):
        (source := tmp_path / name).mkdir()
        (source / name).write_bytes(os.urandom(400_000))
        devbox.upload(source, name)
        devbox.download(name, tmp_path / f"{name}-copy")
        return tree(tmp_path / f"{name}-copy") == tree(source)

    with ThreadPoolExecutor() as pool:
        assert all(pool.map(round_trip, "abcd"))


def test_a_fork_has_a_copy_and_the_settings(devbox_client):
    with devbox_client.sandbox(env={"A": "1"}, labels={"n": "0"}) as source:
        source.write_file("file", "old")
        with source.fork() as same, source.fork(labels={"n": "1"}) as other:
            source.write_file("file", "new")
            assert same.exec("cat file; echo $A").stdout == "old1\n"
            assert (same.labels, other.labels) == ({"n": "0"}, {"n": "1"})
        assert [one.id for one in devbox_client.sandboxes()] == [source.id]


def member(name, content=b"", kind=tarfile.REGTYPE, target="", size=None, **records):
    header = tarfile.TarInfo(name)
    header.type, header.linkname, header.size = kind, target, len(content) if size is None else size
    header.pax_headers = records
    return header.tobuf(tarfile.PAX_FORMAT) + content + bytes(-len(content) % 512)


def sparse(numbers, size):
    return member("a", numbers + bytes(-len(numbers) % 512), **{"GNU.sparse.realsize": str(size)})


@contextlib.contextmanager
def answering(archive, released=None):
    """A service that sends what no real one would."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with contextlib.suppress(OSError):
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + archive)
            if released:
                released.wait(WAIT_TIMEOUT)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield {"url": f"http://127.0.0.1:{server.server_port}", "key": "key"}
        finally:
            server.shutdown()


def download(archive, folder):
    with answering(archive) as service, stockade.Client(**service) as client:
        return stockade.Sandbox(client._link, "id").download(".", folder)


HOSTILE = {
    "parent": (lambda _: member("../outside/canary", b"x"), "has the name"),
    "absolute": (lambda outside: member(f"{outside}/canary", b"x"), "has the name"),
    "NUL": (lambda _: member("a", path="a\0b"), "has the name"),
    "through its own link": (
        lambda outside: member("a", kind=tarfile.SYMTYPE, target=str(outside)) + member("a/canary", b"x"),
        "No such file",
    ),
    "hard link out": (
        lambda _: member("a", kind=tarfile.LNKTYPE, target="../outside/canary"),
        "has the name",
    ),
    "deep": (lambda _: member("a/" * 128 + "a"), "128 components"),
    "long header": (lambda _: member("a", comment="x" * 20_000), "too long"),
    "empty record": (lambda _: member("x", b"0 a=b\n", tarfile.XHDTYPE) + member("a"), "damaged record"),
    "negative size": (lambda _: member("a", size=-512), "damaged number"),
    "endless map": (lambda _: sparse(b"99999999\n" + b"0\n" * 1000, 1), "too long"),
    "extent outside": (lambda _: sparse(b"1\n5000\n0\n", 1), "outside its file"),
    "cut short": (lambda _: member("a", b"x", size=5000), "ends too early"),
    "not an archive": (lambda _: b"<html>" * 100, "damaged header"),
    "trailing": (lambda _: bytes(2 << 20), "after its end"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_archive_is_refused(name, tmp_path, outside):
    build, said = HOSTILE[name]
    assert said in str(refused(lambda: download(build(outside) + END, tmp_path / "folder")))
    assert list(tmp_path.glob("folder/*")) == []


def test_devices_and_links_to_files_that_were_there_are_left_out(tmp_path):
    (tmp_path / "mine").write_text("mine")
    archive = member("device", kind=tarfile.CHRTYPE) + member("copy", kind=tarfile.LNKTYPE, target="mine")
    assert download(archive + END, tmp_path) == ["device", "copy"]
    assert os.listdir(tmp_path) == ["mine"]


@pytest.mark.parametrize("limit", ["MAX_ENTRIES", "MAX_NAME_BYTES"])
def test_entries_and_names_are_capped(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(f"stockade._unpack.{limit}", 2)
    assert refused(lambda: download(b"".join(map(member, "abc")) + END, tmp_path)).code == "too_large"
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


def test_a_cancelled_download_leaves_no_part_of_a_file(tmp_path):
    async def main(service):
        async with stockade.AsyncClient(**service) as client, asyncio.timeout(WAIT_TIMEOUT):
            task = asyncio.create_task(stockade.AsyncSandbox(client._link, "id").download(".", tmp_path))
            while len(os.listdir(tmp_path)) < 2:
                await asyncio.sleep(0.005)
            while task.cancel():
                await asyncio.sleep(0)
            released.set()

    (tmp_path / "a").write_text("old")
    with answering(member("a", bytes(1 << 20), size=2 << 20), released := threading.Event()) as service:
        asyncio.run(main(service))
    assert tree(tmp_path) == {"a": b"old"}


def is_open(path):
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{number}") == str(path):
                return True
    return False


def test_a_cancelled_upload_changes_nothing(tmp_path):
    async def main():
        async with stockade.AsyncClient(policy="devbox", **HOST) as client, client.sandbox() as sandbox:
            task = asyncio.create_task(sandbox.upload(tmp_path))
            while not is_open(big):
                assert not task.done()
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert await sandbox.list_dir() == []

    (tmp_path / "a").touch()
    (big := tmp_path / "big").write_bytes(bytes(16 << 20))
    asyncio.run(main())
