"""Listing folders as people have them: with links, and with what macOS, Windows and Jupyter leave behind."""

import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from datamodules.errors import DataError, OptionError, suggest, summarize
from datamodules.sources import archives
from datamodules.sources.naming import is_image_name, is_junk_file, normalize_name, set_named, split_hinted, split_named
from datamodules.system.files import PathLike, absolute, nfc
from datamodules.table import Files, Values, unique_ids

log = logging.getLogger(__name__)

_NOT_PICTURES = (
    ".txt",
    ".json",
    ".jsonl",
    ".xml",
    ".csv",
    ".md",
    ".caption",
    ".npy",
    ".npz",
    ".xmp",
    ":zone.identifier",
)
# Pillow reads some of these. The others count too, so that loading reports them.
_RARE_PICTURES = tuple(".tga .ico .pcx .dds .qoi .j2k .jpx .dib .sgi .dcm .dicom .exr .svg".split())
# Camera raw files are TIFFs inside, which Pillow would read as their thumbnails.
_RAW = (".cr2", ".cr3", ".nef", ".arw", ".dng", ".orf", ".raf", ".rw2")
_SIGNATURES = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|BM....\0\0\0\0|RIFF....WEBP|II\*\0|MM\0\*|8BPS|....ftyp(avi|hei|mif|crx)", re.DOTALL
)


def existing_folder(root: PathLike) -> Path:
    path = absolute(root)
    if not archives.is_folder(path):
        raise DataError(f"{path} is neither a folder, nor a zip or tar archive with files. Check the path.")
    return path


def unwrapped(root: Path, paths: Iterable[object] = (), split: str = "") -> Path:
    """An archive stands for the one folder that it holds, unless the user's `paths` start with that folder.

    Where the archive is not yet one `split`, that folder may be. Where it is, that folder may be its only class.
    """
    found = archives.within(root)
    if found is None or found[1] or len(folders := subfolders(root)) != 1 or walk(root, deep=False):
        return root
    (folder,) = folders
    is_named = any(str(each).partition("/")[0] == folder.name for each in paths)
    is_a_class = split != "predict" and not subfolders(folder) and not split_hinted(folder.name)
    return root if is_named or (is_a_class if split else split_named(folder.name)) else folder


def folders_to_ignore(roots: Collection[Path], given: Any) -> list[str]:
    """One name or several, of a root's files and folders, or of folders in those. YAML makes a number of 2024."""
    names = [str(name) for name in ([given] if isinstance(given, str | int) else given or ())]
    folders = [folder for root in roots for folder in subfolders(root)] if names else []
    present = dict.fromkeys(each.name for folder in folders for each in (folder, *subfolders(folder)))
    is_file = {name: any(archives.is_file(root / name) for root in roots) for name in names}
    if absent := [name for name in names if name not in present and not is_file[name]]:
        raise OptionError(f"ignore has {absent[0]!r}, which is no folder's name. {suggest(absent[0], present)}")
    return names


def subfolders(folder: Path, ignore: Collection[str] = ()) -> list[Path]:
    if found := archives.within(folder):
        names = {name.partition("/")[0] for name in found[0].files_below(found[1]) if "/" in name}
        return sorted(folder / name for name in names if name not in ignore)
    with os.scandir(folder) as entries:
        wanted = (entry for entry in entries if not is_junk_file(entry.name) and entry.name not in ignore)
        return sorted(Path(entry.path) for entry in wanted if entry.is_dir())


def walk(root: Path, below: str = "", deep: bool = True) -> list[str]:
    """The files in `root / below`, as sorted paths from `root`. Links are followed, though not in circles."""

    def visit(relative: str, above: frozenset[tuple[int, int]]) -> Iterator[str]:
        status = os.stat(root / relative)
        if (identity := (status.st_dev, status.st_ino)) not in above:
            with os.scandir(root / relative) as listed:
                entries = [(entry.name, entry.is_dir()) for entry in listed if not is_junk_file(entry.name)]
            for name, is_folder in entries:
                if not is_folder:
                    yield relative + name
                elif deep:
                    yield from visit(f"{relative}{name}/", above | {identity})

    if found := archives.within(root / below):
        names = (name for name in found[0].files_below(found[1]) if deep or "/" not in name)
        return [f"{below}/{name}" if below else name for name in names]
    outer = [os.stat(root / each) for each in Path(below).parents]
    return sorted(visit(below and f"{below}/", frozenset((each.st_dev, each.st_ino) for each in outer)), key=nfc)


def is_rare_picture(name: str) -> bool:
    return name.lower().endswith(_RARE_PICTURES)


def is_picture(root: Path, name: str) -> bool:
    """By the name where that tells, and else by the first bytes."""
    if is_image_name(name) or is_rare_picture(name):
        return True
    if name.lower().endswith(_NOT_PICTURES) or not archives.is_file(root / name):
        return False
    if name.lower().endswith(_RAW):
        raise DataError(f"{root / name} is a camera's raw file. Convert it, or name the files to use in extensions=.")
    with archives.file_at(root / name).open() as file:
        return _SIGNATURES.match(file.read(16)) is not None


def split_folders(root: Path, looks_split: Callable[[Path], bool], ignore: Collection[str]) -> dict[str, Path]:
    """The folders named after splits, unless they are classes, as "train" is among vehicles."""
    folders = subfolders(root, ignore)
    named = [(split, folder) for folder in folders if (split := split_named(folder.name))]
    if all(split != "train" for split, _ in named):
        named = list(dict.fromkeys(named + _named_alike(folders, looks_split)))
    if any(split == "train" and looks_split(folder) for split, folder in named):
        unnamed = (folder for folder in folders if all(folder != each for _, each in named))
        named += [(split, folder) for folder in unnamed if (split := set_named(folder.name)) and looks_split(folder)]
    names = {split for split, folder in named if looks_split(folder)}
    if not names and len(dict(named)) < len(named) and "train" not in dict(named):
        return {}  # classes such as "positive_test" and "negative_test"
    if len(named) < len(folders) and not ("train" in names and len(names) > 1):
        rest_look_alike = all(looks_split(folder) for folder in folders if not split_named(folder.name))
        if not names or (rest_look_alike and 2 * len(named) < len(folders)):
            return {}
    splits: dict[str, Path] = {}
    for split, folder in named:
        if splits.setdefault(split, folder) != folder:
            raise DataError(f"{splits[split]} and {folder} are both the {split} split. Merge them, or move one away.")
    return splits


def _named_alike(folders: Sequence[Path], looks_split: Callable[[Path], bool]) -> list[tuple[str, Path]]:
    """Folders whose names differ only in the split, as "train_imgs" and "val_imgs" do."""
    groups: dict[tuple[str, ...], list[tuple[str, Path]]] = {}
    for folder in folders:
        first, *rest = re.findall(r"[a-z]+|[^a-z_]+", normalize_name(folder.name)) or [""]
        if split := split_named(first):
            groups.setdefault(tuple(rest), []).append((split, folder))
    alike = (group for group in groups.values() if len(group) > 1 and "train" in dict(group))
    return next((group for group in alike if looks_split(dict(group)["train"])), [])


def shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (by characters, as is meant)


def files(root: Path, names: Sequence[str]) -> Files:
    return archives.in_place(Files(str(root), pa.array(map(os.fsencode, names), pa.large_binary(), size=len(names))))


def ids(names: Iterable[str]) -> Values:
    return unique_ids(pa.array([nfc(name) for name in names], pa.large_string()))


def check_the_rest(root: Path, splits: Collection[Path], ignore: Collection[str]) -> None:
    """A folder of images beside the split folders would be lost, as would a split that is still an archive."""
    unpacked = {split_named(each.name) for each in splits}
    for name in walk(root, deep=False):
        if (
            name not in ignore
            and archives.is_archive_name(name)
            and split_named(name.partition(".")[0]) not in (None, *unpacked)
        ):
            raise DataError(
                f"{root / name} would go unused. Give it as a split of its own, or set ignore={[*ignore, name]}."
            )
    others = [each for each in subfolders(root, ignore) if each not in splits]
    if lost := [each.name for each in others if any(map(is_image_name, walk(each)))]:
        raise DataError(
            f"{root} has split folders, and beside them images in {summarize(lost)}, which is no split. "
            f"Move them into a split, or leave them out with ignore={[*ignore, *lost]}."
        )
    if loose := list(filter(is_image_name, walk(root, deep=False))):
        log.info("%s has split folders; beside them, %s is in no split and is not used.", root, summarize(loose))
