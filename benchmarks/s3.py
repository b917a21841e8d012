"""SeaweedFS's S3 server on loopback, behind a relay that holds up each request."""

import asyncio
import json
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from benchmarks.measure import isolated
from tests.servers import free_port, listening, s3_options, upload


@contextmanager
def distant_bucket(folder: Path, delay: float) -> Iterator[str]:
    """The endpoint of a server whose bucket "data" holds the folder's files."""
    if not (weed := shutil.which("weed")):
        raise ImportError("needs SeaweedFS's weed on the PATH")
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    front = free_port()
    with tempfile.TemporaryDirectory() as home:
        server = [
            weed,
            "server",
            "-s3",
            "-ip=127.0.0.1",
            "-master.telemetry=false",
            "-s3.port.iceberg=0",
            f"-dir={home}",
        ]
        options = s3_options("")
        keys = [{"accessKey": options["key"], "secretKey": options["secret"]}]
        # `webdataset` reads through curl, without signing.
        users = [{"name": "us", "credentials": keys, "actions": ["Admin"]}, {"name": "anonymous", "actions": ["Read"]}]
        Path(home, "s3.json").write_text(json.dumps({"identities": users}))
        server.append(f"-s3.config={home}/s3.json")
        server += [f"-{part}.localSocket={home}/{part}" for part in ("filer", "s3")]
        server += [f"-{name}={port}" for name, port in ports.items()]
        relay = [sys.executable, "-m", __name__, str(front), str(ports["s3.port"]), str(delay)]
        with listening(server, ports["s3.port"]), listening(relay, front):
            isolated(partial(upload, folder, f"http://127.0.0.1:{ports['s3.port']}"))
            yield f"http://127.0.0.1:{front}"


async def _relay(front: int, back: int, delay: float) -> None:
    loop = asyncio.get_running_loop()

    async def pump(source: socket.socket, target: socket.socket, pause: float) -> None:
        buffer = memoryview(bytearray(1 << 20))
        with suppress(OSError):
            while count := await loop.sock_recv_into(source, buffer):
                await asyncio.sleep(pause)
                await loop.sock_sendall(target, buffer[:count])
            target.shutdown(socket.SHUT_WR)

    async def serve(client: socket.socket) -> None:
        with client, socket.create_connection(("127.0.0.1", back)) as server:
            server.setblocking(False)
            await asyncio.gather(pump(client, server, delay), pump(server, client, 0))

    with socket.create_server(("127.0.0.1", front)) as listener:
        listener.setblocking(False)
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(serve((await loop.sock_accept(listener))[0]))


if __name__ == "__main__":
    asyncio.run(_relay(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
