"""The paths in a manifest, as people write them."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError, some
from datamodules.fields import SUFFIX_PATTERN, is_image_name
from datamodules.sources import listing
from datamodules.table import Files
from datamodules.table.columns import Arrow


def tidy(paths: Arrow, start: Path, root: Path, where: str) -> Arrow:
    """Paths from `start` as paths from `root`, with "/", so that ids are the same on every machine. Blanks are null."""
    if pa.types.is_nested(paths.type) or isinstance(paths.type, pa.BaseExtensionType):
        raise DataError(f"{where}: an image is given by one path, not by {paths[0].as_py()!r}.")
    paths = pc.replace_substring(pc.utf8_trim_whitespace(paths.cast(pa.string())), "\\", "/")
    if pc.any(pc.match_substring(paths, "://")).as_py():
        raise DataError(f"{where} lists URLs. Download the images first, or pack them into tar shards or Parquet.")
    for prefix in (f"{start}/", "./"):
        if pc.any(starts := pc.starts_with(paths, prefix)).as_py():
            paths = pc.if_else(starts, pc.utf8_slice_codeunits(paths, len(prefix)), paths)
    paths = pc.if_else(pc.equal(paths, ""), None, paths)
    if start == root:
        return paths
    return pc.if_else(
        pc.starts_with(paths, "/"), paths, pc.binary_join_element_wise(os.path.relpath(start, root), paths, "/")
    )


def have_suffixes(paths: Arrow) -> bool:
    return bool(pc.all(pc.match_substring_regex(paths, f"(?i)({SUFFIX_PATTERN})$")).as_py())


def located(files: Files, manifest: Path | None, bare: bool) -> Files:
    """The files where they really are. Names may be `bare` of their extension; without a root, a folder is sought."""
    root = Path(files.root)
    roots = [root]
    if manifest:
        # COCO has annotations/captions_val2017.json and val2017/; competitions have train.csv and train/.
        name = manifest.stem.rpartition("_")[2]
        roots += [
            *(each / name for each in (root, root.parent, root / "images", root.parent / "images")),
            root / "images",
        ]
    first = files.paths[:1]
    for each in roots if len(first) else ():
        trial = replace(files, root=str(each), paths=first)
        if os.path.isfile((_with_suffixes(trial) if bare else trial).path(0)):
            files = replace(files, root=str(each))
            break
    return _with_suffixes(files) if bare else files


def _with_suffixes(files: Files) -> Files:
    """Give each name that lacks its extension that of the one image with this stem."""

    @cache
    def by_stem(folder: Path) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in filter(is_image_name, listing.walk(folder, deep=False) if folder.is_dir() else ()):
            found.setdefault(os.path.splitext(name)[0], []).append(name)
        return found

    paths = files.paths.to_pylist()
    for row, path in enumerate(paths):
        if path and not is_image_name(path):
            folder, name = os.path.split(path)
            matches = by_stem(Path(files.root, folder)).get(name, [name])
            if len(matches) > 1:
                raise DataError(f"{files.name(row)} could be any of {some(matches)}. Write it with its extension.")
            paths[row] = os.path.join(folder, matches[0])
    return replace(files, paths=pa.array(paths, pa.large_string()))
