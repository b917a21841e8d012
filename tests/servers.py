"""Real servers on loopback: plain HTTP that can be slow or drop connections, and S3."""

import math
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import repeat
from urllib.parse import parse_qs, unquote, urlparse


class _Files(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server = self.server
        time.sleep(server.delay)
        if self._misbehaves(next(server.faults, None)):
            return
        url = urlparse(self.path)
        path = server.root / (parse_qs(url.query).get("file", [unquote(url.path)])[0]).lstrip("/")
        if not path.is_file():
            self.send_error(404)
            return
        data = path.read_bytes()
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            data = data[int(asked[1]) : int(asked[2]) + 1 if asked[2] else None]
        if asked and int(asked[1]) >= server.down_from:
            self._misbehaves((503, "0"))
            return
        self.send_response(206 if asked else 200)
        self.send_header("Content-Length", str(len(data)))
        if server.tags:
            self.send_header("ETag", str(path.stat().st_mtime_ns))
        self.end_headers()
        if self.command == "GET":
            with server.counting:
                server.requests += 1
                server.sent += len(data)
                drop = server.drop_every and server.requests % server.drop_every == 0
            self.wfile.write(data[: len(data) // 2] if drop else data)
            self.close_connection = drop

    def _misbehaves(self, fault):
        if fault == "silence":
            self.rfile.read(1)  # until the client hangs up
        elif isinstance(fault, tuple):
            self.send_response(fault[0])
            self.send_header("Retry-After", fault[1])
            self.send_header("Content-Length", "0")
            self.end_headers()
        self.close_connection |= fault in ("silence", "hang up")
        return fault is not None

    def log_message(self, *arguments):
        pass


@contextmanager
def http_server(root, delay=0.0, drop_every=0, tags=True, port=0):
    """Serves a folder, by path or `?file=`. It counts `requests` and bytes `sent`, and cuts off every so many.

    Each request takes the next of its `faults`: "silence", "hang up", or a status with its Retry-After. Ranges
    that start past `down_from` always fail.
    """
    with ThreadingHTTPServer(("127.0.0.1", port), _Files) as server:
        vars(server).update(
            root=root, delay=delay, drop_every=drop_every, tags=tags, requests=0, sent=0, faults=iter(())
        )
        server.down_from = math.inf
        server.counting, server.url = threading.Lock(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.faults = repeat("hang up")  # on the connections that are still open
            server.shutdown()


def free_port():
    """A port that the system gives to no one else for a minute, because a connection to it has just been closed."""
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()
        return probe.getsockname()[1]


def s3_options(endpoint):
    return {
        "endpoint_url": endpoint,
        "key": "dummy-key",
        "secret": "dummy-secret",
        "client_kwargs": {"region_name": "us-east-1"},
    }


@contextmanager
def listening(command, port):
    """Runs a server's process for as long as the block."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(1200):
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield
        finally:
            process.kill()


def upload(folder, endpoint):
    """Copies a folder's files into the bucket "data"."""
    import s3fs

    store = s3fs.S3FileSystem(**s3_options(endpoint), skip_instance_cache=True)
    store.call_s3("create_bucket", Bucket="data")
    for file in folder.iterdir():
        store.put_file(str(file), f"data/{file.name}")


@contextmanager
def s3_server(folder):
    """Moto's server, holding the folder's files. Gives the storage options for it."""
    port = free_port()
    with listening([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port):
        upload(folder, f"http://127.0.0.1:{port}")
        yield s3_options(f"http://127.0.0.1:{port}")
