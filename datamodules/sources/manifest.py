"""Manifests: files that list images, each with a label, a caption or a partner."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from datamodules import fields
from datamodules.errors import DataError, some
from datamodules.fields import ID, IMAGE, IMAGE_FIELDS, LABEL, TEXT, is_image_name
from datamodules.skipped import Skipped
from datamodules.sources import arrow, listing
from datamodules.sources.delimited import read_delimited
from datamodules.sources.index import indexed
from datamodules.sources.json_records import read_json
from datamodules.sources.parquet import is_parquet, read_parquet
from datamodules.sources.text import ENCODING, Chunk, read_text
from datamodules.storage import File, RemoteFile
from datamodules.table import Column, Files, Table, Values, numbered
from datamodules.table.columns import Arrow, is_text

SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl", ".json")

_LINE = "line of the manifest"
_SMALL = 4 << 20  # bytes; a smaller manifest is read anew each time
_WORDS_IN_A_CAPTION = 4
_WHOLE, _DECIMAL = r"^\s*-?(0|[1-9]\d{0,17})\s*$", r"^\s*-?(0|[1-9]\d{0,14})(\.\d+)?([eE][+-]?\d+)?\s*$"
_HAS_SUFFIX = "(?i)(" + "|".join(map(re.escape, fields.IMAGE_SUFFIXES + fields.PLUGIN_SUFFIXES)) + ")$"


@dataclass(frozen=True)
class Manifest:
    """The files of one split. Paths start from `root`, or else from the first file's folder."""

    files: Sequence[File]
    split: str
    root: Path | None = None
    columns: Mapping[str, str | None] | None = None
    encoding: str = ENCODING
    prompts: Sequence[str] | None = None  # for every image

    @property
    def _title(self) -> str:
        return self.files[0].title if len(self.files) == 1 else some(file.title for file in self.files)

    @property
    def _root(self) -> Path:
        return self.root or Path(self.files[0].title).parent

    def index(self) -> None:
        """Do the slow part of reading, which later runs find done."""
        if is_parquet(self.files[0]):
            read_parquet(self.files)
        else:
            for file in self.files:
                self._parts(file)

    def read(self, skipped: Skipped) -> Table:
        root = self._root
        columns, classes = self._from_parquet(root) if is_parquet(self.files[0]) else (self._from_text(root), None)
        image = columns[IMAGE]
        names = image.paths.fill_null("") if isinstance(image, Files) and image.paths.null_count else None
        if names is None:
            names = image.paths if isinstance(image, Files) else numbered(f"{self.split}/", len(image)).array
        if self.prompts is not None:
            columns[TEXT] = Values(pa.repeat(pa.scalar(list(self.prompts)), len(image)))
        return arrow.complete_rows(arrow.sample_table(columns, names, classes), self.split, skipped)

    def _from_parquet(self, root: Path) -> tuple[dict[str, Column], list[str] | None]:
        values, remote, class_names = read_parquet(self.files)
        sources = self._assign({name: values[name] for name in values.column_names}, self._title)
        columns: dict[str, Column] = {}
        for field, name in sources.items():
            if name in remote:
                columns |= {field: remote[name]} if field in IMAGE_FIELDS else {}
            elif field in IMAGE_FIELDS and not _is_embedded(values[name]):
                columns[field] = self._files(root, _tidy(values[name], root, self._title), None, bare=True)
            else:
                columns[field] = arrow.column_of(field, values[name], self._title, str(root))
        return columns, class_names.get(sources.get(LABEL, ""))

    def _from_text(self, root: Path) -> dict[str, Column]:
        parts = [part for file in self.files for part in self._parts(file)]
        if not parts:
            raise DataError(f"{self._title} lists no images.")
        notes = {note for part in parts for note in part.schema.metadata or ()}
        table = arrow.concatenate(parts)
        lines = table[_LINE] if _LINE in table.column_names else None
        columns: dict[str, Column] = {}
        for name in (name for name in table.column_names if name != _LINE):
            if name in IMAGE_FIELDS:
                columns[name] = self._files(root, table[name], lines, bare=name.encode() in notes)
            else:
                untyped = b"untyped" in notes and name not in (ID, LABEL, TEXT)
                columns[name] = arrow.column_of(name, _typed(table[name]) if untyped else table[name], self._title, "")
        return columns

    def _parts(self, file: File) -> Iterable[pa.Table]:
        if isinstance(file, RemoteFile):
            raise DataError(f"{file.title}: of manifests, only Parquet can be remote. Download it.")
        root = self.root or Path(file.title).parent
        read = partial(self._tables, Path(file.title), root, os.path.relpath(root, self._root))
        if os.path.getsize(file.title) < _SMALL:
            return read()
        return indexed(file, (self._root, root, self.columns, self.split, self.encoding), read)

    def _tables(self, path: Path, root: Path, prefix: str) -> Iterator[pa.Table]:
        """The records under their fields' names. Notes say which fields have paths without an extension."""
        is_json = re.match(r'\s*(\{|\[\s*[\[{"\]])', read_text(path, self.encoding, 4096))
        mapped = [str(name) for name in (self.columns or {}).values()]
        sources: dict[str, str] = {}
        for chunk in (
            read_json(path, self.encoding)
            if is_json
            else read_delimited(path, self.encoding, [*mapped, "source", "image_id"])
        ):
            arrays = {name: arrow.to_arrow(values) for name, values in chunk.columns.items()}
            if not arrays.keys() <= set(sources.values()):
                sources = self._assign(arrays, str(path)) if chunk.named else self._by_position(chunk, arrays, path)
            named = {field: arrays[name] for field, name in sources.items() if name in arrays}
            notes = {} if is_json else {"untyped": ""}
            for field in named.keys() & IMAGE_FIELDS:
                paths = _tidy(named[field], root, str(path))
                named[field] = paths if prefix == "." else pc.replace_substring_regex(paths, "^([^/])", rf"{prefix}/\1")
                notes |= {} if pc.all(pc.match_substring_regex(paths, _HAS_SUFFIX)).as_py() else {field: ""}
            if chunk.lines is not None:
                named[_LINE] = pa.array(chunk.lines, pa.uint32())
            yield pa.table(named, metadata=notes)

    def _assign(
        self, arrays: Mapping[str, Arrow], where: str, guesses: Mapping[str, str] | None = None
    ) -> dict[str, str]:
        columns = {**(guesses or {}), **fields.present(self.columns, arrays, self.split)}
        sources = fields.assign(arrays, columns, lambda name: arrow.holds_images(arrays[name]), where)
        if IMAGE not in sources:
            raise DataError(
                f"{where} has no column that is plainly the image, among {some(arrays, 20)}. "
                'Name it, as in columns={"image": "photo"}.'
            )
        return sources

    def _by_position(self, chunk: Chunk, arrays: Mapping[str, Arrow], path: Path) -> dict[str, str]:
        """Without a header there may be a path, and a label or a caption. More takes a `columns` mapping."""
        mapped = {str(name) for name in (self.columns or {}).values()}
        unmapped = sorted(
            (name for name in arrays if name not in mapped), key=lambda name: not arrow.holds_images(arrays[name])
        )
        guesses = {} if IMAGE in (self.columns or {}) or not unmapped else {IMAGE: unmapped.pop(0)}
        if unmapped and not mapped - set(guesses.values()) - {str((self.columns or {}).get(IMAGE))}:
            if len(unmapped) > 1 or arrow.holds_images(arrays[unmapped[0]]):
                raise DataError(
                    f"{path} has {len(arrays)} columns and no header. Add a header, or say which is which, counting "
                    'from 0: columns={"image": 0, "mask": 1}.'
                )
            guesses[TEXT if _are_captions(chunk.columns[unmapped[0]]) else LABEL] = unmapped[0]
        return self._assign(arrays, str(path), guesses)

    def _files(self, root: Path, paths: Arrow, lines: Arrow | None, bare: bool) -> Files:
        files = Files(str(root), paths, self._title, lines)
        if self.root is None and len(paths) and not os.path.exists(files.path(0)):
            # COCO keeps annotations/captions_val2017.json, and its images in val2017/.
            name = Path(self.files[0].title).stem.rpartition("_")[2]
            beside = (
                replace(files, root=str(each / name))
                for each in (root, root.parent, root / "images", root.parent / "images")
            )
            files = next((each for each in beside if os.path.exists(each.path(0))), files)
        return (
            _with_suffixes(files)
            if bare and not pc.all(pc.match_substring_regex(paths, _HAS_SUFFIX)).as_py()
            else files
        )


def _is_embedded(array: Arrow) -> bool:
    return not is_text(array) and arrow.holds_images(array)


def _tidy(paths: Arrow, root: Path, where: str) -> Arrow:
    """Relative where they can be and with "/", so that ids are the same on every machine. Blank ones are null."""
    if pa.types.is_nested(paths.type) or isinstance(paths.type, pa.BaseExtensionType):
        raise DataError(f"{where}: an image is given by one path, not by {paths[0].as_py()!r}.")
    paths = pc.replace_substring(pc.utf8_trim_whitespace(paths.cast(pa.string())), "\\", "/")
    if pc.any(pc.match_substring(paths, "://")).as_py():
        raise DataError(f"{where} lists URLs. Download the images first, or pack them into tar shards or Parquet.")
    for prefix in (f"{root}/", "./"):
        if pc.any(starts := pc.starts_with(paths, prefix)).as_py():
            paths = pc.if_else(starts, pc.utf8_slice_codeunits(paths, len(prefix)), paths)
    return pc.if_else(pc.equal(paths, ""), None, paths)


def _with_suffixes(files: Files) -> Files:
    """Give each name that lacks its extension that of the one image with this stem."""
    stems: dict[str, dict[str, list[str]]] = {}
    paths = files.paths.to_pylist()
    for row, path in enumerate(paths):
        if path and not is_image_name(path):
            folder, name = os.path.split(path)
            if folder not in stems:
                stems[folder] = {}
                for each in (
                    listing.walk(Path(files.root, folder), deep=False) if Path(files.root, folder).is_dir() else ()
                ):
                    stems[folder].setdefault(os.path.splitext(each)[0] if is_image_name(each) else "", []).append(each)
            matches = stems[folder].get(name, [name])
            if len(matches) > 1:
                raise DataError(f"{files.name(row)} could be any of {some(matches)}. Write it with its extension.")
            paths[row] = os.path.join(folder, matches[0])
    return replace(files, paths=pa.array(paths, pa.large_string()))


def _are_captions(values: list[object]) -> bool:
    texts = [each for value in values[:100] for each in (value if isinstance(value, list) else [value])]
    wordy = [text for text in texts if isinstance(text, str) and len(text.split()) >= _WORDS_IN_A_CAPTION]
    return 2 * len(set(wordy)) > len(texts)


def _typed(cells: Arrow) -> Arrow:
    """A column of CSV cells as numbers if that loses nothing, as it would of "007"."""
    for pattern, kind in ((_WHOLE, pa.int64()), (_DECIMAL, pa.float64())):
        if is_text(cells) and all(
            pc.all(pc.match_substring_regex(part, pattern)).as_py() for part in (cells[:1], cells)
        ):
            return pc.utf8_trim_whitespace(cells).cast(kind)
    return cells
