"""The paths in a manifest, as people write them."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError, summarize
from datamodules.sources import archives, listing, patterns
from datamodules.sources.naming import (
    ARRAY_SUFFIXES,
    FOLDER_COLUMNS,
    IMAGE_SUFFIXES,
    SUFFIX_PATTERN,
    is_image_name,
    normalize_name,
    split_hinted,
)
from datamodules.system.files import nfc
from datamodules.table import Files
from datamodules.table.columns import Arrow

_PATHS_TO_TRY = 20  # a few files may be missing


_NUMBERED = rf"(?i)({SUFFIX_PATTERN})#\d+$"


def are_numbered(paths: Arrow) -> bool:
    """Flickr numbers an image's captions, as in "1.jpg#0"."""
    return (
        paths.type == pa.string()
        and _may_have(paths, b"#")
        and bool(pc.any(pc.match_substring_regex(paths, _NUMBERED)).as_py())
    )


def _may_have(paths: Arrow, text: bytes) -> bool:
    """A search of all their bytes at once, which is many times faster than one path by path."""
    return any(
        text in (chunk.buffers()[2] or pa.py_buffer(b"")).to_pybytes() for chunk in pa.chunked_array(paths).chunks
    )


def tidy(paths: Arrow, start: Path, where: str) -> Arrow:
    """Paths from `start`, with "/", so that ids are the same on every machine. Blanks are null."""
    if pa.types.is_nested(paths.type) or isinstance(paths.type, pa.BaseExtensionType):
        raise DataError(f"{where}: an image is given by one path, not by {paths[0].as_py()!r}.")
    paths = pc.utf8_trim_whitespace(paths.cast(pa.string()))
    if _may_have(paths, b"\\"):
        paths = pc.replace_substring(paths, "\\", "/")
    if _may_have(paths, b"://") and pc.any(pc.match_substring(paths, "://")).as_py():
        raise DataError(f"{where} lists URLs. Download the images first, or pack them into tar shards or Parquet.")
    if are_numbered(paths):
        paths = pc.replace_substring_regex(paths, _NUMBERED, r"\1")
    for prefix in (f"{start}/", "./"):
        if pc.any(starts := pc.starts_with(paths, prefix)).as_py():
            paths = pc.if_else(starts, pc.utf8_slice_codeunits(paths, len(prefix)), paths)
    return pc.if_else(blank, None, paths) if pc.any(blank := pc.equal(paths, "")).as_py() else paths


def without_stars(paths: Arrow, start: Path) -> Arrow:
    """A template such as "part_*/{id}.jpg" leaves the folder open. Each path gets the one that has its file."""
    first = paths[0].as_py() or "" if len(paths) else ""
    folder = re.match(r".*\*[^/]*/", first)
    if folder is None or archives.is_file(start / first):
        return paths
    expression, found = patterns.compiled(folder[0]), dict[str, str]()
    for name in map(nfc, listing.walk(start)):
        if (match := expression.match(name)) and found.setdefault(folder[0] + name[match.end() :], name) != name:
            raise DataError(f"{start / name} is in another of the folders {folder[0]!r} too. Narrow the star.")
    places = pc.index_in(paths, pa.array(list(found), paths.type))
    return pc.coalesce(pa.array(list(found.values()), paths.type).take(places), paths)


def rebased(paths: Arrow, start: Path, root: Path) -> Arrow:
    """Paths from `start` as paths from `root`."""
    if start == root:
        return paths
    return pc.if_else(
        pc.starts_with(paths, "/"), paths, pc.binary_join_element_wise(os.path.relpath(start, root), paths, "/")
    )


def have_suffixes(paths: Arrow) -> bool:
    first = os.path.splitext(paths[0].as_py() or "")[1] if len(paths) else ""
    if is_image_name(first) and pc.all(pc.ends_with(paths, first)).as_py():  # as is usual, and quicker to tell
        return True
    return bool(pc.all(pc.match_substring_regex(paths, f"(?i)({SUFFIX_PATTERN})$")).as_py())


def likely_folders(manifest: Path) -> list[Path]:
    """COCO has annotations/captions_val2017.json and val2017/; competitions have train.csv and train/."""
    own, name = manifest.parent, manifest.stem.rpartition("_")[2]
    return [own, *(each / name for each in (own, own.parent, own / "images", own.parent / "images")), own / "images"]


def locate(paths: Arrow, folders: Sequence[Path], bare: bool) -> tuple[Path, Arrow]:
    """The first of the folders that has most of the files, and the paths from it. They may be `bare` of extensions."""
    first = paths[:_PATHS_TO_TRY]

    endings = ["", *(case(each) for each in IMAGE_SUFFIXES for case in (str.lower, str.upper))] if bare else [""]

    def count(folder: Path, tried: Arrow) -> int:
        names = filter(None, tried.to_pylist()) if archives.is_folder(folder) else ()
        return sum(any(archives.is_file(f"{folder / name}{ending}") for ending in endings) for name in names)

    if pc.all(pc.starts_with(first, "/")).as_py() and not count(folders[0], first):
        # Some lists start each path with "/", and mean the root.
        relative = pc.utf8_ltrim(first, "/")
        if any(count(folder, relative) for folder in folders):
            first, paths = relative, pc.utf8_ltrim(paths, "/")
    if pc.all(pc.match_substring_regex(first, "^([A-Za-z]:)?/")).as_py() and not count(folders[0], first):
        # Written on another machine: drop as little as will do of the start that all the paths share.
        shared = listing.shared_start(*pc.min_max(paths).as_py().values())
        for end in (at + 1 for at, character in enumerate(shared) if character == "/"):
            # Splits often number their images alike, so a split's folder is only dropped for one of that name.
            dropped = os.path.basename(shared[: end - 1])
            fitting = [each for each in folders if not split_hinted(dropped) or each.name == dropped]
            if any(count(folder, pc.utf8_slice_codeunits(first, end)) for folder in fitting):
                folders = fitting
                first, paths = (pc.utf8_slice_codeunits(each, end) for each in (first, paths))
                break
    return max(folders, key=lambda folder: count(folder, first)) if folders[1:] else folders[0], paths


def folder_column(columns: Mapping[str, Arrow], image: str, start: Path) -> str | None:
    """The column that has each image's folder, if the first image lies there and not at `start`."""
    first = str(columns[image][0].as_py())
    names = [name for name in columns if name != image and normalize_name(name) in FOLDER_COLUMNS]
    found = (
        name
        for name in names
        if isinstance(folder := columns[name][0].as_py(), str) and archives.is_file(start / folder / first)
    )
    return None if archives.is_file(start / first) else next(found, None)


def check_some_exist(files: Files) -> None:
    """So that a wrong folder is found at once, and is not taken for so many bad samples."""
    rows = np.unique(np.linspace(0, len(files) - 1, 2 * _PATHS_TO_TRY).astype(int)).tolist()
    names = {row: name for row in rows if (name := files.paths[row].as_py())}
    if not names or any(archives.is_file(files.path(row)) for row in names):
        return
    endings = ("", *IMAGE_SUFFIXES)

    def has_most(folder: Path) -> bool:
        there = (any(archives.is_file(f"{folder / name}{end}") for end in endings) for name in names.values())
        return next(there) and sum(there) >= 0.9 * (len(names) - 1)

    folders = listing.subfolders(Path(files.root)) if archives.is_folder(files.root) else []
    folder = next(filter(has_most, folders), None)
    remedy = f'Set root="{folder}"' if folder else "Set root= to the folder that the paths start from"
    raise DataError(
        f"None of the {len(names)} images that were looked for is there, such as {files.name(min(names))}. {remedy}. "
        'Or say how to find them: columns={"image": "photo"} names a column, "data.image" a key within one, and '
        '"part_*/{id}.jpg" makes a path of one.'
    )


def with_suffixes(files: Files) -> Files:
    """Give each name that lacks its extension that of the one image with this stem."""

    @cache
    def by_stem(folder: Path) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in filter(is_image_name, listing.walk(folder, deep=False) if archives.is_folder(folder) else ()):
            found.setdefault(os.path.splitext(name)[0], []).append(name)
        return found

    paths = files.paths.to_pylist()
    for row, path in enumerate(paths):
        if path and not is_image_name(path) and not path.endswith(ARRAY_SUFFIXES):
            folder, name = os.path.split(path)
            matches = by_stem(Path(files.root, folder)).get(name, [name])
            if len(matches) > 1:
                raise DataError(f"{files.name(row)} could be any of {summarize(matches)}. Write it with its extension.")
            paths[row] = os.path.join(folder, matches[0])
    return replace(files, paths=pa.array(paths, pa.large_string()))
