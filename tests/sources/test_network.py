"""A network's faults cost time, and no sample."""

import threading
import time
from email.utils import formatdate
from pathlib import Path
from urllib.parse import urlsplit

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile

from datamodules import DataError, WebDatasetDataModule
from datamodules.system import retry, storage
from datamodules.table import remote
from tests.data import PLAIN, jpeg, pixels, tar
from tests.servers import free_port, http_server
from tests.training import on_ranks, succeeded


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_SMALLEST_BLOCK", 10_000)
    monkeypatch.setattr(retry, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(retry, "_LONGEST_PAUSE", 0.02)
    return pixels(loader(tar(tmp_path / "a.tar", {f"{n}.jpg": jpeg(n) for n in range(40)})))


def loader(location, **options):
    return WebDatasetDataModule(location, cache=False, **PLAIN, **options).train_dataloader()


def test_a_server_that_goes_away_and_comes_back(tmp_path, expected):
    port, done = free_port(), threading.Event()
    with http_server(tmp_path, port=port) as server:
        batches = loader(f"{server.url}/a.tar", on_error="skip")

    def come_back():
        time.sleep(1)  # dozens of attempts
        with http_server(tmp_path, port=port):
            done.wait()

    threading.Thread(target=come_back, daemon=True).start()
    try:
        assert pixels(batches) == expected
    finally:
        done.set()


@pytest.mark.parametrize("fault", ["silence", "hang up", (429, "0"), (503, "soon"), (500, "")])
def test_requests_that_fail_again_and_again(tmp_path, expected, monkeypatch, fault):
    monkeypatch.setattr(storage, "SILENCE", 0.2)
    with http_server(tmp_path) as server:
        batches = loader(f"{server.url}/a.tar")
        server.faults = iter([fault] * (12 if fault == "silence" else 200))
        assert pixels(batches) == expected
        assert not list(server.faults)


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_waited_for(tmp_path, expected, as_date):
    with http_server(tmp_path) as server:
        until = int(time.time()) + 1 + as_date
        server.faults = iter([(429, formatdate(until, usegmt=True) if as_date else "1")])
        assert storage.RemoteFile(f"{server.url}/a.tar").read(0, 5) == b"0.jpg"
        assert time.time() >= until


def test_an_address_that_has_never_answered_is_given_up_soon(expected):
    with pytest.raises(DataError, match=rf"attempt {retry.ATTEMPTS}\)"):
        loader(f"http://127.0.0.1:{free_port()}/a.tar")


def test_a_pass_that_is_broken_off_stops_retrying(tmp_path, expected):
    before = set(threading.enumerate())
    with http_server(tmp_path) as server:
        batches = loader(f"{server.url}/a.tar", num_workers=0, batch_size=1)
        server.down_from = 5000  # all but the first block
        next(iter(batches))
        for thread in (each for each in set(threading.enumerate()) - before if "datamodules" in each.name):
            thread.join(30)
            assert not thread.is_alive()


def _through_a_proxy(url):
    return pixels(loader(url))


def test_the_environments_proxy_is_used(tmp_path, expected, monkeypatch):
    with http_server(tmp_path) as proxy:  # which serves the path of any URL
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert succeeded(on_ranks(1, _through_a_proxy, f"http://127.0.0.1:{free_port()}/a.tar")) == [expected]


class Hosted(fsspec.AbstractFileSystem):
    """As SFTP's, its paths leave out the host, here a folder. As the Hugging Face Hub's, it reads through buffers."""

    protocol, fetched = "hosted", 0

    def __init__(self, host):
        super().__init__()
        self.root = Path(host).absolute()

    @classmethod
    def _strip_protocol(cls, path):
        return urlsplit(path).path.rstrip("/") or "/"

    @staticmethod
    def _get_kwargs_from_urls(path):
        return {"host": urlsplit(path).netloc}

    def ls(self, path, detail=True, **_):
        local = self.root / path.lstrip("/")
        found = [
            {"name": f"/{each.relative_to(self.root)}", "size": each.stat().st_size, "type": "file", "etag": "1"}
            for each in (local.iterdir() if local.is_dir() else [local])
        ]
        return found if detail else [each["name"] for each in found]

    def _open(self, path, mode, **options):
        return _Buffered(self, path, mode, **options)


class _Buffered(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        data = (self.fs.root / self.path.lstrip("/")).read_bytes()[start:end]
        Hosted.fetched += len(data)
        return data


@pytest.mark.parametrize("pattern", ["hosted://far/shards/*.tar", "hosted://far/shards/"])
def test_a_glob_keeps_its_host_and_nothing_is_read_ahead(tmp_path, expected, pattern):
    fsspec.register_implementation("hosted", Hosted, clobber=True)
    Hosted.clear_instance_cache()
    (tmp_path / "far/shards").mkdir(parents=True)
    size = (tmp_path / "a.tar").rename(tmp_path / "far/shards/a.tar").stat().st_size
    batches, Hosted.fetched = loader(pattern), 0
    assert pixels(batches) == expected
    assert Hosted.fetched <= size
