"""Files on a disk or behind a URL. Remote reads are retried, and no credential reaches a message."""

import glob
import io
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any, BinaryIO, NamedTuple, TypeVar

import aiohttp
import fsspec
import xxhash
from braceexpand import braceexpand

from datamodules.errors import DataError, StorageError
from datamodules.system import retry
from datamodules.system.files import PathLike, absolute
from datamodules.system.retry import without_secrets

T = TypeVar("T")
Locations = Sequence[PathLike] | PathLike  # in this order, or LightningCLI makes a path of a list

SILENCE = 15.0  # seconds without a byte, after which an HTTP request is made anew; s3fs has the same
_BUFFER = 8 << 20
_CONTENT_KEYS = ("ETag", "etag", "generation", "blob_id")
_VERSION_KEYS = ("size", *_CONTENT_KEYS, "LastModified", "Last-Modified", "mtime")
_START = 256 << 10
# The parts of a query that only sign a URL, for S3, CloudFront, Google and Azure. They differ between runs.
_SIGNING = re.compile(
    r"(?<=[?&])(x-(amz|goog)-[\w-]+|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id|sig|s[et])=[^&]*",
    re.IGNORECASE,
)


def is_url(location: str) -> bool:
    return "://" in location


def common_folder(first: str, last: str) -> str:
    """The folders, up to their last "/", that two paths or URLs start with."""
    pairs = zip(first.split("/")[:-1], last.split("/")[:-1], strict=False)
    return "".join(f"{part}/" for part, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def file_stamp(path: str, status: os.stat_result | None = None) -> bytes:
    status = status or os.stat(path)
    return b"%b %d %d %d" % (os.fsencode(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def changed_since_setup(title: str) -> StorageError:
    return StorageError(
        f"{title} was changed or replaced after it was indexed, so its samples are no longer where they were. "
        "Restore it, or make the module anew; if that does not help, run `datamodules cache --clear`."
    )


@dataclass(frozen=True)
class LocalFile:
    """A file as it was at the first call of `stamp`. `lease` keeps a file of our own from being cleared away."""

    title: str
    lease: object = field(default=None, repr=False, compare=False)

    @property
    def identity(self) -> str:
        return self.title

    @property
    def size(self) -> int:
        return self._status.st_size

    def stamp(self) -> bytes:
        return file_stamp(self.title, self._status)

    def check_unchanged(self, descriptor: int | None = None) -> None:
        try:
            then, now = self._status, os.stat(self.title if descriptor is None else descriptor)
        except FileNotFoundError:
            raise changed_since_setup(self.title) from None
        # A new mode or link moves the ctime alone, and some mounts number their inodes anew.
        replaced = then.st_ino != now.st_ino and then.st_ctime_ns != now.st_ctime_ns
        if replaced or (then.st_size, then.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
            raise changed_since_setup(self.title)

    @cached_property
    def _status(self) -> os.stat_result:
        return os.stat(self.title)

    def open(self) -> BinaryIO:
        return open(self.title, "rb")

    def beside(self, name: str) -> "LocalFile":
        return LocalFile(os.path.join(os.path.dirname(self.title), name))


@dataclass(frozen=True, eq=False)
class RemoteFile:
    url: str = field(repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    just_listed: bool = False  # so what fsspec remembers of it is current

    @property
    def title(self) -> str:
        return without_secrets(self.url)

    @cached_property
    def identity(self) -> str:
        """Unlike the title, this tells apart URLs that differ only in their query. It gives away no secret."""
        return xxhash.xxh3_128_hexdigest(_SIGNING.sub("", self.url).encode())

    @property
    def size(self) -> int:
        if self._info.get("size") is None:
            raise DataError(f"{self.title}: the server does not tell the file's size, so it cannot be read in parts.")
        return int(self._info["size"])

    def stamp(self) -> bytes:
        return self._stamp

    def open(self) -> BinaryIO:
        return io.BufferedReader(self.unbuffered(), _BUFFER)

    def beside(self, name: str) -> "RemoteFile":
        return RemoteFile(f"{self.url.partition('?')[0].rpartition('/')[0]}/{name}", self.options)

    def unbuffered(self) -> "_Ranges":
        return _Ranges(self)

    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        def request(filesystem: Any, path: str) -> bytes:
            # Without a way of its own, as for hf://, a filesystem opens the file, which would read megabytes ahead.
            opens = not filesystem.async_impl and type(filesystem).cat_file is fsspec.AbstractFileSystem.cat_file
            data: bytes = filesystem.cat_file(path, start=start, end=end, **({"cache_type": "none"} if opens else {}))
            if start is not None and end is not None and len(data) != end - start:
                raise ValueError(f"asked for {end - start} bytes and got {len(data)}; the server must support ranges")
            return data

        return self.retrying(request)

    def retrying(self, request: Callable[[Any, str], T]) -> T:
        options = dict(self.options)
        if self.url.startswith("http"):
            timeout = aiohttp.ClientTimeout(sock_connect=SILENCE, sock_read=SILENCE)
            # With trust_env, aiohttp goes through the environment's proxies.
            options["client_kwargs"] = {"timeout": timeout, "trust_env": True, **options.get("client_kwargs", {})}
        server = f"{self.title.split('/')[:3]} {options.get('endpoint_url')}"
        return retry.retrying(lambda: request(*fsspec.core.url_to_fs(self.url, **options)), self.title, server)

    def check_unchanged(self) -> None:
        """Ask the server whether this is still the file that `stamp` describes."""
        now = RemoteFile(self.url, self.options)
        if self._content_tags:  # a listing and a look at one file may word its date differently
            same = (self.size, self._content_tags) == (now.size, now._content_tags)
        else:
            same = self.stamp() == now.stamp()
        if not same:
            raise changed_since_setup(self.title)

    @property
    def _content_tags(self) -> list[Any]:
        return [self._info[key] for key in _CONTENT_KEYS if self._info.get(key)]

    @cached_property
    def _stamp(self) -> bytes:
        """Without a tag of the content, its start tells apart files of one size and title."""
        tagged = self._content_tags or not self._info.get("size")
        start = 0 if tagged else xxhash.xxh3_64_intdigest(self.read(0, min(self.size, _START)))
        return repr([self.identity, start, *map(self._info.get, _VERSION_KEYS)]).encode()

    @cached_property
    def _info(self) -> Mapping[str, Any]:
        def request(filesystem: Any, path: str) -> dict[str, Any]:
            if not self.just_listed:
                filesystem.invalidate_cache(path)
            return dict(filesystem.info(path))

        return self.retrying(request)


File = LocalFile | RemoteFile


class _Ranges(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._at, os.SEEK_END: self._file.size}[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        end = min(self._at + len(buffer), self._file.size)
        data = self._file.read(self._at, end) if end > self._at else b""
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


class Found(NamedTuple):
    """`folder` is where the patterns' fixed parts agree, so it stays the same as more files come to match."""

    files: list[File]
    folder: str


def find_files(locations: Locations, suffixes: tuple[str, ...], options: Mapping[str, Any] | None = None) -> Found:
    """The files that paths, URLs, globs or brace patterns name; of a folder, those with one of the suffixes."""
    given: list[PathLike] = [locations] if isinstance(locations, str | os.PathLike) else list(locations)
    files: list[File] = []
    fixed: list[str] = []
    for location in (os.fspath(each).removeprefix("file://") for each in given):
        for pattern in [location] if os.path.exists(location) else braceexpand(location, escape=False):
            found = _remote(pattern, suffixes, options or {}) if is_url(pattern) else _local(pattern, suffixes)
            if not found:
                shown = without_secrets(pattern) if is_url(pattern) else absolute(pattern)
                raise DataError(f"Found no file at {shown}. Check the path.")
            files += found
            whole = without_secrets(pattern) if is_url(pattern) else str(absolute(pattern))
            fixed.append(whole if whole == found[0].title else re.split(r"[*?\[]", f"{whole}/")[0])
    if not files:
        raise DataError("A split was given an empty list of files.")
    names = fixed + [each.title for each in files]
    return Found(files, common_folder(min(names), max(names)))


def _local(pattern: str, suffixes: tuple[str, ...]) -> list[File]:
    path = absolute(pattern)
    if path.is_dir():
        found = [each for each in glob.glob(f"{glob.escape(str(path))}/*") if each.lower().endswith(suffixes)]
    else:
        found = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)
    return [LocalFile(each) for each in sorted(found)]


def _remote(pattern: str, suffixes: tuple[str, ...], options: Mapping[str, Any]) -> list[File]:
    if pattern.startswith("http") or not (glob.has_magic(pattern) or pattern.endswith("/")):
        return [RemoteFile(pattern, options)]

    def matches(filesystem: Any, path: str) -> list[str]:
        filesystem.invalidate_cache()
        if glob.has_magic(path):
            folder, paths = re.split(r"[^/]*[*?\[]", path)[0], filesystem.glob(path)
            start = pattern.removesuffix(path.removeprefix(folder))
        else:
            folder, paths = (
                f"{path.rstrip('/')}/",
                [each for each in filesystem.ls(path, False) if each.endswith(suffixes)],
            )
            start = pattern
        # A filesystem's own paths leave out the host, so each URL keeps the start of the pattern.
        return [
            start + each.removeprefix(folder)
            if start.endswith("/") and each.startswith(folder)
            else filesystem.unstrip_protocol(each)
            for each in paths
        ]

    return [
        RemoteFile(url, options, just_listed=True) for url in sorted(RemoteFile(pattern, options).retrying(matches))
    ]
