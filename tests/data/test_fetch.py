"""Every download here comes from a server that the test starts on this machine."""

import hashlib
import io
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from fedlpl.data.known import Archive, fetch
from fedlpl.errors import InputError, RunError


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    public = tmp_path / "public"
    public.mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=public))
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()

    def serve(name="faces/a/one.txt", kind=tarfile.REGTYPE):
        with tarfile.open(public / "faces.tgz", "w:gz") as tar:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, "elsewhere"
            member.size = 5 if member.isfile() else 0
            tar.addfile(member, io.BytesIO(b"hello"))
        checksum = hashlib.sha256((public / "faces.tgz").read_bytes()).hexdigest()
        return Archive(f"http://127.0.0.1:{server.server_port}/faces.tgz", checksum, "faces")

    yield serve
    server.shutdown()
    thread.join()
    server.server_close()


@pytest.fixture
def into(tmp_path):
    return tmp_path / "data" / "set"


def test_archive_is_unpacked_and_nothing_else_stays(serve, into):
    assert fetch(serve(), into) == into / "faces"
    assert (into / "faces/a/one.txt").read_bytes() == b"hello"
    assert list(into.iterdir()) == [into / "faces"]


def test_a_wrong_checksum_keeps_nothing(serve, into):
    archive = serve()
    with pytest.raises(RunError, match=f"SHA-256 {archive.sha256}, not 000"):
        fetch(replace(archive, sha256="0" * 64), into)
    assert list(into.iterdir()) == []


def test_a_failed_download_keeps_nothing(serve, into):
    archive = serve()
    with pytest.raises(RunError, match=r"cannot download.*404"):
        fetch(replace(archive, url=f"{archive.url}.gone"), into)
    assert list(into.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("faces/../../../escaped.txt", tarfile.REGTYPE),
        ("{into}/escaped.txt", tarfile.REGTYPE),
        ("other/one.txt", tarfile.REGTYPE),
        ("faces/link", tarfile.SYMTYPE),
        ("faces/link", tarfile.LNKTYPE),
    ],
)
def test_only_plain_files_inside_the_folder_are_unpacked(serve, into, name, kind):
    with pytest.raises(RunError, match="no plain file inside faces"):
        fetch(serve(name.format(into=into), kind), into)
    assert list(into.iterdir()) == []


def test_nothing_is_overwritten(serve, into):
    mine = fetch(serve(), into) / "a/one.txt"
    mine.write_text("mine")
    with pytest.raises(InputError, match="never overwrites"):
        fetch(serve(), into)
    assert mine.read_text() == "mine"


def test_an_unwritable_place_is_explained(serve, into):
    into.parent.write_text("a file where the folder should be")
    with pytest.raises(InputError, match="cannot write in"):
        fetch(serve(), into)
