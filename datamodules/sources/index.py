"""Indexes: what was slow to find out about a file, kept as Arrow tables that later runs map instead of loading."""

import os
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from pathlib import Path
from typing import BinaryIO

import platformdirs
import pyarrow as pa
from filelock import FileLock

from datamodules.errors import DataError
from datamodules.system.files import replacing
from datamodules.system.hashing import digest
from datamodules.system.storage import File

VERSION = 1

_UNTIL_MAPPED = timedelta(minutes=10)
_ENDING = b"datamodules index %d" % VERSION


def home() -> Path:
    return Path(os.environ.get("DATAMODULES_HOME") or platformdirs.user_cache_path("datamodules"))


def folder() -> Path:
    return home() / "indexes"


def locked(name: str) -> FileLock:
    folder().mkdir(parents=True, exist_ok=True)
    return FileLock(folder() / f"{name}.lock")


def derived(source: File, purpose: object, write: Callable[[BinaryIO], None], in_use_for: timedelta) -> Path:
    """A file that `write` makes from `source`, again only when that has changed. Other jobs wait, and then use it.

    Earlier ones stay while they may be in use, as by a machine with its own copy of the source.
    """
    name = f"{digest(source.title, purpose):016x}"
    path = folder() / f"{name}-{digest(VERSION, source.stamp()):016x}"
    if _is_whole(path):
        return path
    try:
        with locked(name):
            if not _is_whole(path):
                for outdated in folder().glob(f"*{name}-*"):
                    if (
                        outdated.suffix == ".partial"
                        or time.time() - outdated.stat().st_mtime > in_use_for.total_seconds()
                    ):
                        outdated.unlink()
                with replacing(path) as partial, partial.open("wb") as out:
                    write(out)
                    out.write(_ENDING)
    except OSError as error:
        raise DataError(
            f"Cannot index {source.title} in {folder()}: {error}. "
            "Make room there, or set DATAMODULES_HOME to another folder."
        ) from error
    return path


def indexed(source: File, purpose: object, build: Callable[[], Iterable[pa.Table]]) -> list[pa.Table]:
    """The tables that `build` gives, which need not share a schema, and are never all in memory."""

    def write(out: BinaryIO) -> None:
        for table in build():
            with pa.ipc.new_stream(out, table.schema) as writer:
                writer.write_table(table)

    tables = []
    with pa.memory_map(str(derived(source, purpose, write, _UNTIL_MAPPED))) as mapped:
        while mapped.tell() < mapped.size() - len(_ENDING):
            tables.append(pa.ipc.open_stream(mapped).read_all())
    return tables


def _is_whole(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            file.seek(-len(_ENDING), os.SEEK_END)
            return file.read() == _ENDING
    except OSError:
        return False
