"""Manifests: files that list images, each with a label, a caption or a partner."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError, summarize
from datamodules.options import LabelType
from datamodules.sources import archives, arrow, naming, patterns
from datamodules.sources.archives import ArchivedFile
from datamodules.sources.index import indexed
from datamodules.sources.manifest import in_memory
from datamodules.sources.manifest import paths as manifest_paths
from datamodules.sources.manifest.delimited import read_delimited
from datamodules.sources.manifest.evidence import unnamed_field
from datamodules.sources.manifest.json_records import is_json, read_document, read_json
from datamodules.sources.manifest.label_columns import with_label_of
from datamodules.sources.manifest.parquet import is_parquet, read_parquet
from datamodules.sources.naming import ColumnMap
from datamodules.sources.selection import Selection
from datamodules.sources.text import ENCODING, Chunk, read_text
from datamodules.system.files import absolute
from datamodules.system.storage import File, LocalFile, RemoteFile, find_files
from datamodules.table import Column, Files, Table
from datamodules.table.columns import Arrow, is_text
from datamodules.table.fields import ANSWER, ID, IMAGE, LABEL, QUESTION, TEXT
from datamodules.table.skipped import Skipped

log = logging.getLogger(__name__)

SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl", ".json")
_LINE = "line of the manifest"
_SMALL = 4 << 20  # bytes; a smaller manifest is read anew each time
_WHOLE, _DECIMAL = r"^\s*-?(0|[1-9]\d{0,17})\s*$", r"^\s*-?(0|[1-9]\d{0,14})(\.\d+)?([eE][+-]?\d+)?\s*$"
_IN_MEMORY = "the manifest in memory"


class _Read(NamedTuple):
    columns: dict[str, Column]
    classes: list[str] | None
    summary: str  # of how it was read


@dataclass(frozen=True)
class Manifest:
    """The files of one split, or else its `records` in memory.

    Paths start from `root`, or else from each file's own folder; `folder` holds all.
    """

    files: Sequence[File]
    folder: str
    split: str
    root: Path | None = None
    selection: Selection = field(default_factory=Selection)
    encoding: str = ENCODING
    label_type: LabelType | None = None
    has_labels: bool = False  # the options say so
    records: Any = None

    @classmethod
    def of(
        cls, given: Any, split: str, storage_options: Mapping[str, Any] | None = None, **settings: Any
    ) -> "Manifest":
        if in_memory.is_in_memory(given) or isinstance(given, Mapping):
            return cls([LocalFile(os.path.abspath(_IN_MEMORY))], os.getcwd(), split, records=given, **settings)
        if isinstance(given, str | os.PathLike) and isinstance(file := archives.file_at(absolute(given)), ArchivedFile):
            return cls([file], os.path.dirname(file.title), split, **settings)
        files, folder = find_files(given, SUFFIXES, storage_options)
        if isinstance(files[0], LocalFile) and (found := archives.within(files[0].title)):
            inside = [name for name in found[0].files_below("") if name.lower().endswith((*SUFFIXES, ".txt"))]
            raise DataError(
                f"{files[0].title} is an archive. Name the manifest in it, as {given}/{min(inside or '…')}."
            )
        return cls(files, folder, split, **settings)

    @property
    def _title(self) -> str:
        if self.records is not None:
            return f"the {self.split} {type(self.records).__name__}"
        return self.files[0].title if len(self.files) == 1 else summarize(file.title for file in self.files)

    @property
    def _root(self) -> Path:
        return self.root or Path(self.folder)

    @property
    def _label_columns(self) -> list[str]:
        """If the label is several."""
        given: object = self.selection.columns.get(LABEL)
        return list(map(str, given)) if isinstance(given, Sequence) and not isinstance(given, str) else []

    @property
    def _columns(self) -> ColumnMap:
        """Each field's one column."""
        pattern = self.selection.pattern
        elsewhere = [*patterns.sample_fields(pattern)] if pattern is not None else []
        return {**self.selection.columns, **dict.fromkeys([*elsewhere, LABEL] if self._label_columns else elsewhere)}

    @property
    def _is_arrow(self) -> bool:
        return is_parquet(self.files[0]) if self.records is None else in_memory.is_frame(self.records)

    def index(self) -> None:
        """Do the slow part of reading, which later runs find done."""
        if self.records is not None:
            return
        if self._is_arrow:
            read_parquet(self.files)
        else:
            for file in self.files:
                self._parts(file)

    def read(self, skipped: Skipped) -> Table:
        columns, classes, summary = self._from_arrow() if self._is_arrow else self._from_text()
        lead = next((columns[name] for name in (IMAGE, *self.selection.arrays) if name in columns), None)
        count = len(next(iter(columns.values())))
        names = arrow.row_names(lead, self.split, count)
        if self.selection.pattern is not None:
            columns |= patterns.columns_from(names.to_pylist(), self.selection.pattern, self._title)
        columns, names = self.selection.filtered(columns, names, self.split, self._title)
        kept = f", of which filters keeps {len(names):,}" if self.selection.filters else ""
        log.info("Read %s: %s rows%s, as %s.", self._title, f"{count:,}", kept, summary)
        has_any = not {*map(naming.normalize_name, columns)}.isdisjoint(map(naming.normalize_name, self._label_columns))
        if has_any or (self._label_columns and self.split in ("train", "val")):
            columns, classes = with_label_of(columns, self._label_columns, self.label_type, self._title)
        table = self.selection.table(columns, names, classes, self.split)
        return arrow.complete_rows(table, self.split, skipped, self.selection.needs_text)

    def _from_arrow(self) -> _Read:
        if self.records is None:
            values, sizes, remote, class_names = read_parquet(self.files)
        else:
            values = in_memory.as_table(self.records)
            sizes, remote, class_names = [len(values)], {}, {}
        if not len(values):
            raise DataError(f"{self._title} lists no images.")
        arrays = self._with_derived({name: values[name] for name in values.column_names})
        sources, stored = self._assign(arrays, self._title), self.selection.stored
        columns: dict[str, Column] = {}
        for name, source in sources.items():
            if source in remote:
                field = IMAGE if name == arrow.LISTED else name
                columns |= {field: remote[source]} if field in stored else {}
            elif name == arrow.LISTED:
                columns |= self._listed(arrays[source], sizes, None)
            elif name in stored and not _is_embedded(arrays[source]):
                columns[name] = self._untidy_files(arrays[source], sizes, None)
            else:
                columns[name] = arrow.column_of(name, arrays[source], self._title, str(self._root), stored)
        return _Read(columns, class_names.get(sources.get(LABEL, "")), f"a table, with {naming.describe(sources)}")

    def _from_text(self) -> _Read:
        by_file = [list(self._parts(file)) for file in self.files]
        parts, sizes = list(chain(*by_file)), [sum(map(len, each)) for each in by_file]
        if not parts:
            raise DataError(f"{self._title} lists no images.")
        notes = {note: value for part in parts for note, value in part.schema.metadata.items()}
        table = arrow.concatenate(parts)
        for name, source in self._columns.items():
            is_empty = name in table.column_names and table[name].null_count == len(table)
            if is_empty and "." in str(source) and self.split in ("train", "val"):
                raise DataError(f"No record of {self._title} has a value at {source!r}. Check that path in columns=.")
        lines = table[_LINE] if _LINE in table.column_names else None
        columns: dict[str, Column] = {}
        for name in (name for name in table.column_names if name != _LINE):
            if name == arrow.LISTED:
                columns |= self._listed(table[name], sizes, lines)
            elif name in self.selection.stored and not _is_embedded(table[name]):
                columns[name] = self._files(_cut(table[name], sizes), lines, bare=f"bare {name}".encode() in notes)
            else:
                untyped = b"untyped" in notes and name not in (ID, LABEL, TEXT, QUESTION, ANSWER)
                array = _typed(table[name]) if untyped else table[name]
                columns[name] = arrow.column_of(name, array, self._title, "", self.selection.stored)
        return _Read(columns, None, notes[b"summary"].decode())

    def _listed(self, lists: Arrow, sizes: Sequence[int], lines: Arrow | None) -> dict[str, Column]:
        counts, values = arrow.flattened(lists)
        if _is_embedded(values) or not len(values):
            return arrow.columns_of({arrow.LISTED: lists}, self._title, str(self._root), ())
        by_file = [int(each.sum()) for each in np.split(counts, np.cumsum(sizes)[:-1])]
        lines = None if lines is None else lines.take(np.repeat(np.arange(len(counts)), counts))
        return arrow.images_field(lists, counts, self._untidy_files(values, by_file, lines))

    def _untidy_files(self, written: Arrow, sizes: Sequence[int], lines: Arrow | None) -> Files:
        paths = [self._paths(part, file) for file, part in zip(self.files, _cut(written, sizes), strict=True)]
        return self._files(paths, lines, bare=not all(map(manifest_paths.have_suffixes, filter(len, paths))))

    def _parts(self, file: File) -> Iterable[pa.Table]:
        if isinstance(file, RemoteFile):
            raise DataError(f"{file.title}: of manifests, only Parquet can be remote. Download it.")
        read = partial(self._tables, file)
        if self.records is not None or file.size < _SMALL:
            return read()
        purpose = (
            self.root,
            self._columns,
            self.selection.stored,
            self.selection.arrays,
            self.split,
            self.encoding,
            self.has_labels,
        )
        return indexed(file, purpose, lambda: map(_with_coded_labels, read()))

    def _chunks(self, path: Path) -> Iterator[Chunk]:
        if self.records is not None:
            return read_document(in_memory.as_records(self.records, self._columns), self._title)
        if is_json(read_text(path, self.encoding, 4096)):
            return read_json(path, self.encoding)
        # A number counts columns, so a cell that has it is no sign of a header.
        given = [name for each in self._columns.values() if isinstance(each, str) for name in arrow.columns_in(each)]
        given = [name for name in given if not name.isdigit()]
        place = str(self._columns.get(IMAGE))
        header = [*given, *self._label_columns, "source", "image_id"]
        return read_delimited(path, self.encoding, header, path_first=not place.isdigit() or place == "0")

    def _tables(self, file: File) -> Iterator[pa.Table]:
        """The records under their fields' names. Notes say which fields have paths that are bare of an extension."""
        path = Path(file.title)
        where = file.title if self.records is None else self._title
        sources: dict[str, str] = {}
        folders: str | None = None
        for chunk in self._chunks(path):
            arrays = self._with_derived(chunk.columns)
            if not arrays.keys() <= set(sources.values()):
                sources = self._assign(arrays, where, {} if chunk.named else self._by_position(arrays, where))
                if IMAGE in sources and not folders:
                    folders = manifest_paths.folder_column(arrays, sources[IMAGE], self.root or path.parent)
            named = {name: arrays[source] for name, source in sources.items() if source in arrays and source != folders}
            if folders in arrays:
                named[IMAGE] = pc.binary_join_element_wise(arrays[folders], named[IMAGE], "/", null_handling="skip")
            notes = {"summary": f"{chunk.form}, with {naming.describe(sources)}"}
            notes |= {} if chunk.is_typed else {"untyped": ""}
            for name in (name for name in named if name in self.selection.stored and not _is_embedded(named[name])):
                named[name] = self._paths(named[name], file)
                notes |= {} if manifest_paths.have_suffixes(named[name]) else {f"bare {name}": ""}
            if chunk.lines is not None:
                named[_LINE] = pa.array(chunk.lines, pa.uint32())
            yield pa.table(named, metadata=notes)

    def _with_derived(self, arrays: Mapping[str, Arrow]) -> dict[str, Arrow]:
        return arrow.with_derived(arrays, self._columns.values())

    def _assign(
        self, arrays: Mapping[str, Arrow], where: str, guesses: Mapping[str, str] | None = None
    ) -> dict[str, str]:
        columns = {**(guesses or {}), **naming.for_split(self._columns, arrays, self.split)}
        sources = self.selection.assign(arrays, columns, where)
        if not self.selection.has_samples(sources):
            raise DataError(
                f"{where} has no column that is plainly the image, among {summarize(arrays, 20)}. "
                'Name it, as in columns={"image": "photo"}.'
            )
        return sources

    def _by_position(self, arrays: Mapping[str, Arrow], where: str) -> dict[str, str]:
        """Without a header there may be a path, and a label or a caption. More takes a `columns` mapping."""
        mapped = {
            *(name for each in self._columns.values() for name in (str(each), *arrow.columns_in(str(each)))),
            *self._label_columns,
        }
        unmapped = sorted(
            (name for name in arrays if name not in mapped), key=lambda name: not arrow.holds_images(arrays[name])
        )
        image = self._columns.get(IMAGE)
        guesses = {} if IMAGE in self._columns or not unmapped else {IMAGE: unmapped.pop(0)}
        if unmapped and not mapped - {str(image), *arrow.columns_in(str(image))}:
            if len(unmapped) > 1 or arrow.holds_images(arrays[unmapped[0]]):
                raise DataError(
                    f"{where} has {len(arrays)} columns and no header. Add a header, or say which is which, counting "
                    'from 0: columns={"image": 0, "label": 1}, or "mask" or "text" in place of "label".'
                )
            paths = arrays.get(guesses.get(IMAGE, str(image)), arrays[unmapped[0]])
            name = LABEL if self.has_labels else unnamed_field(paths, arrays[unmapped[0]], unmapped[0], where)
            guesses[name] = unmapped[0]
        return guesses

    def _files(self, paths: Sequence[Arrow], lines: Arrow | None, bare: bool) -> Files:
        """From the paths in each of the files."""
        root, parts = self._root, []
        for file, written in zip(self.files, paths, strict=True):
            manifest = Path(file.title)
            written = manifest_paths.without_stars(written, self.root or manifest.parent)
            candidates = [self.root] if self.root else manifest_paths.likely_folders(manifest)
            start, found = manifest_paths.locate(written, candidates, bare)
            root = start if len(self.files) == 1 and candidates[0] == root else root
            parts.append(manifest_paths.rebased(found, start, root))
        joined = parts[0] if len(parts) == 1 else pa.chunked_array([chunk for part in parts for chunk in part.chunks])
        files = Files(str(root), joined, self._title, lines)
        files = manifest_paths.with_suffixes(files) if bare else files
        manifest_paths.check_some_exist(files)
        return archives.in_place(files)

    def _paths(self, written: Arrow, file: File) -> Arrow:
        return manifest_paths.tidy(written, self.root or Path(file.title).parent, file.title)


def _with_coded_labels(table: pa.Table) -> pa.Table:
    """Each name is kept once, which makes the index of a large manifest a quarter smaller."""
    if LABEL not in table.column_names or not is_text(table[LABEL]):
        return table
    coded = table[LABEL].combine_chunks().dictionary_encode()
    kind = pa.dictionary(pa.int16() if len(coded.dictionary) < 1 << 15 else pa.int32(), pa.string())
    return table.set_column(table.column_names.index(LABEL), LABEL, coded.cast(kind))


def _cut(array: Arrow, sizes: Sequence[int]) -> list[Arrow]:
    return [array.slice(start, size) for start, size in zip(accumulate([0, *sizes]), sizes, strict=False)]


def _is_embedded(array: Arrow) -> bool:
    return not is_text(array) and (arrow.holds_images(array) or arrow.holds_tensors(array))


def _typed(cells: Arrow) -> Arrow:
    """A column of CSV cells as numbers if that loses nothing, as it would of "007". A blank among them is NaN."""
    for pattern, kind in ((_WHOLE, pa.int64()), (rf"{_DECIMAL}|^\s*$", pa.float64())):
        if is_text(cells) and all(
            pc.all(pc.match_substring_regex(part, pattern)).as_py() for part in (cells[:1], cells)
        ):
            trimmed = pc.utf8_trim_whitespace(cells)
            blank = pc.equal(trimmed, "")
            return cells if pc.all(blank).as_py() else pc.if_else(blank, "nan", trimmed).cast(kind)
    return cells
