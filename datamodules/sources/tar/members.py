"""Finding the members of a tar file. Nothing is extracted, and nothing is unpickled."""

import bz2
import gzip
import io
import lzma
import posixpath
import shutil
import tarfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import xxhash

from datamodules.decode.images import shape_or_zeros
from datamodules.errors import DataError
from datamodules.sources.index import derived
from datamodules.sources.naming import is_image_name, is_junk_file
from datamodules.system.files import nfc
from datamodules.system.storage import File, LocalFile, RemoteFile
from datamodules.table.images import MAX_FILE_BYTES
from datamodules.table.spans import MAX_INFLATED_BYTES, past_the_limit, without_gz

MAX_TEXT_BYTES = 16 << 20

_OPENERS: dict[bytes, Callable[[BinaryIO], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_COMPRESSED_SUFFIXES = (".tgz", ".gz", ".bz2", ".xz")
_START = 2048  # bytes; they come with the member's header in one buffered read
_END_MARK = bytes(tarfile.BLOCKSIZE)


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    checksum: int  # of all its bytes if it is remote, where indexing reads them anyway; else of its size and start
    shape: tuple[int, int, int] | None  # of a remote image, for buckets
    text: bytes | None


def seekable(file: File) -> File:
    """The file itself, or else a copy with its compression undone, since that cannot be read from the middle."""
    if isinstance(file, RemoteFile) and not file.title.endswith(_COMPRESSED_SUFFIXES):
        return file
    with file.open() if isinstance(file, LocalFile) else io.BytesIO(file.read(0, 8)) as opened:
        start = opened.read(tarfile.BLOCKSIZE)
    opener = next((each for magic, each in _OPENERS.items() if start.startswith(magic) and b"ustar" not in start), None)
    if opener is None:
        return file

    def unpack(out: BinaryIO) -> None:
        try:
            with file.open() as opened, opener(opened) as plain:
                _check_sizes(_Copied(plain, out), file.title)
                shutil.copyfileobj(plain, out)
        except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
            raise DataError(f"{file.title} is damaged or cut off: {error}. Fetch it again.") from None

    return derived(file, "unpacked", unpack)


class _Copied(NamedTuple):
    """Writes out all that is read through it."""

    source: BinaryIO
    out: BinaryIO

    def read(self, size: int) -> bytes:
        data = self.source.read(size)
        self.out.write(data)
        return data


def _check_sizes(stream: Any, title: str) -> None:
    """Each member's, before it is unpacked. Damage is for `members` to word."""
    with suppress(tarfile.TarError), tarfile.open(fileobj=stream, mode="r|", ignore_zeros=True) as archive:
        for info in iter(archive.next, None):
            if info.size > MAX_INFLATED_BYTES:
                raise DataError(
                    f"{title}, member {info.name}: {past_the_limit(MAX_INFLATED_BYTES)}. Unpack the archive."
                )


def members(file: File, title: str, text_suffixes: Collection[str]) -> list[Member]:
    """The files in the archive, or in several that were joined with `cat`, without junk. Links give their targets."""
    found: list[Member] = []
    by_name: dict[str, Member] = {}
    links: list[tuple[int, str]] = []
    is_remote = isinstance(file, RemoteFile)
    with file.open() as opened:
        for info in _headers(opened, title):
            name = nfc(posixpath.normpath(info.name.replace("\\", "/")).lstrip("/"))
            if info.isdir() or any(is_junk_file(part) for part in name.split("/") if part != ".."):
                continue
            is_text = without_gz(name).rpartition(".")[2].lower() in text_suffixes
            limit = MAX_TEXT_BYTES if is_text else MAX_FILE_BYTES
            if info.size >= limit or info.issparse():
                raise DataError(f"{title}, member {name} is sparse, or past the limit of {limit >> 20:,} MiB.")
            opened.seek(info.offset_data)
            data = opened.read(info.size if is_text or is_remote else min(info.size, _START))
            checksum = xxhash.xxh3_64_intdigest(data, seed=info.size - len(data))
            shape = shape_or_zeros(data) if is_remote and is_image_name(name) else None
            by_name[name] = Member(name, info.offset_data, info.size, checksum, shape, data if is_text else None)
            if info.islnk() or info.issym():
                start = posixpath.dirname(name) if info.issym() else ""  # a hard link's is the archive's root
                target = nfc(posixpath.normpath(posixpath.join(start, info.linkname)))
                if target in by_name:
                    by_name[name] = by_name[target]._replace(name=name)
                else:
                    links.append((len(found), target))
            found.append(by_name[name])
    for at, target in links:
        if target not in by_name:
            raise DataError(f"{title}, member {found[at].name} links to {target}, outside it. Pack it with tar -h.")
        found[at] = by_name[found[at].name] = by_name[target]._replace(name=found[at].name)
    return found


def _headers(opened: BinaryIO, title: str) -> Iterator[tarfile.TarInfo]:
    """tarfile alone stops in silence at a damaged header, a cut, or the end of the first of several archives."""
    while True:
        try:
            archive = tarfile.TarFile(fileobj=opened)
            yield from iter(archive.next, None)
        except tarfile.TarError as error:
            raise DataError(f"{title} is not a tar file, or is cut off: {error}. Fetch it again.") from None
        opened.seek(archive.offset)
        if (block := opened.read(tarfile.BLOCKSIZE)) != _END_MARK:
            raise DataError(f"{title} is damaged or cut off at byte {archive.offset:,}. Fetch it again.")
        while block == _END_MARK:
            block = opened.read(tarfile.BLOCKSIZE)
        if len(block) < tarfile.BLOCKSIZE:
            return
        opened.seek(-tarfile.BLOCKSIZE, io.SEEK_CUR)
